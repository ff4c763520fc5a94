"""The table for batches that are mostly padding."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from bench.method import ACCURACY_BAR, ORT, OURS, heading, in_turns, row, start
from bench.worker import Worker
from bench.workloads import PADDED_TO, Workload

_ROWS = {
    "with mean pooling": ("minilm_mean", OURS),
    "bare, under `skip_padding`": ("minilm", f"{OURS}:skip"),
    "bare, by default": ("minilm", OURS),
}


def _error(ours: Worker, theirs: Worker, workload: Workload, has_zeros: bool) -> float:
    outputs = []
    with tempfile.TemporaryDirectory() as folder:
        for worker in (ours, theirs):
            worker.call("save_outputs", path := Path(folder) / "outputs.npz")
            with np.load(path) as saved:
                outputs.append(np.stack(list(saved.values())))
    got, wanted = outputs
    if has_zeros:
        wanted *= np.stack([workload.feed(seed)["attention_mask"] for seed in (0, 1)])[..., None]
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def padded(threads: int, rounds: int) -> None:
    title = f"MiniLM on 16 texts of 16 to 80 tokens, padded to {PADDED_TO}, in ms"
    heading(title, "Model", "onnxjit", "ONNX Runtime", "vs ORT", "Error")
    for name, (model, engine) in _ROWS.items():
        workload = Workload(model, (16, PADDED_TO))
        with Worker() as worker:  # so that what is timed is a start from the cache
            start(worker, engine, workload, threads)
        with Worker() as ours, Worker() as theirs:
            start(ours, engine, workload, threads)
            start(theirs, ORT, workload, threads)
            if not (error := _error(ours, theirs, workload, engine != OURS)) < ACCURACY_BAR:
                raise SystemExit(f"MiniLM {name}: outputs differ from ONNX Runtime's by {error}")
            times = in_turns({OURS: ours, ORT: theirs}, rounds)
        milliseconds = (f"{median(times[x]) * 1e3:.1f}" for x in (OURS, ORT))
        ratio = median(np.divide(times[ORT], times[OURS]))
        row(name, *milliseconds, f"{ratio:.2f}", f"{error:.0e}")


TABLES = {"padded": padded}
