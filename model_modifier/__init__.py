"""Importing this package registers BertOp with TensorFlow."""
