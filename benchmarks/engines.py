"""The engines that are compared."""

from dataclasses import dataclass, field

from benchmarks.protocol import Precision


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    runtime: str
    """Its module in `runtimes/` and, for a peer, in `convert/`."""
    precisions: tuple[Precision, ...]
    variables: dict[str, str] = field(default_factory=dict)
    is_peer: bool = False
    obeys_isa_cap: bool = True


@dataclass(frozen=True)
class Contestant:
    engine: Engine
    precision: Precision

    def __str__(self) -> str:
        return f"{self.engine.name} {self.precision}"


PRECISIONS: tuple[Precision, ...] = ("fp32", "bfloat16", "int8")
FUSED = Engine("fused", "fused", PRECISIONS)
COMPACT = Engine("compact", "fused", PRECISIONS)
STANDALONE = Engine("standalone", "standalone", PRECISIONS)
OURS = (FUSED.name, COMPACT.name, STANDALONE.name)
STOCK = Engine("tensorflow", "stock", ("fp32",), {"TF_ENABLE_ONEDNN_OPTS": "0"})
ENGINES = {
    engine.name: engine
    for engine in (
        STOCK,
        Engine("tensorflow-onednn", "stock", ("fp32",), {"TF_ENABLE_ONEDNN_OPTS": "1"}),
        Engine("tensorflow-xla", "xla", ("fp32",)),
        Engine("onnxruntime", "ort", PRECISIONS, is_peer=True, obeys_isa_cap=False),
        Engine("openvino", "ov", PRECISIONS, is_peer=True),
        Engine("ctranslate2", "ct2", ("fp32", "int8"), is_peer=True),
        FUSED,
        COMPACT,
        STANDALONE,
    )
}


def choose_contestants(engines: list[str], precisions: list[Precision]) -> list[Contestant]:
    return [
        Contestant(engine, precision)
        for precision in PRECISIONS
        for engine in ENGINES.values()
        if engine.name in engines and precision in precisions and precision in engine.precisions
    ]
