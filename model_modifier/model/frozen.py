"""A frozen graph states no inputs, outputs or set-up, so they are inferred from its nodes."""

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from model_modifier.errors import RefusalError
from model_modifier.model.edges import is_control, node_of, port_of, unused_name
from model_modifier.model.op_defs import op_def, output_dtypes
from model_modifier.model.stored import SET_UP_COLLECTION, Graph

_FILLS_A_TABLE = ("InitializeTable", "LookupTableImport")


def loose_ends(graph: Graph) -> tuple[dict[str, str], dict[str, str]]:
    """The inputs and outputs by name: the placeholders, and each result of each node that nothing reads."""
    nodes = graph.graph_def.node
    read = {node_of(tensor) for node in nodes for tensor in node.input if not is_control(tensor)}
    # TensorFlow 1 marks each branch of a conditional with a node that has no value when the other is taken.
    switches = {node.name for node in nodes if node.op == "Switch"}
    read |= {node.name for node in nodes if node.op == "Identity" and switches.intersection(map(node_of, node.input))}
    inputs = {node.name: f"{node.name}:0" for node in nodes if node.op == "Placeholder"}
    outputs = {
        f"{node.name}:{port}" if port else node.name: f"{node.name}:{port}"
        for node in nodes
        if node.input and node.name not in read
        for port in range(len(output_dtypes(node)) if op_def(node.op) else 1)
    }
    return inputs, outputs


def set_up_nodes(graph: Graph) -> list[str]:
    """What callers run once, to fill lookup tables: the initialisers, and groups of them such as `init_all_tables`."""
    nodes = graph.graph_def.node
    fillers = {node.name for node in nodes if node.op.startswith(_FILLS_A_TABLE)}
    groups = {node.name for node in nodes if node.op == "NoOp" and fillers.issuperset(map(node_of, node.input))}
    return sorted(fillers | groups)


def dtype_of(node: NodeDef, port: int) -> int:
    dtypes = output_dtypes(node)
    if port >= len(dtypes):
        raise RefusalError(
            f"{node.name} ({node.op}) has no output {port} of a known type. Name another with --outputs."
        )
    return dtypes[port]


def as_saved_model(graph: Graph) -> SavedModel:
    saved = SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add(graph_def=graph.graph_def, meta_info_def={"tags": ["serve"]})
    signature = meta_graph.signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/predict"
    nodes = graph.top_level()
    for infos, tensors in zip((signature.inputs, signature.outputs), loose_ends(graph), strict=True):
        for name, tensor in tensors.items():
            infos[name].CopyFrom(_described(tensor, nodes[node_of(tensor)]))
    if set_up := set_up_nodes(graph):
        waits = [f"^{name}" for name in set_up]
        group = meta_graph.graph_def.node.add(name=unused_name("set_up", nodes), op="NoOp", input=waits)
        meta_graph.collection_def[SET_UP_COLLECTION].node_list.value.append(group.name)
    return saved


def _described(tensor: str, node: NodeDef) -> TensorInfo:
    is_stated = node.op == "Placeholder" and "shape" in node.attr
    shape = node.attr["shape"].shape if is_stated else {"unknown_rank": True}
    return TensorInfo(name=tensor, dtype=dtype_of(node, port_of(tensor)), tensor_shape=shape)
