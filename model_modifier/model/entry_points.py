"""Everything in a model that a user can call."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph

from model_modifier.errors import RefusalError
from model_modifier.model import objects
from model_modifier.model.checkpoint import Variable
from model_modifier.model.edges import ancestors, tensors_of
from model_modifier.model.frozen import loose_ends
from model_modifier.model.saver import node_variables
from model_modifier.model.stored import Graph

WHOLE_GRAPH = "graph"


class Kind(enum.Enum):
    SIGNATURE = enum.auto()
    INFERENCE = enum.auto()
    """Another traced function, such as `serve`, or `__call__` with training off."""
    LAYER = enum.auto()
    """The same for a Keras layer inside the model."""
    TRAINING = enum.auto()


@dataclass(frozen=True)
class EntryPoint:
    name: str
    kind: Kind
    function: str | None
    """Its name in the library, or None for the top-level graph."""
    inputs: Mapping[str, str]
    """By name: an argument of the function, or a top-level tensor."""
    outputs: Mapping[str, str]
    """By name: an output argument of the function, or a top-level tensor."""
    variables: Mapping[str, Variable]
    """By captured argument, or by top-level node."""
    constants: Mapping[str, TensorProto] = field(default_factory=dict)
    """By captured argument."""


def entry_points(graph: Graph) -> list[EntryPoint]:
    """The signatures, then the other traced functions. Refuses variables that are missing or do not fit."""
    try:
        found = list(_traced_functions(graph, graph.objects) if graph.objects else _session_signatures(graph))
        for variable in dict.fromkeys(variable for entry in found for variable in entry.variables.values()):
            graph.checkpoint.verify(variable)
    except (LookupError, TypeError, ValueError) as error:
        raise RefusalError(
            f"The model is damaged: it refers to a part that it does not hold ({error}). Export it again."
        ) from error
    return sorted(found, key=lambda entry: entry.kind.value)


def session_ends(graph: Graph) -> dict[str, tuple[dict[str, str], dict[str, str]]]:
    """For each signature, the top-level tensors that a session feeds and fetches."""
    ends = {name: (tensors_of(sig.inputs), tensors_of(sig.outputs)) for name, sig in graph.signatures.items()}
    return ends or {WHOLE_GRAPH: loose_ends(graph)}


def _session_signatures(graph: Graph) -> Iterator[EntryPoint]:
    nodes, variables = graph.top_level(), node_variables(graph)
    kind = Kind.TRAINING if graph.for_training else Kind.SIGNATURE
    for name, (inputs, outputs) in session_ends(graph).items():
        if graph.meta_graph is None and (unfrozen := ancestors(nodes, outputs.values()) & set(variables)):
            raise RefusalError(
                f"The graph is not frozen: {min(unfrozen)} is a variable, and a graph file holds no values for those. "
                "Freeze the graph, or name the SavedModel's folder."
            )
        yield EntryPoint(name, kind, None, inputs, outputs, variables)


def _traced_functions(graph: Graph, tree: SavedObjectGraph) -> Iterator[EntryPoint]:
    functions, nodes = graph.functions(), graph.top_level()
    variables = objects.object_variables(tree, graph.checkpoint)
    constants = {
        node_id: nodes[saved.constant.operation].attr["value"].tensor
        for node_id, saved in enumerate(tree.nodes)
        if saved.HasField("constant")
    }

    def entry(name: str, kind: Kind, saved: SavedObject, trace: str) -> EntryPoint:
        declared, concrete = functions[trace].signature, tree.concrete_functions[trace]
        arguments = [argument.name for argument in declared.input_arg]
        given = len(arguments) - len(concrete.bound_inputs)
        captured = list(zip(arguments[given:], concrete.bound_inputs, strict=True))
        return EntryPoint(
            name,
            kind,
            trace,
            _named(list(saved.bare_concrete_function.argument_keywords), arguments[:given]),
            _named(sorted(concrete.output_signature.dict_value.fields), [arg.name for arg in declared.output_arg]),
            {argument: variables[node_id] for argument, node_id in captured if node_id in variables},
            {argument: constants[node_id] for argument, node_id in captured if node_id in constants},
        )

    seen = set()
    for name, kind, saved, trace in _traces(tree):
        if trace not in seen or kind == Kind.SIGNATURE:
            seen.add(trace)
            yield entry(name, kind, saved, trace)


def _traces(tree: SavedObjectGraph) -> Iterator[tuple[str, Kind, SavedObject, str]]:
    """Each trace of each function, signatures first, once for each object that holds it."""
    for name, saved in objects.signature_objects(tree).items():
        yield from ((name, Kind.SIGNATURE, saved, trace) for trace in objects.traces(saved))
    for place in objects.walk(tree):
        saved = tree.nodes[place.node_id]
        usual = Kind.LAYER if place.keras_depth > 1 else Kind.INFERENCE
        for trace in objects.traces(saved):
            trains = objects.traced_for_training(saved, tree.concrete_functions[trace].canonicalized_input_signature)
            yield ".".join(place.path), Kind.TRAINING if trains else usual, saved, trace


def _named(names: list[str], arguments: list[str]) -> dict[str, str]:
    """Pairs names with arguments. Where they do not pair off, as with nested results, each argument names itself."""
    return dict(zip(names if len(names) == len(arguments) else arguments, arguments, strict=True))
