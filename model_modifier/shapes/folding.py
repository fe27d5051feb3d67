"""Works out the small tensors that a graph computes from constants and from shapes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.graph import ops
from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.graph.control_flow import ENTRANCES
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.shapes.constants import (
    INDEX_FIELDS,
    MAX_LENGTH,
    NUMERIC,
    Elements,
    decoded,
    element_count,
    small_constant,
    vector,
)
from model_modifier.shapes.kernels import Call, is_runnable, run
from model_modifier.shapes.shapes import Shapes
from model_modifier.shapes.sizes import Shape, Size, product
from model_modifier.shapes.symbolic import Evaluated, evaluate

MAX_ELEMENTS = 1 << 24
"""In all of the larger constants that a graph's small ones are worked out from."""


class Folder:
    """Is given the nodes in order, and records their values in `shapes`."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._constant: dict[Node, int] = {}
        """The nodes that depend on constants alone, and the place of each among them."""
        self._arrays: dict[Tensor, np.ndarray] = {}
        self._budget = MAX_ELEMENTS

    def fold_small(self, node: Node) -> bool:
        """For a node whose inputs are small too. Returns whether that settles its shapes."""
        evaluated = None
        with suppress(UnsupportedError):
            evaluated = None if node.is_fed else self._evaluated(node)
        if evaluated is None:
            return False
        is_concrete = all(elements.is_concrete for elements in evaluated.results)
        if not is_concrete and self._is_derived(node):
            return False
        sources = () if node.op in _MEASURES else node.inputs
        is_presumed = evaluated.is_presumed or not self._shapes.presumed.isdisjoint(sources)
        for port, elements in enumerate(evaluated.results):
            self._shapes.set_value(Tensor(node, port), elements, is_presumed=is_presumed)
        if is_concrete and not is_presumed:
            self._constant[node] = len(self._constant)
        return not is_presumed

    def fold_large(self, node: Node) -> None:
        """For a scalar or a list of sizes that comes from larger constants. Weights are left to the graph."""
        is_derived = self._is_derived(node)
        if node.is_fed or (node.constant is None and not is_derived):
            return
        self._constant[node] = len(self._constant)
        if is_derived and any(map(self._is_wanted, node.outputs)):
            with suppress(UnsupportedError):
                self._compute(node)
                for tensor in filter(self._is_wanted, node.outputs):
                    self._shapes.set_value(tensor, Elements.of(self._arrays[tensor]))

    def _is_derived(self, node: Node) -> bool:
        is_constant = all(source in self._constant for source in node.producers())
        return is_constant and node.is_pure and is_runnable(node.op) and node.op not in _MEASURES

    def _evaluated(self, node: Node) -> Evaluated | None:
        shapes = self._shapes
        if node.constant is not None:
            elements = small_constant(node.constant)
            return elements and Evaluated((elements,))
        if node.op in _MEASURES:
            return Evaluated(tuple(_MEASURES[node.op](shapes.shape(tensor)) for tensor in node.inputs))
        if node.op in ENTRANCES and node.inputs and shapes.is_evaluated(node.inputs[0]):
            return Evaluated(tuple(filter(None, [shapes.elements(node.inputs[0])])) * len(node.outputs))
        if not any(map(shapes.is_evaluated, node.inputs)) or not node.is_pure or not is_runnable(node.op):
            return None
        inputs = []
        for tensor in node.inputs:
            elements = shapes.elements(tensor)
            if elements is None or not (shapes.is_evaluated(tensor) or tensor.dtype in INDEX_FIELDS):
                return None
            inputs.append(elements)
        if node.op in ops.IDENTITIES or node.op == "IdentityN":
            return Evaluated(tuple(inputs))
        if node.op == "BroadcastArgs":
            lists = [[shapes.size(size) for size in vector(shapes.value(tensor))] for tensor in node.inputs]
            return Evaluated((_listed(shapes.broadcast(node, lists)),))
        return evaluate(Call.of(node), tuple(inputs))

    def _is_wanted(self, tensor: Tensor) -> bool:
        shape = self._shapes.stated(tensor)
        if shape is None or tensor.dtype not in NUMERIC:
            return False
        return not shape or (tensor.dtype in INDEX_FIELDS and len(shape) == 1 and (shape[0] or math.inf) <= MAX_LENGTH)

    def _compute(self, end: Node) -> None:
        if self._budget <= 0:
            raise UnsupportedError("the graph has too many constants to work out")
        needed = reachable([end], lambda node: () if self._is_at_hand(node) else node.producers())
        # A failure is paid for too, so that many attempts on one large subgraph come to an end.
        self._budget -= len(needed) * MAX_LENGTH
        for node in sorted(needed, key=self._constant.__getitem__):
            if node.output not in self._arrays:
                arrays = self._results(node)
                self._budget -= sum(array.size for array in arrays)
                self._arrays.update(zip(node.outputs, arrays, strict=False))

    def _is_at_hand(self, node: Node) -> bool:
        return node.output in self._arrays or all(map(self._shapes.is_evaluated, node.outputs or [node.output]))

    def _results(self, node: Node) -> list[np.ndarray]:
        if node.constant is not None:
            if not 0 <= element_count(node.constant) <= self._budget:
                raise UnsupportedError("its constants are too large to work out")
            return [decoded(node.constant)]
        if self._is_at_hand(node):
            known = ((self._shapes.elements(tensor), tensor.dtype) for tensor in node.outputs)
            return [elements.array(dtype) for elements, dtype in known if elements]
        if not all(tensor in self._arrays for tensor in node.inputs):
            raise UnsupportedError("it reads an output that does not exist")
        inputs = [(tensor.dtype, self._arrays[tensor]) for tensor in node.inputs]
        return run(NodeDef(op=node.op, attr=node.attributes()), inputs, self._budget)


def _listed(sizes: Sequence[Size]) -> Elements:
    return Elements((len(sizes),), tuple(sizes))


_MEASURES: dict[str, Callable[[Shape], Elements]] = {
    "Shape": _listed,
    "ShapeN": _listed,
    "Size": lambda shape: Elements((), (product(shape),)),
    "Rank": lambda shape: Elements((), (len(shape),)),
}
