"""The attributes of BertOp that are the user's to choose."""

from dataclasses import asdict, dataclass, fields

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError

MAX_SEQ_LEN_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """None leaves a setting as it is."""

    quantization: bool | None = None
    bfloat16: bool | None = None
    skip_padding: bool | None = None
    max_seq_len: int | None = None
    """Longer input is refused; 0 means no limit."""

    def __post_init__(self) -> None:
        if self.max_seq_len is not None and not 0 <= self.max_seq_len <= MAX_SEQ_LEN_LIMIT:
            raise RefusalError(f"The longest sequence cannot be {self.max_seq_len}. Give a length, or 0 for no limit.")

    @classmethod
    def of(cls, node: NodeDef) -> "Settings":
        stored = {each.name: node.attr[each.name] for each in fields(cls) if each.name in node.attr}
        return cls(
            **asdict(DEFAULTS) | {name: attr.b if attr.HasField("b") else attr.i for name, attr in stored.items()}
        )

    def apply(self, node: NodeDef) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, bool):
                node.attr[name].b = value
            elif value is not None:
                node.attr[name].i = value


DEFAULTS = Settings(quantization=False, bfloat16=False, skip_padding=False, max_seq_len=0)
