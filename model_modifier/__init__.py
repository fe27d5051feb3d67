"""Importing this package registers BertOp with TensorFlow."""

from model_modifier.ops import kernel_path, op_library_path

__all__ = ["kernel_path", "op_library_path"]
