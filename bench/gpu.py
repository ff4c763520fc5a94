"""Checks and times every GPU of this machine. It needs no network, and only PyTorch beside onnxjit.

The peers are PyTorch replaying a CUDA graph, and ONNX Runtime's CUDA provider if it is installed.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch

import onnxjit
from bench import gpu_models
from onnxjit.api.providers import provider_for
from onnxjit.tools.profile import profile

ROWS = {
    f"{name}_{'x'.join(map(str, shape))}": (name, shape)
    for name, shapes in {
        "resnet50": [(1,), (32,)],
        "mobilenetv2": [(1,), (32,)],
        "minilm": [(1, 16), (64, 128)],
        "bert": [(1, 128), (16, 512)],
        "vit": [(1,), (32,)],
    }.items()
    for shape in shapes
}
PRECISIONS = {"float16": "float16", "float32": "float32", "tf32": "float32"}
"""The type of each precision's model."""

_TESTS = ("kernels/test_tensor_cores.py", "kernels/test_flash_attention.py")
_CUDA = "CUDAExecutionProvider"

Engine = Callable[[np.ndarray], np.ndarray]


def _session(library, path: Path, provider: tuple[str, dict], precision: str):
    (options := library.SessionOptions()).log_severity_level = 3
    name, own = provider
    session = library.InferenceSession(
        path, options, [(name, own | {"use_tf32": int(precision == "tf32")})]
    )
    if session.get_providers()[0] != name:
        raise SystemExit(f"{library.__name__} could not start {name}.")
    return session


def _precisions(device: str) -> list[str]:
    return [x for x in PRECISIONS if x != "tf32" or device.startswith("cuda")]


def _prepare(name: str, dtype: str, path: Path, devices: list[str]) -> None:
    """Exports a model, and leaves its plans in the cache."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    gpu_models.export(name, dtype, str(path))
    for device in devices:
        for precision in (x for x in _precisions(device) if PRECISIONS[x] == dtype):
            _session(onnxjit, path, provider_for(onnxjit.devices.get(device)), precision)


def _torch(model: torch.nn.Module, x: np.ndarray, precision: str) -> Engine:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    if not torch.cuda.is_available():
        return lambda x: model(torch.from_numpy(x)).numpy()
    held, graph = torch.from_numpy(x).cuda(), torch.cuda.CUDAGraph()
    if x.ndim == 4 and precision != "float32":
        model, held = (y.to(memory_format=torch.channels_last) for y in (model, held))
    for _ in range(3):
        model(held)
    with torch.cuda.graph(graph):
        result = model(held)

    def run(x: np.ndarray) -> np.ndarray:
        held.copy_(torch.from_numpy(x).cuda())
        graph.replay()
        return result.cpu().numpy()

    return run


def _seconds(engine: Engine, x: np.ndarray) -> float:
    times, end = [], time.perf_counter() + 0.05
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        engine(x)
        times.append(time.perf_counter() - start)
    return median(times)


def _measure(row: str, precision: str, model: torch.nn.Module, sessions: dict) -> dict[str, dict]:
    """For each engine, its seconds in each round and its error. Ours also have their kernels."""
    x, place = gpu_models.feed(*ROWS[row], PRECISIONS[precision]), next(model.parameters()).device
    given = torch.from_numpy(x).to(place)
    exact = gpu_models.network(ROWS[row][0]).to(place, torch.float64)
    expected = exact(given.double() if given.is_floating_point() else given).cpu().numpy()
    engines = {name: lambda x, s=s: s.run(None, {"x": x})[0] for name, s in sessions.items()}
    engines["torch"] = _torch(model, x, precision)
    found = {}
    for name, engine in engines.items():
        *_, last = (engine(x) for _ in range(3))
        error = np.linalg.norm(last - expected) / np.linalg.norm(expected)
        found[name] = {"error": float(error), "seconds": []}
    for name in [*engines] * 3:
        found[name]["seconds"].append(_seconds(engines[name], x))
    for name in sessions.keys() - {"onnxruntime"}:
        timings = profile(sessions[name], {"x": x}, range(3)).timings
        found[name]["kernels"] = [
            (t.task.engine, t.task.detail, t.seconds, t.flops) for t in timings
        ]
    return found


def _report(
    row: str, precision: str, found: dict[str, dict], devices: list[str]
) -> dict[str, float]:
    """Prints a row, and gives each device's speed over the faster peer's, or 0 if it is wrong."""
    peers, ratios = [x for name, x in found.items() if name not in devices], {}
    for name in (name for name in devices if name in found):
        is_right = found[name]["error"] <= max(1e-4, 3 * max(x["error"] for x in peers))
        ratios[name] = (
            is_right * min(median(x["seconds"]) for x in peers) / median(found[name]["seconds"])
        )
    cells = [f"{n} {median(x['seconds']) * 1e3:.2f} ms, {x['error']:.0e}" for n, x in found.items()]
    cells += [f"{name} {f'{x:.2f}×' if x else 'IS WRONG'}" for name, x in ratios.items()]
    print(f"{row:15} {precision:8}", " | ".join(cells), flush=True)
    return ratios


def _start_checks(devices: list[str], folder: Path) -> dict[str, subprocess.Popen]:
    """Every engine beside the CPU, and the tests of tensor cores if pytest's packages are here."""
    commands = {x: ["onnxjit", "devices", "--check", "-d", x] for x in devices}
    packages = "pytest", "pytest_timeout", "xdist", "hypothesis", "pyopencl", "onnxruntime"
    if "cuda:0" in devices and all(map(importlib.util.find_spec, packages)):
        tests = (str(Path(__file__).parents[1] / "tests/compiler" / x) for x in _TESTS)
        commands["tests"] = ["pytest", "-q", "--gpu", "-n", "4", *tests]
    started = {}
    for name, command in commands.items():
        with (folder / f"check-{name.replace(':', '')}.txt").open("w") as log:
            started[name] = subprocess.Popen(
                [sys.executable, "-m", *command], stdout=log, stderr=log
            )
    return started


def _gpus() -> list[str]:
    names = [x for x in onnxjit.devices.available() if x in ("cuda:0", "opencl:0")]
    if not names or not torch.cuda.is_available():
        raise SystemExit("There is no NVIDIA GPU for onnxjit and PyTorch. See `onnxjit devices`.")
    return names


def _run(rows: list[str], devices: list[str], out: Path, work: Path, deadline: float) -> bool:
    models = dict.fromkeys(ROWS[row][0] for row in rows)
    paths = {
        (x, dtype): work / f"{x}-{dtype}.onnx" for x in models for dtype in ("float16", "float32")
    }
    checks = _start_checks([x for x in devices if x != "cpu"], out)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(_prepare, *key, path, devices) for key, path in paths.items()]:
            job.result()
    for name, check in checks.items():
        print(f"Check of {name}: {'FAILED' if check.wait() else 'passed'}.", flush=True)
    libraries = {x: (onnxjit, provider_for(onnxjit.devices.get(x))) for x in devices}
    with contextlib.suppress(ImportError):
        import onnxruntime

        if _CUDA in onnxruntime.get_available_providers() and torch.cuda.is_available():
            libraries["onnxruntime"] = onnxruntime, (_CUDA, {})
    results, ratios = {}, {}
    for name, (precision, dtype) in ((x, pair) for x in models for pair in PRECISIONS.items()):
        if time.monotonic() > deadline:
            print(f"Out of time for {name} in {precision}.")
            continue
        sessions = {
            x: _session(library, paths[name, dtype], provider, precision)
            for x, (library, provider) in libraries.items()
            if x not in devices or precision in _precisions(x)
        }
        place = "cuda" if torch.cuda.is_available() else "cpu"
        model = gpu_models.network(name).to(place, getattr(torch, dtype))
        for row in (row for row in rows if ROWS[row][0] == name and sessions):
            results[f"{row} {precision}"] = found = _measure(row, precision, model, sessions)
            (out / "kernels.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
            for device, ratio in _report(row, precision, found, devices).items():
                size = "batch 1" if ROWS[row][1][0] == 1 else "large batches"
                ratios.setdefault((device, size), []).append(ratio)
    for (device, size), each in sorted(ratios.items()):
        mean = geometric_mean(each) if all(each) else 0
        print(f"{device}, {size}: {mean:.2f} times the faster peer, and at worst {min(each):.2f}.")
    return all(map(all, ratios.values())) and not any(x.returncode for x in checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"from {', '.join(ROWS)}")
    parser.add_argument("--out", type=Path, default="gpu-results", help="a folder for the details")
    parser.add_argument("--minutes", type=float, default=7, help="after which no row starts")
    parser.add_argument("--rehearse", nargs="+", metavar="DEVICE", help="such as cpu, with no GPU")
    options, started = parser.parse_args(), time.monotonic()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    devices = options.rehearse or _gpus()
    options.out.mkdir(parents=True, exist_ok=True)
    for device in devices:
        print(f"{device}: {onnxjit.devices.get(device).description}.")
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        os.environ.update(ONNXJIT_CACHE=str(Path(work, "cache")), ORT_DISABLE_TELEMETRY="1")
        run = functools.partial(_run, options.rows or list(ROWS), devices, options.out, Path(work))
        passed = run(started + 60 * options.minutes)
    print(f"It took {time.monotonic() - started:.0f} s. The details are in {options.out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
