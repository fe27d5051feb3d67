"""Writes the BertOp for a draft."""

from dataclasses import dataclass

from model_modifier.bert.draft import Draft, Operand, Parameter, numbered, parts_of
from model_modifier.graph.body import Node, Tensor
from model_modifier.normal.emit import FLOAT, Emitter
from model_modifier.op.node import FORMAT_VERSION, Description, new_node


@dataclass(frozen=True)
class Wired:
    """A description, and the tensors that its numbers stand for."""

    description: Description
    inputs: list[Tensor]
    weights: list[Tensor]

    @classmethod
    def of(cls, emitter: Emitter, draft: Draft, hidden: Tensor | None) -> "Wired":
        """`hidden` is the first layer's input, unless the draft has embeddings."""
        operands = (operand.tensor for operand in parts_of(draft, Operand))
        inputs = list(dict.fromkeys([*filter(None, [hidden]), *operands]))
        shapes = {parameter.tensor: parameter.shape for parameter in parts_of(draft, Parameter)}
        description = {
            "format_version": FORMAT_VERSION,
            "weights": [{"dtype": "float32", "shape": list(shape)} for shape in shapes.values()],
            **({"input": 0} if hidden else {}),
            **numbered(draft, inputs, {tensor: number for number, tensor in enumerate(shapes)}),
        }
        return cls(description, inputs, [emitter.cast(weight, FLOAT) for weight in shapes])

    def emit(self, emitter: Emitter, description: Description) -> Node:
        """`description` is this one, with any settings."""
        input_types, weight_types = ([tensor.dtype for tensor in tensors] for tensors in (self.inputs, self.weights))
        return emitter.node(new_node(description, input_types, weight_types), [*self.inputs, *self.weights]).node
