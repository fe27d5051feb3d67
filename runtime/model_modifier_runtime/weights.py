"""A safetensors file of byte vectors, read in place. The `safetensors` package would copy each into memory."""

import json
import mmap
import os
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from model_modifier_runtime.errors import ModelError

_ALIGNMENT = 64
_LARGEST_HEADER = 1 << 24
_BLOCK = 4096
_BYTES_AT_ONCE = 1 << 22


def checksum(content: np.ndarray, start: int = 0) -> int:
    """CRC-32 over the 64-bit sum of each 4 KiB, then over what is left. A plain CRC would double the time to load."""
    whole = len(content) // _BLOCK * _BLOCK
    sums = content[:whole].view("<u8").reshape(-1, _BLOCK // 8).sum(axis=1, dtype="<u8")
    return zlib.crc32(content[whole:].data, zlib.crc32(sums.data, start))


def write_weights(path: Path, weights: Mapping[str, np.ndarray]) -> None:
    """safetensors allows no gaps, so tensors of zeros fill those that alignment needs."""
    tensors = {}
    for name, content in weights.items():
        tensors[name] = content
        if gap := -len(content) % _ALIGNMENT:
            tensors[f"{name}.padding"] = np.zeros(gap, np.uint8)
    header, end = {}, 0
    for name, content in tensors.items():
        header[name] = {"dtype": "U8", "shape": [len(content)], "data_offsets": [end, end + len(content)]}
        end += len(content)
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(content.data for content in tensors.values())


class MappedWeights:
    def __init__(self, path: Path, checksums: Mapping[str, int]) -> None:
        self._path, self._checksums = path, checksums
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._verified = self._stamp()
        try:
            self._map = mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ)
            self._ranges = self._read_header()
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise self._damaged(f"its header is unreadable ({error!r:.100})") from error
        content = np.frombuffer(self._map, np.uint8)
        self.arrays = {name: content[start:end] for name, (start, end) in self._ranges.items()}
        self._verify()

    def check_unchanged(self) -> None:
        """Calls read tables from the file, so one that is overwritten would give wrong answers, or SIGBUS."""
        if (stamp := self._stamp()) != self._verified:
            if stamp[0] < len(self._map) or not all(map(self._is_intact, self.arrays)):
                raise ModelError(f"{self._path} was overwritten while in use. Put a new model in a new folder.")
            self._verified = stamp

    def _release(self, array: np.ndarray) -> None:
        """Takes the pages under a part of the file out of this process. They come back when they are read."""
        offset = array.ctypes.data - np.frombuffer(self._map, np.uint8).ctypes.data
        start = offset // mmap.PAGESIZE * mmap.PAGESIZE
        self._map.madvise(mmap.MADV_DONTNEED, start, offset + len(array) - start)

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_ctime_ns

    def _read_header(self) -> dict[str, tuple[int, int]]:
        size = int.from_bytes(self._map[:8], "little")
        if size > min(_LARGEST_HEADER, len(self._map) - 8):
            raise ValueError(f"it cannot be {size} bytes long")
        header, ranges = json.loads(self._map[8 : 8 + size]), {}
        for name in self._checksums:
            start, end = (8 + size + offset for offset in header[name]["data_offsets"])
            is_vector = header[name]["dtype"] == "U8" and header[name]["shape"] == [end - start]
            if not (is_vector and isinstance(start + end, int) and 0 < start < end and start % _ALIGNMENT == 0):
                raise ValueError(f"{name} is not an aligned vector of bytes")
            ranges[name] = (start, end)
        return ranges

    def _verify(self) -> None:
        needed = max((end for _, end in self._ranges.values()), default=0)
        if needed > len(self._map):
            raise self._damaged(f"it is cut short, at {len(self._map)} of {needed} bytes")
        for name in self.arrays:
            if not self._is_intact(name):
                raise self._damaged(f"{name} does not have its checksum")

    def _is_intact(self, name: str) -> bool:
        content, found = self.arrays[name], 0
        for start in range(0, len(content), _BYTES_AT_ONCE):
            found = checksum(piece := content[start : start + _BYTES_AT_ONCE], found)
            self._release(piece)
        return found == self._checksums[name]

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}. Copy the folder again.")
