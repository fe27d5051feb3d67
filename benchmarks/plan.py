"""Turns the options of a run into the batches and model files that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.engines import Contestant
from benchmarks.models import Model, ModelFiles
from benchmarks.protocol import Batch
from benchmarks.results import Workload
from benchmarks.workloads import DEFAULT_WORKLOADS, MRPC_LENGTH, Batcher, in_batches, readme_pairs
from model_modifier.errors import RefusalError
from model_modifier.evaluate.glue import read_mrpc, read_sst2
from model_modifier.evaluate.tokens import Tokenizer

SIZE_KEYS = (
    ("hidden_size", "dim", "d_model"),
    ("intermediate_size", "hidden_dim", "d_ff"),
    ("num_hidden_layers", "n_layers", "num_layers"),
)


@dataclass(frozen=True)
class Options:
    model: Model
    contestants: Sequence[Contestant]
    mrpc: Path | None
    workloads: Sequence[str] = DEFAULT_WORKLOADS
    sst2: Path | None = None
    threads: int = 2
    callers: int = 1
    repeats: int = 3
    max_isa: str | None = None
    frozen: bool = False
    skip_padding: bool = False


@dataclass(frozen=True)
class LabelledBatches:
    batches: list[Batch]
    labels: np.ndarray


class Plan:
    def __init__(self, options: Options) -> None:
        if options.sst2 and options.model.head != "classifier":
            raise RefusalError("--sst2 scores a classifier: use it with --model distilbert")
        pairs = read_mrpc(options.mrpc).texts if options.mrpc else readme_pairs()
        self.options = options
        self.files = ModelFiles(options.model, options.frozen, options.skip_padding)
        tokenizer = Tokenizer.load(self.files.export)
        batcher = Batcher(tokenizer, self.files.signature.inputs, tokenizer.encode(pairs, max_length=MRPC_LENGTH))

        self.first_request = batcher.workload("1x16")
        self.batches = {name: batcher.workload(name) for name in options.workloads}
        self.workloads = [self._describe(name, batch) for name, batch in self.batches.items()]
        for workload in self.workloads:
            if workload.length > tokenizer.max_length:
                raise RefusalError(f"{workload.name} is too long: the model takes {tokenizer.max_length} tokens")
        self.sst2 = sst2_batches(options.sst2, batcher) if options.sst2 else None
        self.paths = {
            contestant: self.files.for_contestant(contestant, batcher.samples()) for contestant in options.contestants
        }

    def _describe(self, name: str, batch: Batch) -> Workload:
        """Counts only work that an output needs: no padding that is unread, and no last layer under a classifier."""
        config, head = self.files.config, self.options.model.head
        hidden, intermediate, layers = (next(config[key] for key in keys if key in config) for keys in SIZE_KEYS)
        layers -= head == "classifier"
        if config.get("feed_forward_proj", "").startswith("gated") or config["model_type"] == "modernbert":
            intermediate *= 1.5
        batch_size, length = batch["attention_mask"].shape
        keys = batch["attention_mask"].sum(axis=1)
        reads_padding = head in ("tokens", "answers") and not self.options.skip_padding
        rows = np.full(batch_size, length) if reads_padding else keys
        is_global = np.arange(layers)[:, None] % config.get("global_attn_every_n_layers", 1) == 0
        attended = np.where(is_global, keys, np.minimum(keys, config.get("local_attention", 0) + 1))
        multiply_adds = rows * (2 * hidden * (hidden + intermediate + attended)) + keys * 2 * hidden**2
        return Workload(name, batch_size, length, int(keys.sum()), 2.0 * float(multiply_adds.sum()))


def sst2_batches(path: Path, batcher: Batcher) -> LabelledBatches:
    data = read_sst2(path)
    rows = batcher.tokenizer.encode(data.texts, max_length=MRPC_LENGTH)
    order = np.argsort([len(row.ids) for row in rows], kind="stable")
    batches = [batcher.batch(some) for some in in_batches([rows[index] for index in order], 32)]
    return LabelledBatches(batches, np.array(data.labels)[order])
