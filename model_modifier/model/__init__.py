"""Reads, edits and writes SavedModels and frozen graphs."""

from model_modifier.model.checkpoint import Checkpoint, Variable
from model_modifier.model.destination import check_destination
from model_modifier.model.entry_points import EntryPoint, Kind, entry_points
from model_modifier.model.outputs import keep_outputs
from model_modifier.model.reading import read_model
from model_modifier.model.resources import make_resources
from model_modifier.model.static_shape import pin_shape
from model_modifier.model.stored import Graph, Model
from model_modifier.model.writing import write_in_place, write_model

__all__ = [
    "Checkpoint",
    "EntryPoint",
    "Graph",
    "Kind",
    "Model",
    "Variable",
    "check_destination",
    "entry_points",
    "keep_outputs",
    "make_resources",
    "pin_shape",
    "read_model",
    "write_in_place",
    "write_model",
]
