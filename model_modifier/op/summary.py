"""What a BertOp node computes, and how it is set."""

from dataclasses import dataclass
from pathlib import Path

from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.model.op_defs import attribute
from model_modifier.op import calibration
from model_modifier.ops import kernel_path
from model_modifier.report import ROWS, counted
from model_modifier.settings import Settings, is_compact, precision_name, precisions, rows_read


@dataclass(frozen=True)
class Description:
    layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    activation: str
    rows: str
    settings: Settings
    precisions: tuple[str, ...]
    """Of each layer, when it is not calibrating."""
    compact: bool
    calibrated: bool
    calibrating_into: Path | None

    @classmethod
    def of(cls, node: NodeDef) -> "Description":
        return cls(
            layers=attribute(node, "num_layers").i,
            hidden_size=attribute(node, "hidden_size").i,
            num_attention_heads=attribute(node, "num_heads").i,
            intermediate_size=attribute(node, "intermediate_size").i,
            activation=attribute(node, "activation").s.decode(),
            rows=rows_read(node),
            settings=Settings.of(node),
            precisions=tuple(precisions(node)),
            compact=is_compact(node),
            calibrated=calibration.is_built_in(node),
            calibrating_into=calibration.recording_into(node),
        )

    def __str__(self) -> str:
        running = ["fp32"] if self.calibrating_into else list(dict.fromkeys(self.precisions))
        recording = self.calibrating_into and f"recording into {self.calibrating_into}"
        lines = {
            "quantization": _switch(self.settings.quantization),
            "bfloat16": _switch(self.settings.bfloat16),
            "float layers": ", ".join(map(str, self.settings.float_layers or ())) or "none",
            "skip padding": _switch(self.settings.skip_padding),
            "max seq len": self.settings.max_seq_len or "no limit",
            "calibration": recording or ("built in" if self.calibrated else "none"),
            "compact": "yes" if self.compact else "no",
            "rows read": ROWS[self.rows],
            "runs in": f"{precision_name(running)}, here on {', '.join(kernel_path(each) for each in running)}",
        }
        heading = (
            f"BertOp: {counted(self.layers, 'layer')}, hidden size {self.hidden_size}, "
            f"{counted(self.num_attention_heads, 'head')}, intermediate size {self.intermediate_size}, "
            f"{self.activation}"
        )
        return "\n".join([heading, *(f"  {name + ':':<14}{value}" for name, value in lines.items())])


def _switch(on: bool | None) -> str:
    return "on" if on else "off"
