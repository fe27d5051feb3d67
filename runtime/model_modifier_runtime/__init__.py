"""Runs the folders that `model-modifier replace --standalone` writes, with no TensorFlow."""

from model_modifier_runtime.errors import InputError, ModelError
from model_modifier_runtime.model import Model
from model_modifier_runtime.standalone import load

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "ModelError", "load"]
