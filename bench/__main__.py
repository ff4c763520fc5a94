"""Prints latency, a run's overhead, start-up time and the cost of a new shape, in Markdown."""

import argparse
import math
import sys
import time
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from bench import avx2, language, language_service, off_path, padded, sampling, scheduling, starts
from bench.method import OPENVINO, ORT, OURS, SETTLE, compare, heading, row, start
from bench.models import model_path, with_open_image_size
from bench.worker import Worker
from bench.workloads import (
    BATCHED,
    CONVERTED,
    CORE,
    EVERY,
    NEW_SHAPES,
    ONLY_STARTED,
    OTHERS,
    PROMPT,
    PUBLISHED,
    WORKLOADS,
    Workload,
)

ENGINES = OURS, ORT, OPENVINO
SEPARATE = (
    off_path.TABLES
    | padded.TABLES
    | language.TABLES
    | sampling.TABLES
    | scheduling.TABLES
    | language_service.TABLES
)
"""The tables that have models of their own."""


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{1 if seconds >= 1e-3 else 3}f}"


def latency(names: list[str], threads: int, rounds: int, chart: Path | None) -> None:
    times_of = ("onnxjit", "ONNX Runtime", "OpenVINO")
    columns = (*times_of, "vs ORT", "vs OpenVINO", "vs the faster", "Of FMA peak", "Error")
    with Worker() as worker:
        print(f"\nFMA peak: {(peak := worker.call('peak', threads)) / 1e9:.0f} GFLOP/s.")
    heading("Latency in ms, and how many times as fast onnxjit is", "Workload", *columns)
    speedups: list[tuple[float, ...]] = []
    for name in names:
        may_fail = [OPENVINO] if name in PUBLISHED else []
        times, error = compare(ENGINES, EVERY[name], threads, rounds, may_fail=may_fail)
        ratios = [median(np.divide(times.get(x, np.nan), times[OURS])) for x in (ORT, OPENVINO)]
        speedups.append((*ratios, np.nanmin(ratios)))
        failure = "is wrong" if OPENVINO in error else "cannot run it"
        with Worker() as worker:
            workload = EVERY[name]
            path = model_path(workload.model)
            limit = worker.call("flops", path, threads, workload.model, workload.shape) / peak
        row(
            name,
            *(_milliseconds(median(times[x])) if x in times else failure for x in ENGINES),
            *("" if np.isnan(ratio) else f"{ratio:.2f}" for ratio in speedups[-1]),
            f"{limit / median(times[OURS]):.0%}",
            f"{error[OURS]:.0e}",
        )
    by_peer = list(zip(*speedups, strict=True))
    known = [[ratio for ratio in ratios if not np.isnan(ratio)] for ratios in by_peer]
    for label, summarize in (("geometric mean", geometric_mean), ("worst", min)):
        row(label, "", "", "", *(f"{summarize(x):.2f}" if x else "" for x in known), "", "")
    if chart:
        from bench.chart import draw

        draw(chart, names, dict(zip(times_of[1:], by_peer, strict=False)))


def half(names: list[str], threads: int, rounds: int) -> None:
    engines = ours, *peers, default = f"{OURS}:half", ORT, OPENVINO, f"{OPENVINO}:default"
    times_of = "onnxjit", "ONNX Runtime", "OpenVINO, float32", "OpenVINO, default"
    columns = *times_of, "vs the faster in float32", "vs OpenVINO's default"
    title = 'Latency in ms under precision="half", and how many times as fast onnxjit is'
    heading(title, "Workload", *columns, "Error", "Error of OpenVINO's default")
    speedups = []
    for name in (name for name in names if EVERY[name].source() == EVERY[name]):
        times, error = compare(engines, EVERY[name], threads, rounds, bar=math.inf)
        ratios = {x: median(np.divide(times[x], times[ours])) for x in engines}
        speedups.append((min(ratios[x] for x in peers), ratios[default]))
        row(
            name,
            *(_milliseconds(median(times[x])) for x in engines),
            *(f"{ratio:.2f}" for ratio in speedups[-1]),
            *(f"{error[x]:.1e}" for x in (ours, default)),
        )
    for label, summarize in (("geometric mean", geometric_mean), ("worst", min)):
        summaries = (f"{summarize(x):.2f}" for x in zip(*speedups, strict=True))
        row(label, *[""] * len(engines), *summaries, "", "")


def overhead(threads: int, rounds: int) -> None:
    heading("A run of one Add of 16 numbers", "Engine", "µs", "vs ORT")
    times, _ = compare((OURS, ORT), Workload("one_node", (1, 16)), threads, rounds)
    for engine, own in times.items():
        row(engine, f"{median(own) * 1e6:.1f}", f"{median(np.divide(times[ORT], own)):.2f}")


def new_shapes(names: list[str], threads: int) -> None:
    title = "First run at a new shape over a repeated one, median of 3 processes"
    heading(title, "Model", "Shapes", "Median", "Worst", "Worst shape")
    for model in dict.fromkeys(EVERY[name].model for name in names):
        if model not in NEW_SHAPES:
            continue
        first, *shapes = NEW_SHAPES[model]
        resized = model in ("resnet50", "mobilenetv2") and any(
            shape[2:] != first[2:] for shape in shapes
        )
        path = with_open_image_size(model) if resized else None
        samples = []
        for _ in range(3):
            with Worker() as worker:
                start(worker, OURS, Workload(model, first), threads, path)
                samples.append([worker.call("first_over_repeated", shape) for shape in shapes])
        ratios = np.median(samples, axis=0)
        worst = "×".join(map(str, shapes[ratios.argmax()]))
        row(model, len(shapes), f"{median(ratios):.2f}", f"{ratios.max():.2f}", worst)


def generation(threads: int, rounds: int) -> None:
    heading("SmolLM2-135M-Instruct, 64 greedy tokens", "Engine", "Prompt, ms", "Tokens/s", "vs ORT")
    runs: dict[str, list[dict]] = {OURS: [], ORT: []}
    with Worker() as ours, Worker() as theirs:
        for _ in range(1 + rounds):
            for engine, worker in ((OURS, ours), (ORT, theirs)):
                time.sleep(SETTLE)
                runs[engine].append(
                    worker.call("generate", engine, model_path("smollm2"), threads, PROMPT, 64)
                )
    if any(run["tokens"] != runs[ORT][0]["tokens"] for run in runs[OURS]):
        raise SystemExit("The tokens differ from ONNX Runtime's.")
    if late := sum(runs[OURS][0]["compiles"][2:]) + sum(
        sum(run["compiles"]) for run in runs[OURS][1:]
    ):
        raise SystemExit(f"{late} plans were compiled as the text grew.")
    rates = {e: np.array([63 / sum(run["seconds"][1:]) for run in runs[e][1:]]) for e in runs}
    for engine, own in runs.items():
        prompt = median(run["seconds"][0] for run in own[1:])
        row(
            engine,
            f"{prompt * 1e3:.0f}",
            f"{median(rates[engine]):.1f}",
            f"{median(rates[engine] / rates[ORT]):.2f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"suite, core, others, batched, converted, published, or from {', '.join(EVERY)}",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    tables = (
        "latency",
        "half",
        "overhead",
        "start",
        "cold",
        "warm",
        "shapes",
        "generation",
        *SEPARATE,
    )
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--chart", type=Path, help="draw the latency table into this SVG file")
    parser.add_argument("--avx2", action="store_true", help="hold every engine to AVX2, on Linux")
    parser.add_argument(
        "--against", type=Path, help="another checkout, to compare cold starts with"
    )
    options = parser.parse_args()
    if options.avx2:
        avx2.hold_workers()
    sets = {"suite": WORKLOADS, "others": OTHERS, "batched": BATCHED, "converted": CONVERTED}
    sets |= {"published": PUBLISHED, "core": CORE}
    usual = "core" if options.only == "half" else "suite"
    names = [name for x in options.workloads or [usual] for name in sets.get(x, [x])]
    if unknown := set(names) - EVERY.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    for name in names if options.only not in SEPARATE else ():
        print(f"Getting {name}", file=sys.stderr)
        model_path(EVERY[name].model)
    print(", ".join(f"{engine} {version(engine)}" for engine in ENGINES), end=". ")
    print(f"Threads: {options.threads}." + " Held to AVX2." * options.avx2)
    if options.only in (None, "latency"):
        latency(names, options.threads, options.rounds, options.chart)
    if options.only == "half":
        half(names, options.threads, options.rounds)
    if options.only == "overhead" or not (options.only or options.workloads):
        overhead(options.threads, options.rounds)
    if options.only in (None, "start", "cold"):
        further = [] if options.workloads else list(ONLY_STARTED)
        starts.cold(names + further, options.threads, options.against and options.against.resolve())
    if options.only in (None, "start", "warm"):
        starts.warm(names, options.threads)
    if options.only in (None, "shapes"):
        new_shapes(names, options.threads)
    if options.only == "generation" or not (options.only or options.workloads):
        generation(options.threads, min(options.rounds, 5))
    for name, table in SEPARATE.items():
        if options.only == name or not (options.only or options.workloads):
            table(options.threads, min(options.rounds, 7))


main()
