"""Exported libraries from C++, beside Python's sessions and ONNX Runtime's library."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnxruntime

import onnxjit
from bench.c_programs import DRIVER, Client, build, export, peer_library, write_feeds
from bench.method import ACCURACY_BAR, ORT, OURS, QUANTIZED_BAR, heading, in_turns, row, start
from bench.models import model_path
from bench.worker import Worker
from bench.workloads import WORKLOADS, Workload

EVERY = WORKLOADS | {"one_node": Workload("one_node", (1, 16))}
THREADS, STARTS = 2, 5


def _start(program: Path, library: Path, model: Path, folder: Path) -> list[float]:
    """The ms and the peak's MB when it has opened, and from its start to a first result."""
    began = time.perf_counter()
    with Client([program], library, model, folder) as client:
        opened = client.call("open") * 1e3, client.call("VmHWM") / 1024
        client.call("run", 1)
        return [*opened, (time.perf_counter() - began) * 1e3, client.call("VmHWM") / 1024]


def _check(workload: Workload, own: list, peers: list) -> None:
    """A quantized model is held to its float32 source, as in `method.compare`."""

    def error(got: list, wanted: list) -> float:
        pairs = zip(got, wanted, strict=True)
        return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])

    reference, bar = peers, ACCURACY_BAR
    if workload.model.endswith("int8"):
        source = onnxruntime.InferenceSession(model_path(workload.source().model))
        reference = source.run(None, workload.feed(0))
        bar = QUANTIZED_BAR * error(peers, reference)
    if not error(own, reference) < bar:
        raise SystemExit(f"{workload}: outputs differ from ONNX Runtime's.")


def _measure(workload: Workload, rounds: int, folder: Path, program: Path) -> tuple[list, list]:
    model, feeds = model_path(workload.model), [workload.feed(seed) for seed in (0, 1)]
    ours, theirs = export(folder / "library", model), peer_library()
    write_feeds(folder, feeds)
    if not program.exists():
        build(DRIVER, ours, program)
    expected = onnxjit.InferenceSession(model).run(None, feeds[0])
    with Worker() as worker:  # so that the timed one starts from the cache
        start(worker, OURS, workload, THREADS)
    with (
        Client([program], ours, model, folder) as own,
        Client([program], theirs, model, folder) as peer,
        Worker() as python,
    ):
        own.call("open"), peer.call("open"), start(python, OURS, workload, THREADS)
        is_same = all(map(np.array_equal, own.outputs(expected), expected))
        _check(workload, *(x.outputs(expected) for x in (own, peer)))
        times = in_turns({"library": own, "python": python, ORT: peer}, rounds)
    gains = [median(np.divide(times[x], times["library"])) for x in ("python", ORT)]
    copy = Path(shutil.copy(model, folder / "copy.onnx"))
    cases = (ours, model), (theirs, model), (ours, copy)
    starts = np.median(
        [[_start(program, *x, folder) for x in cases] for _ in range(STARTS)], axis=0
    )
    sizes = (
        sum(x.stat().st_size for x in ours.glob(name)) / 2**20 for name in ("*.so", "*.weights")
    )
    return [median(times["library"]) * 1e3, *gains, is_same], [*starts.T.ravel(), *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.c_api", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(EVERY)}")
    parser.add_argument("--rounds", type=int, default=7)
    options, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as home:
        for name in options.workloads or EVERY:
            with tempfile.TemporaryDirectory() as folder:
                program = Path(home, "client")
                found[name] = _measure(EVERY[name], options.rounds, Path(folder), program)
    heading("Runs", "Workload", "From C++, ms", "vs Python", "vs ORT", "Python's bits")
    for name, ((own, *gains, is_same), _) in found.items():
        row(name, f"{own:.3g}", *(f"{x:.2f}" for x in gains), "yes" if is_same else "no")
    suite = [runs[1:3] for name, (runs, _) in found.items() if name in WORKLOADS]
    row("The suite's mean", "", *(f"{geometric_mean(x):.2f}" for x in zip(*suite, strict=True)), "")
    heading(
        f"Starts: medians of {STARTS} processes",
        *("Workload", "Open, ms", "ORT", "A new copy", "Open, MB", "ORT"),
        *("First result, ms", "ORT"),
        *("Peak, MB", "ORT", "Library, MB", "Weights"),
    )
    for name, (_, figures) in found.items():
        row(name, *(f"{x:.{2 if x < 10 else 0}f}" for x in np.delete(figures, [5, 8, 11])))


main()
