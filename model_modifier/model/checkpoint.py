"""The values of a model's variables, read without running its graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from model_modifier.errors import RefusalError
from model_modifier.model.paths import check_loadable

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: int
    shape: tuple[int, ...]
    key: str | None = None
    """The checkpoint's name for it. None if it is not saved."""
    origin: tuple[int, ...] | None = None
    """Where it starts in the saved tensor, if it is one part of a partitioned variable."""


class Checkpoint:
    """The `variables` folder beside a graph file. It is opened on first use."""

    def __init__(self, graph_file: Path) -> None:
        self._graph_file = graph_file
        self._folder = graph_file.parent / "variables"

    def value(self, variable: Variable) -> np.ndarray:
        if variable.key is None:
            raise RefusalError(
                f"{self._graph_file}: the variable {variable.name} has no saved value. "
                "Export the model again with all of its variables saved, or frozen."
            )
        self.verify(variable)
        with self._refusing_damage():
            saved = np.asarray(self._reader.get_tensor(variable.key))
        if variable.origin is None:
            return saved
        return saved[tuple(slice(at, at + size) for at, size in zip(variable.origin, variable.shape, strict=True))]

    def verify(self, variable: Variable) -> None:
        """Refuses a checkpoint that lacks a variable which the graph restores, or holds another shape or type."""
        if variable.key is None:
            return
        if variable.key not in self._specs:
            raise self.mismatch(f"it has no value for {variable.name}")
        saved = self._specs[variable.key]
        dtype = tf.as_dtype(variable.dtype)
        # A scalar is also what a variable of unknown rank looks like.
        is_whole = variable.origin is None and variable.shape and -1 not in variable.shape
        if saved.dtype != dtype or (is_whole and tuple(saved.shape) != variable.shape):
            raise self.mismatch(
                f"{variable.name} is {dtype.name} {list(variable.shape)} in the graph, "
                f"but {saved.dtype.name} {saved.shape.as_list()} in the checkpoint"
            )

    @cached_property
    def objects(self) -> TrackableObjectGraph:
        """The tree of objects by which TensorFlow 2 finds each variable's key."""
        if OBJECT_GRAPH_KEY not in self._specs:
            raise self.mismatch("it was written by TensorFlow 1's saver, and the graph by TensorFlow 2")
        with self._refusing_damage():
            return TrackableObjectGraph.FromString(self._reader.get_tensor(OBJECT_GRAPH_KEY))

    def mismatch(self, cause: str) -> RefusalError:
        return RefusalError(
            f"{self._folder} does not belong to {self._graph_file}: {cause}. "
            "Restore the model's own variables, or export it again."
        )

    @cached_property
    def _reader(self) -> Any:
        if not (self._folder / "variables.index").is_file():
            raise RefusalError(
                f"{self._folder / 'variables.index'} is missing, and {self._graph_file} needs its variables. "
                "Copy the whole model folder, or export it again."
            )
        check_loadable(self._folder)
        with self._refusing_damage():
            return tf.train.load_checkpoint(str(self._folder / "variables"))

    @cached_property
    def _specs(self) -> dict[str, tf.TensorSpec]:
        dtypes = self._reader.get_variable_to_dtype_map()
        shapes = self._reader.get_variable_to_shape_map()
        return {key: tf.TensorSpec(shape, dtypes[key]) for key, shape in shapes.items()}

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        # The reader turns only some of its errors into OpError.
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            raise RefusalError(
                f"{self._folder} is damaged or incomplete ({error}). Copy the whole model folder, or export it again."
            ) from error


def write_checkpoint(folder: Path, values: Mapping[str, np.ndarray]) -> None:
    """Writes the `variables` of the SavedModel in `folder`."""
    prefix = str(folder / "variables" / "variables")
    try:
        with tf.device("CPU:0"):
            tensors = [tf.constant(value) for value in values.values()]
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=list(values), shape_and_slices=[""] * len(values), tensors=tensors
            )
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
