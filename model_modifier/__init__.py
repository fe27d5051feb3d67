"""Importing this package registers BertOp with TensorFlow."""

from model_modifier.startup import import_tensorflow

import_tensorflow()

from model_modifier.model.keras import register_loading_hook  # noqa: E402
from model_modifier.op.library import kernel_path, op_library_path  # noqa: E402
from model_modifier_runtime import __version__  # noqa: E402

register_loading_hook()

__all__ = ["__version__", "kernel_path", "op_library_path"]
