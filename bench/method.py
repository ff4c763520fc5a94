"""How engines are compared: a process for each, outputs checked first, and turns over rounds."""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.models import model_path
from bench.worker import Worker
from bench.workloads import Workload

ORT = "onnxruntime"
ACCURACY_BAR = 1e-3
SETTLE = 0.25
"""Seconds for one engine's spinning threads to go to sleep before the next one's turn."""


def start(worker: Worker, engine: str, workload: Workload, threads: int, path=None) -> float:
    path = path or model_path(workload.model)
    return worker.call("start", engine, path, threads, workload.model, workload.shape)


def errors(workers: dict[str, Worker]) -> dict[str, float]:
    """Each engine's worst relative L2 error against ONNX Runtime."""
    outputs = {}
    with tempfile.TemporaryDirectory() as folder:
        for engine, worker in workers.items():
            worker.call("save_outputs", path := Path(folder) / f"{engine}.npz")
            with np.load(path) as saved:
                outputs[engine] = [array.astype(np.float64) for array in saved.values()]
    return {
        engine: np.max(
            [
                np.linalg.norm(a - b) / np.linalg.norm(b)
                for a, b in zip(got, outputs[ORT], strict=True)
            ]
        )
        for engine, got in outputs.items()
    }


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---|" + "--:|" * (len(columns) - 1))


def compare(
    engines: Sequence[str], workload: Workload, threads: int, rounds: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each engine's seconds in each round, and its error."""
    with contextlib.ExitStack() as stack:
        workers = {e: stack.enter_context(Worker()) for e in dict.fromkeys((*engines, ORT))}
        for engine, worker in workers.items():
            start(worker, engine, workload, threads)
        error = errors(workers)
        if wrong := {engine: e for engine, e in error.items() if not e < ACCURACY_BAR}:
            raise SystemExit(f"{workload}: outputs differ from ONNX Runtime's: {wrong}")
        times: dict[str, list[float]] = {engine: [] for engine in engines}
        for turn in range(rounds):
            for engine in np.roll(engines, turn):
                time.sleep(SETTLE)
                times[engine].append(workers[engine].call("latency", 0.3))
    return times, error
