"""Makes a checkpoint of DeBERTa-v3-base's shape, with random weights and BERT's tokenizer."""

from pathlib import Path

from benchmarks import environment
from model_modifier.export.cache import cache_folder
from model_modifier.model.staging import staged


def deberta_v3_base() -> Path:
    folder = cache_folder().resolve() / "checkpoints" / "made-up-deberta-v3-base"
    if not folder.exists():
        with staged(folder) as new:
            command: list[str | Path] = [environment.peers_python(), "-m", "benchmarks.convert.deberta", new]
            environment.run_step(f"Making up {folder}", command)
    return folder
