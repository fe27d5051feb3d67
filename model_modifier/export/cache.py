"""Where exported, converted and trained models are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$MODEL_MODIFIER_CACHE`, or `model-modifier` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MODEL_MODIFIER_CACHE") or user_cache / "model-modifier")
