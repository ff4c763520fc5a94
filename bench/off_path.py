"""The tables for models that are no dense networks: loops, and classical machine learning."""

import contextlib
import sys
import tempfile
from statistics import median

import numpy as np

from bench.method import ACCURACY_BAR, ORT, OURS, compare, heading, in_turns, row, start
from bench.models import environment
from bench.worker import Worker
from bench.workloads import LOOPS, TRAINED, Workload

_ROWS = (10_000, 1)


def _cells(times: dict[str, list[float]], *peers: str) -> list[str]:
    ratios = (median(np.divide(times[peer], times[OURS])) for peer in peers)
    own = (f"{median(times[engine]) * 1e6:,.1f}" for engine in (OURS, *peers))
    return [*own, *(f"{ratio:.2f}" for ratio in ratios)]


def loops(threads: int, rounds: int) -> None:
    heading("Loops, in µs", "Workload", "onnxjit", "ONNX Runtime", "vs ORT")
    for name, workload in LOOPS.items():
        row(name, *_cells(compare((OURS, ORT), workload, threads, rounds)[0], ORT))


def classical(threads: int, rounds: int) -> None:
    columns = (x for rows in ("10,000 rows", "One row") for x in (rows, "ORT", "vs ORT"))
    heading("Classical models, in µs", "Model", *columns)
    for name in (name for name, (_, trees) in TRAINED.items() if trees == 100):
        each = (compare((OURS, ORT), Workload(name, (n,)), threads, rounds)[0] for n in _ROWS)
        row(name, *(cell for times in each for cell in _cells(times, ORT)))


def boosters(threads: int, rounds: int) -> None:
    peers = "lleaves", "lightgbm"
    columns = "onnxjit", "lleaves", "LightGBM", "vs lleaves", "vs LightGBM"
    heading("LightGBM's models on 10,000 rows, in µs", "Model", *columns)
    for name in ("lightgbm", "lightgbm_regressor"):
        with contextlib.ExitStack() as stack:
            pythons = {OURS: sys.executable, "lightgbm": sys.executable}
            pythons["lleaves"] = environment("lleaves-env")
            workers = {x: stack.enter_context(Worker(python=pythons[x])) for x in pythons}
            for engine, worker in workers.items():
                start(worker, engine, Workload(name, _ROWS[:1]), threads)
            ours, *theirs = (np.array(worker.call("last_column")) for worker in workers.values())
            if any(np.linalg.norm(ours - y) > ACCURACY_BAR * np.linalg.norm(y) for y in theirs):
                raise SystemExit(f"{name}: the engines' results differ.")
            row(name, *_cells(in_turns(workers, rounds), *peers))


def forest_starts(threads: int, rounds: int) -> None:
    title = "From import to first result of 1,000 trees, in seconds: medians of 3"
    heading(title, "Model", "Cold", "Warm", "ORT")

    def seconds(engine: str, name: str, cache: str) -> float:
        with Worker(cache) as worker:
            return start(worker, engine, Workload(name, (1,)), threads)

    for name in (name for name, (_, trees) in TRAINED.items() if trees == 1000):
        turns = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                turns.append([seconds(engine, name, cache) for engine in (OURS, OURS, ORT)])
        row(name, *(f"{x:.2f}" for x in np.median(turns, axis=0)))


TABLES = {"loops": loops, "classical": classical, "boosters": boosters, "forests": forest_starts}
