"""Frees a tensor that is computed from weights and constants of the shapes that it reads on the way."""

from collections.abc import Mapping

from model_modifier.graph.body import Node, Tensor, reachable
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.normal.emit import Emitter
from model_modifier.normal.form import NormalForm
from model_modifier.shapes.constants import is_number, vector
from model_modifier.shapes.sizes import Size
from model_modifier.verify.stored_values import is_stored


def stored_copy(form: NormalForm, emitter: Emitter, tensor: Tensor, sizes: Mapping[Size, int]) -> Tensor:
    """The same arithmetic at these `sizes`. Raises `UnsupportedError` if it depends on anything else of a call."""
    shapes, copies = form.shapes, dict[Node, Node]()

    def is_computed(source: Tensor) -> bool:
        return not shapes.has_value(source) and not is_stored(source)

    def copy(source: Tensor) -> Tensor:
        if not shapes.has_value(source):
            return Tensor(copies.get(source.node, source.node), source.port)
        small = shapes.value(source)
        numbers = [sizes.get(element, element) for element in vector(small)]
        if not all(map(is_number, numbers)):
            raise UnsupportedError(f"{tensor.node} depends on the length of its input")
        return emitter.constant(numbers if isinstance(small, tuple) else numbers[0], source.dtype)

    def producers(node: Node) -> list[Node]:
        if not node.is_pure:
            raise UnsupportedError(f"{tensor.node} changes from call to call")
        return [source.node for source in node.inputs if is_computed(source)]

    needed = reachable([tensor.node] if is_computed(tensor) else [], producers)
    while pending := [node for node in needed if node not in copies]:
        for node in pending:
            if all(producer in copies for producer in producers(node)):
                copies[node] = emitter.node(node.stored, [*map(copy, node.inputs)]).node
    return copy(tensor)
