"""Prints latency, start-up time and the cost of a new shape, as Markdown tables."""

import argparse
import contextlib
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from bench.models import model_path, with_open_image_size
from bench.worker import Worker
from bench.workloads import NEW_SHAPES, WORKLOADS, Workload

ENGINES = OURS, ORT, OPENVINO = "onnxjit", "onnxruntime", "openvino"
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


def latency(names: list[str], threads: int, rounds: int) -> None:
    columns = ("onnxjit", "ONNX Runtime", "OpenVINO", "vs ORT", "vs OpenVINO", "Error")
    heading("Latency in ms, and how many times as fast onnxjit is", "Workload", *columns)
    speedups: dict[str, list[float]] = {ORT: [], OPENVINO: []}
    for name in names:
        with contextlib.ExitStack() as stack:
            workers = {engine: stack.enter_context(Worker()) for engine in ENGINES}
            for engine, worker in workers.items():
                start(worker, engine, WORKLOADS[name], threads)
            error = errors(workers)
            if wrong := {engine: e for engine, e in error.items() if not e < ACCURACY_BAR}:
                raise SystemExit(f"{name}: outputs differ from ONNX Runtime's: {wrong}")
            times: dict[str, list[float]] = {engine: [] for engine in ENGINES}
            for turn in range(rounds):
                for engine in np.roll(ENGINES, turn):
                    time.sleep(SETTLE)
                    times[engine].append(workers[engine].call("latency", 0.3))
        for peer, ratios in speedups.items():
            ratios.append(median(np.divide(times[peer], times[OURS])))
        row(
            name,
            *(f"{median(times[engine]) * 1e3:.1f}" for engine in ENGINES),
            *(f"{ratios[-1]:.2f}" for ratios in speedups.values()),
            f"{error[OURS]:.0e}",
        )
    for label, summarize in (("geometric mean", geometric_mean), ("worst", min)):
        row(label, "", "", "", *(f"{summarize(ratios):.2f}" for ratios in speedups.values()), "")


def cold_start(names: list[str], threads: int) -> None:
    title = "Seconds from import to first result in a new process, median of 3"
    heading(title, "Workload", "onnxjit", "ONNX Runtime", "5 × ORT + 3")
    for name in names:
        times: dict[str, list[float]] = {OURS: [], ORT: []}
        for engine in (OURS, ORT) * 3:
            with Worker() as worker:
                times[engine].append(start(worker, engine, WORKLOADS[name], threads))
        ours, theirs = median(times[OURS]), median(times[ORT])
        row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{5 * theirs + 3:.2f}")


def new_shapes(names: list[str], threads: int) -> None:
    title = "First run at a new shape over a repeated one, median of 3 processes"
    heading(title, "Model", "Shapes", "Median", "Worst", "Worst shape")
    for model in dict.fromkeys(WORKLOADS[name].model for name in names):
        if model not in NEW_SHAPES:
            continue
        first, *shapes = NEW_SHAPES[model]
        resized = any(shape[2:] != first[2:] for shape in shapes)
        path = with_open_image_size(model) if resized else None
        samples = []
        for _ in range(3):
            with Worker() as worker:
                start(worker, OURS, Workload(model, first), threads, path)
                samples.append([worker.call("first_over_repeated", shape) for shape in shapes])
        ratios = np.median(samples, axis=0)
        worst = "×".join(map(str, shapes[ratios.argmax()]))
        row(model, len(shapes), f"{median(ratios):.2f}", f"{ratios.max():.2f}", worst)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", choices=("latency", "start", "shapes"))
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    for name in names:
        print(f"Getting {name}", file=sys.stderr)
        model_path(WORKLOADS[name].model)
    print(", ".join(f"{engine} {version(engine)}" for engine in ENGINES), end=". ")
    print(f"Threads: {options.threads}.")
    if options.only in (None, "latency"):
        latency(names, options.threads, options.rounds)
    if options.only in (None, "start"):
        cold_start(names, options.threads)
    if options.only in (None, "shapes"):
        new_shapes(names, options.threads)


main()
