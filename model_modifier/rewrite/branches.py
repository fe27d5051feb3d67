"""The functions that TensorFlow 2's conditionals and loops run."""

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from model_modifier.graph.body import ARGUMENT, Body, Node
from model_modifier.graph.inline import Library, read_function

# For each op that runs functions on its inputs, how many of the first inputs it keeps for itself.
FUNCTIONAL_OPS = {"If": 1, "StatelessIf": 1, "Case": 1, "StatelessCase": 1, "While": 0, "StatelessWhile": 0}
MAX_DEPTH = 4


def read_branch(library: Library, node: Node, name: str) -> Body:
    """A branch's arguments are the node's inputs. A loop's may change from turn to turn, but for its handles."""
    body = read_function(library, name)
    arguments = (argument for argument in body.nodes if argument.op == ARGUMENT)
    for argument, tensor in zip(arguments, node.inputs[FUNCTIONAL_OPS[node.op] :], strict=False):
        argument.variable = tensor.node.variable if argument.output.dtype == DT_RESOURCE else None
        argument.constant = None if node.op.endswith("While") else tensor.node.constant
    return body
