"""Importing this package registers BertOp with TensorFlow."""

from model_modifier.ops import kernel_path, op_library_path

# isort: split
from model_modifier.model.keras import register_loading_hook

register_loading_hook()

__all__ = ["kernel_path", "op_library_path"]
