"""Compares with ONNX Runtime's WebGPU provider on the first adapter: `python -m bench.webgpu`."""

import argparse
import time
from importlib.metadata import version
from statistics import median

import numpy as np
import psutil

import onnxjit
from bench.method import compare, heading, row
from bench.workloads import CORE, WORKLOADS
from onnxjit.devices.device import backend_of

OURS, PEER = "onnxjit:webgpu", "onnxruntime:webgpu"
PROVIDERS = [("WebGpuExecutionProvider", {"device_id": 0})]
CHAINS = (20, 220)


def latency(names: list[str], rounds: int) -> None:
    heading("Latency in ms", "Workload", "onnxjit", "ONNX Runtime", "vs ORT", "Error")
    for name in names:
        times, error = compare((OURS, PEER), WORKLOADS[name], 2, rounds, may_fail=[PEER])
        ours, theirs, ratio = median(times[OURS]), "wrong" if PEER in error else "fails", ""
        if PEER in times:
            theirs = f"{median(times[PEER]) * 1e3:.0f}"
            ratio = f"{median(np.divide(times[PEER], times[OURS])):.2f}"
        row(name, f"{ours * 1e3:.0f}", theirs, ratio, f"{error[OURS]:.0e}")


def _host_seconds(layers: int, runs: int) -> tuple[int, np.ndarray]:
    """The kernels of a chain of tiny layers. For one run, the processor time of this process and of
    the worker's thread that encodes and submits, and the time that passes."""
    graph, random = onnxjit.Graph(), np.random.default_rng(0)
    y = graph.input("x", [1, 8], np.float32)
    for _ in range(layers):
        y = graph.Tanh(graph.MatMul(y, random.standard_normal((8, 8), np.float32)))
    graph.output(y, "y")
    session = graph.session(onnxjit.SessionOptions(strict=True), PROVIDERS)
    session.run(None, feed := {"x": np.ones((1, 8), np.float32)})
    worker = psutil.Process(backend_of(onnxjit.devices.get("webgpu:0")).driver.process.pid)

    def clocks() -> np.ndarray:
        first = worker.threads()[0]
        return np.array([time.process_time(), first.user_time + first.system_time, time.time()])

    before = clocks()
    for _ in range(runs):
        session.run(None, feed)
    kernels = sum(x.engine not in ("upload", "download") for x in session.explain().tasks)
    return kernels, (clocks() - before) / runs


def host(runs: int) -> None:
    heading("A run's cost in µs", "", "The caller", "The worker", "With the adapter's work")
    (few, short), (many, long) = (_host_seconds(layers, runs) for layers in CHAINS)
    each = (long - short) / (many - few)
    for name, seconds in (("Each kernel", each), ("Each run", short - few * each)):
        row(name, *(f"{x * 1e6:.1f}" for x in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.webgpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("latency", "host"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    print(f"Device: {onnxjit.devices.get('webgpu:0').description}.")
    print(", ".join(f"{x} {version(x)}" for x in ("onnxjit", "wgpu", "onnxruntime-ep-webgpu")))
    if options.only != "host":
        latency(options.workloads or list(CORE), options.rounds)
    if options.only != "latency":
        host(500 * options.rounds)


main()
