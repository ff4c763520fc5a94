"""Compares with tinygrad and CLBlast on the first OpenCL device: `python -m bench.opencl`."""

import argparse
import time
from collections.abc import Callable
from importlib.metadata import version
from statistics import median

import numpy as np
import pyclblast
import pyopencl as cl
from onnx import TensorProto, helper, numpy_helper
from pyopencl import array as cl_array

import onnxjit
from bench.method import ACCURACY_BAR, compare, heading, row
from bench.workloads import CORE, WORKLOADS
from onnxjit.devices.device import backend_of

WHOLE, SPLIT = "onnxjit:opencl", "onnxjit:split"
MATMULS = [(16, 384, 1536), (128, 768, 3072), (3136, 64, 256), (512, 512, 512), (2048, 2048, 2048)]


def latency(names: list[str], threads: int, rounds: int, beam: int) -> None:
    peer = f"tinygrad:{beam}"
    columns = ("onnxjit", "tinygrad", "vs tinygrad", "Error", "Split", "Error")
    heading("Latency in ms. Split leaves Add and Softmax to the CPU", "Workload", *columns)
    for name in names:
        times, error = compare((WHOLE, SPLIT, peer), WORKLOADS[name], threads, rounds)
        ours, split, theirs = (f"{median(times[e]) * 1e3:.1f}" for e in (WHOLE, SPLIT, peer))
        ratio = median(np.divide(times[peer], times[WHOLE]))
        row(name, ours, theirs, f"{ratio:.2f}", f"{error[WHOLE]:.0e}", split, f"{error[SPLIT]:.0e}")


def _ours(a: np.ndarray, b: np.ndarray, constant: bool) -> tuple[Callable, Callable]:
    fed = {"a": a} if constant else {"a": a, "b": b}
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["a", "b"], ["c"])],
        "matmul",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in fed.items()],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(b, "b")] * constant,
    )
    options = onnxjit.SessionOptions(strict=True)
    session = onnxjit.InferenceSession(
        helper.make_model(graph), options, ["OpenCLExecutionProvider"]
    )
    binding = session.io_binding()
    for name, x in fed.items():
        binding.bind_ortvalue_input(name, onnxjit.OrtValue.ortvalue_from_numpy(x, "opencl"))
    binding.bind_output("c", "opencl")
    return lambda: session.run_with_iobinding(binding), lambda: binding.copy_outputs_to_cpu()[0]


def _clblast(a: np.ndarray, b: np.ndarray) -> tuple[Callable, Callable]:
    queue = cl.CommandQueue(backend_of(onnxjit.devices.get("opencl:0"))._driver.context)
    (m, k), n = a.shape, b.shape[1]
    x, y, z = (cl_array.to_device(queue, one) for one in (a, b, np.zeros((m, n), np.float32)))
    return lambda: (pyclblast.gemm(queue, m, n, k, x, y, z, k, n, n), queue.finish()), z.get


def _seconds(run: Callable) -> float:
    times: list[float] = []
    while sum(times) < 0.2:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times)


def matmul(rounds: int) -> None:
    columns = ("onnxjit", "CLBlast", "vs CLBlast", "onnxjit, B a weight")
    heading("Float32 matmul in GFLOP/s, with all matrices on the device", "M×K×N", *columns)
    for m, k, n in MATMULS:
        random = np.random.default_rng(0)
        a, b = (random.standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
        engines, exact = [_ours(a, b, False), _clblast(a, b), _ours(a, b, True)], a @ b
        for run, result in engines:
            run()
            if not np.linalg.norm(result() - exact) < ACCURACY_BAR * np.linalg.norm(exact):
                raise SystemExit(f"A product of {m}×{k}×{n} is wrong.")
        time.sleep(0.5)  # NumPy's threads are still spinning
        rates = np.array(
            [[2e-9 * m * k * n / _seconds(run) for run, _ in engines] for _ in range(rounds)]
        )
        ours, theirs, packed = (f"{rate:.1f}" for rate in np.median(rates, axis=0))
        row(f"{m}×{k}×{n}", ours, theirs, f"{median(rates[:, 0] / rates[:, 1]):.2f}", packed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.opencl", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=int, default=2, help="for the CPU's share of a split")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--beam", type=int, default=0, help="lets tinygrad tune, which takes long")
    parser.add_argument("--only", choices=("latency", "matmul"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    print(f"Device: {onnxjit.devices.get('opencl:0').description}.")
    print(", ".join(f"{name} {version(name)}" for name in ("onnxjit", "tinygrad", "pyclblast")))
    if options.only != "matmul":
        latency(options.workloads or list(CORE), options.threads, options.rounds, options.beam)
    if options.only != "latency":
        matmul(options.rounds)


main()
