"""Makes up a model for long inputs from a real one, by repeating its position embeddings."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

from model_modifier.export.cache import cache_folder
from model_modifier.model.staging import staged

LENGTH_KEYS = {"config.json": "max_position_embeddings", "tokenizer_config.json": "model_max_length"}
POSITIONS = "embeddings.position_embeddings.weight"


def stretched(source: str, length: int) -> Path:
    """A checkpoint in the cache that is the BERT encoder `source`, but takes `length` tokens."""
    folder = cache_folder().resolve() / "checkpoints" / f"{Path(source).name}-{length}"
    if folder.exists():
        return folder
    with staged(folder) as new:
        new.mkdir()
        (new / "vocab.txt").write_bytes(Path(hf_hub_download(source, "vocab.txt")).read_bytes())
        for name, key in LENGTH_KEYS.items():
            settings = json.loads(Path(hf_hub_download(source, name)).read_bytes())
            (new / name).write_text(json.dumps(settings | {key: length}))
        weights = safetensors.numpy.load_file(hf_hub_download(source, "model.safetensors"))
        weights.pop("embeddings.position_ids", None)
        weights[POSITIONS] = np.resize(weights[POSITIONS], (length, weights[POSITIONS].shape[1]))
        safetensors.numpy.save_file(weights, new / "model.safetensors", metadata={"format": "pt"})
    return folder
