"""A system under test for MLPerf's LoadGen, which answers SQuAD windows."""

import queue
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from model_modifier.errors import RefusalError
from model_modifier.evaluate.predictor import Predictor, progress_bar
from model_modifier.evaluate.spans import stack_span_logits
from model_modifier.evaluate.tokens import Tokens
from model_modifier.model.text_files import read_json

try:
    import mlperf_loadgen as loadgen
except ImportError:
    loadgen = None

SCENARIOS = ("SingleStream", "Offline", "Server")
# MLPerf Inference's bound on the 99th percentile of BERT's latency in the Server scenario.
SERVER_LATENCY_MS = 130
SUMMARY_LOG = "mlperf_log_summary.txt"
_ACCURACY_LOG = "mlperf_log_accuracy.json"
_DETAIL_LOG = "mlperf_log_detail.txt"
_TRACE_LOG = "mlperf_log_trace.json"


@dataclass(frozen=True)
class Load:
    """What LoadGen is to send. It sizes a run by `target_qps`, and goes on for `seconds` and `queries` at least."""

    scenario: str
    accuracy: bool
    seconds: float
    queries: int
    target_qps: float
    latency_ms: float = SERVER_LATENCY_MS


class SystemUnderTest:
    """One worker takes whatever is waiting, in batches of like length. A response is float32 [tokens, 2]."""

    def __init__(self, predictor: Predictor, rows: Sequence[Tokens], batch_size: int) -> None:
        self._predictor, self._rows, self._batch_size = predictor, rows, batch_size
        self._outputs = predictor.span_outputs()
        self._waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._failure: Exception | None = None

    def run(self, load: Load, log_dir: Path) -> None:
        """Runs one test, and leaves LoadGen's logs in `log_dir`."""
        log_dir.mkdir(parents=True, exist_ok=True)
        # If LoadGen cannot open a log it returns with no error, and the last run's logs would pass for this one's.
        for name in (SUMMARY_LOG, _ACCURACY_LOG, _DETAIL_LOG, _TRACE_LOG):
            (log_dir / name).write_bytes(b"")
        logs = loadgen.LogSettings()
        logs.log_output.outdir, logs.enable_trace = str(log_dir), False
        system = loadgen.ConstructSUT(self._issue, lambda: None)
        library = loadgen.ConstructQSL(len(self._rows), len(self._rows), lambda _: None, lambda _: None)
        worker = threading.Thread(target=self._work, args=[len(self._rows) if load.accuracy else 0], daemon=True)
        worker.start()
        # Python handles no signal while LoadGen holds this thread, which may be for hours.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            loadgen.StartTestWithLogSettings(system, library, _settings(load), logs)
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
            self._waiting.put(None)
            worker.join()
            loadgen.DestroyQSL(library)
            loadgen.DestroySUT(system)
        if self._failure:
            raise self._failure

    def respond(self, indices: Sequence[int]) -> list[np.ndarray]:
        rows = [self._rows[index] for index in indices]
        outputs = self._predictor.predict(rows, self._outputs, self._batch_size, progress=False)
        return [stack_span_logits(output)[: len(row)] for row, output in zip(rows, outputs, strict=True)]

    def _issue(self, samples: Sequence[Any]) -> None:
        for sample in sorted(samples, key=lambda sample: -len(self._rows[sample.index])):
            self._waiting.put(sample)

    def _work(self, total: int) -> None:
        with progress_bar(total) as bar:
            while (first := self._waiting.get()) is not None:
                samples = [first]
                while len(samples) < self._batch_size and not self._waiting.empty():
                    samples.append(self._waiting.get())
                self._complete(samples)
                bar.update(len(samples))

    def _complete(self, samples: Sequence[Any]) -> None:
        """LoadGen waits for every response, so after a failure it gets empty ones."""
        arrays = [np.empty(0, np.float32)] * len(samples)
        if not self._failure:
            try:
                arrays = self.respond([sample.index for sample in samples])
            except Exception as error:
                self._failure = error
        pairs = zip(samples, arrays, strict=True)
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(s.id, a.ctypes.data, a.nbytes) for s, a in pairs])


def require_loadgen() -> None:
    if loadgen is None:
        raise RefusalError("LoadGen is not installed: run `pip install '.[mlperf]'` in model-modifier's folder")


def read_accuracy_log(log_dir: Path, count: int) -> list[np.ndarray]:
    """The logits of each of `count` windows, as LoadGen recorded them."""
    file = log_dir / _ACCURACY_LOG
    responses = {entry["qsl_idx"]: bytes.fromhex(entry["data"]) for entry in read_json(file)}
    if sorted(responses) != list(range(count)):
        raise RefusalError(f"{file} answers {len(responses)} of {count} windows: see {_DETAIL_LOG} beside it")
    return [np.frombuffer(responses[index], np.float32).reshape(-1, 2) for index in range(count)]


def _settings(load: Load) -> Any:
    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, load.scenario)
    settings.mode = loadgen.TestMode.AccuracyOnly if load.accuracy else loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms, settings.min_query_count = round(1000 * load.seconds), load.queries
    settings.offline_expected_qps = settings.server_target_qps = load.target_qps
    settings.single_stream_expected_latency_ns = round(1e9 / load.target_qps)
    settings.server_target_latency_ns = round(1e6 * load.latency_ms)
    return settings
