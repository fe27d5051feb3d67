"""Compiles this folder's protos into the package. `setup.py` calls it, and `compile_proto.sh` does so by hand."""

import argparse
import tempfile
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

PROTO_FOLDER = Path(__file__).resolve().parent
PACKAGE = "model_modifier/match"


def compile_protos(package_root: Path, tf_include_dir: Path | None = None) -> None:
    """Writes the `_pb2` files below `package_root`, the folder that holds `model_modifier`."""
    package_root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if tf_include_dir and (tf_include_dir / "tensorflow/core/framework/node_def.proto").is_file():
            imports = f"--proto_path={tf_include_dir}"
        else:
            descriptors = Path(scratch, "tensorflow.descriptors")
            descriptors.write_bytes(_tensorflow_descriptors().SerializeToString())
            imports = f"--descriptor_set_in={descriptors}"
        outputs = [f"--python_out={package_root}", f"--pyi_out={package_root}"]
        sources = [str(source) for source in sorted(PROTO_FOLDER.glob("*.proto"))]
        if protoc.main(["protoc", f"--proto_path={PACKAGE}={PROTO_FOLDER}", imports, *outputs, *sources]):
            raise RuntimeError(f"protoc could not compile the files in {PROTO_FOLDER}.")


def _tensorflow_descriptors() -> FileDescriptorSet:
    """TensorFlow's wheel ships no .proto files, but its Python modules hold their descriptors."""
    from tensorflow.core.framework import node_def_pb2

    files: dict[str, FileDescriptor] = {}
    pending = [node_def_pb2.DESCRIPTOR]
    while pending:
        file = pending.pop()
        files[file.name] = file
        pending.extend(file.dependencies)
    descriptors = FileDescriptorSet()
    for file in files.values():
        file.CopyToProto(descriptors.file.add())
    return descriptors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="compile_proto.sh", description="Compiles the protos into the checkout.")
    parser.add_argument(
        "tf_include_dir",
        nargs="?",
        type=Path,
        help="a folder with TensorFlow's .proto files; where it has none, the installed TensorFlow describes them",
    )
    compile_protos(PROTO_FOLDER.parent, parser.parse_args().tf_include_dir)
