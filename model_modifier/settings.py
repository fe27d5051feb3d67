"""The attributes of BertOp that are the user's to choose."""

from dataclasses import asdict, dataclass, replace

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.model import Model
from model_modifier.model.op_defs import attribute

OP = "BertOp"
_LARGEST_NUMBER = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """None leaves a setting as it is."""

    quantization: bool | None = None
    bfloat16: bool | None = None
    skip_padding: bool | None = None
    max_seq_len: int | None = None
    """Longer input is refused; 0 means no limit."""
    float_layers: tuple[int, ...] | None = None
    """The layers of each op, counted from 0, that `quantization` leaves in float."""

    def __post_init__(self) -> None:
        if self.max_seq_len is not None and not 0 <= self.max_seq_len <= _LARGEST_NUMBER:
            raise RefusalError(f"The longest sequence cannot be {self.max_seq_len}. Give a length, or 0 for no limit.")
        if any(not 0 <= layer <= _LARGEST_NUMBER for layer in self.float_layers or ()):
            raise RefusalError(f"The float layers cannot be {self.float_layers}. Count the layers from 0.")

    @classmethod
    def of(cls, node: NodeDef) -> "Settings":
        return cls(
            quantization=attribute(node, "quantization").b,
            bfloat16=attribute(node, "use_bfloat16").b,
            skip_padding=attribute(node, "skip_padding").b,
            max_seq_len=attribute(node, "max_seq_len").i,
            float_layers=tuple(attribute(node, "float_layers").list.i),
        )

    def over(self, base: "Settings") -> "Settings":
        """These settings, with those of `base` where these name none."""
        return replace(base, **{name: value for name, value in asdict(self).items() if value is not None})

    def apply(self, node: NodeDef) -> None:
        wanted = self.over(Settings.of(node))
        if wanted == Settings.of(node):
            return
        held = precisions(node) if is_compact(node) else []
        node.attr["quantization"].b = wanted.quantization
        node.attr["use_bfloat16"].b = wanted.bfloat16
        node.attr["skip_padding"].b = wanted.skip_padding
        node.attr["max_seq_len"].i = wanted.max_seq_len
        node.attr["float_layers"].list.i[:] = wanted.float_layers
        for stored, asked in zip(held, precisions(node), strict=False):
            if asked != stored:
                raise RefusalError(
                    f"This compact model holds a layer's weights in {stored} only, so it cannot run in {asked}. "
                    "Run `replace` on the original model for that precision."
                )


DEFAULTS = Settings(quantization=False, bfloat16=False, skip_padding=False, max_seq_len=0, float_layers=())


def bert_ops(model: Model) -> list[NodeDef]:
    return [node for graph in model.graphs for node in graph.nodes() if node.op == OP]


def settings_of(model: Model) -> list[Settings]:
    """One for each BertOp, and so none if the model is not fused."""
    return [Settings.of(node) for node in bert_ops(model)]


def apply_settings(model: Model, settings: Settings) -> None:
    for node in bert_ops(model):
        settings.apply(node)


def is_compact(node: NodeDef) -> bool:
    return bool(attribute(node, "compact_layers").list.i)


def precisions(node: NodeDef) -> list[str]:
    """The precision of each layer, as the op works it out when it is not calibrating."""
    floating = "bfloat16" if attribute(node, "use_bfloat16").b else "fp32"
    usual = "int8" if attribute(node, "quantization").b else floating
    float_layers = set(attribute(node, "float_layers").list.i)
    return [floating if layer in float_layers else usual for layer in range(attribute(node, "num_layers").i)]


def precision_name(layers: list[str]) -> str:
    return " and ".join(dict.fromkeys(layers))


def rows_read(node: NodeDef) -> str:
    """What the graph proves ("first", "unmasked", "first and unmasked") or else the user states ("attended", "all")."""
    proven = {"first": attribute(node, "first_row_only").b, "unmasked": attribute(node, "num_row_masks").i}
    stated = "attended" if attribute(node, "skip_padding").b else "all"
    return " and ".join(rows for rows, holds in proven.items() if holds) or stated
