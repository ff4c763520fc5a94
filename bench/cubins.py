"""Compiles workloads for NVIDIA's GPUs, without one, and checks what makes kernels fast.

Spills and instructions are read from the machine code. Bank conflicts and sectors are counted on
the emulator, in two blocks of each launch.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import nvidia

import onnxjit
from bench.method import heading, row
from bench.models import model_path
from bench.workloads import EVERY, Workload
from onnxjit.api.state import state_of
from onnxjit.compiler.kernels.gpu.gemm.staged_tile import Pipelined
from onnxjit.compiler.kernels.gpu.gemm.tiling import WarpTiling
from onnxjit.compiler.kernels.module import ModuleBuilder
from onnxjit.compiler.render import cubins
from onnxjit.devices.device import backend_of
from onnxjit.runtime.run import Run

ARCHITECTURES = (75, 80, 89, 90, 120)
ROWS = {
    **{x: EVERY[x] for x in ("resnet50", "resnet50-float16", "resnet50-int8", "minilm_query")},
    "distilbert-float16": EVERY["distilbert-float16"],
    "mobilenetv2-float16": EVERY["mobilenetv2-float16"],
    "minilm_batch, TF32": EVERY["minilm_batch"],
}
_LARGE_TILE = 128 * 128


class Figures(NamedTuple):
    kernels: int
    registers: int
    spilled: int
    conflicts: float
    """The share of further rounds among the main loops' requests to shared memory."""
    used: float
    overhead: float
    """The most other instructions for each matrix instruction in a large tile's main loop."""
    notes: list[str]

    def misses(self) -> list[str]:
        tests = {
            "spills": self.spilled,
            "has bank conflicts": self.conflicts,
            "uses under 90% of the bytes": self.used < 0.9,
            "has over 2 other instructions": self.overhead > 2,
        }
        return [words for words, fails in tests.items() if fails]


def main_loop(cubin: bytes) -> tuple[int, int]:
    """The matrix instructions and the others, in the shortest loop with most of the first.

    A `wgmma` counts as the `mma`s that it stands for.
    """
    tool = next(x for folder in nvidia.__path__ for x in Path(folder).glob("*/bin/nvdisasm"))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.run(
            [tool, "-c", file.name], capture_output=True, check=True, text=True
        )
    labels, products, loops = {}, [], [(0, 0)]
    for line in listing.stdout.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(products)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\w+)(.*)", line):
            wide = re.match(r"\.64x(\d+)x", found[2]) if found[1] in ("HGMMA", "IGMMA") else None
            products.append(int(wide[1]) // 8 if wide else found[1] in ("HMMA", "IMMA"))
            target = re.search(r"\.L_x_\d+", found[2])
            if found[1] == "BRA" and target and target[0] in labels:
                body = products[labels[target[0]] :]
                loops.append((sum(body), body.count(0)))
    return max(loops, key=lambda loop: (loop[0], -loop[1]))


def measure(workload: Workload, architecture: int, tf32: bool) -> Figures:
    """It runs in a process of its own, whose emulator has just this GPU."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import emulator

    warnings.simplefilter("ignore")
    emulator.install(gpus=[architecture])
    backend = backend_of(onnxjit.devices.get("cuda:0"))
    units = backend_of(onnxjit.devices.get(f"cuda:sm_{architecture}")).traits.units
    backend.traits = replace(backend.traits, units=units)
    made, large = {}, set()

    def compile_cubins(*arguments, compile_all=cubins.compile_cubins):
        compiled = compile_all(*arguments)
        made.update((x.code, x) for x in compiled)
        return compiled

    def function(builder, launch, nodes=(), usual=ModuleBuilder.function):
        name, plan = usual(builder, launch, nodes), getattr(launch.template, "plan", None)
        if isinstance(plan, Pipelined) and isinstance(plan.tiling, WarpTiling):
            large.update([name] * (plan.tiling.height * plan.tiling.width >= _LARGE_TILE))
        return name

    with (
        mock.patch.object(cubins, "compile_cubins", compile_cubins),
        mock.patch.object(ModuleBuilder, "function", function),
        emulator.counting() as counts,
    ):
        provider = "CUDAExecutionProvider", {"use_tf32": tf32}
        options = onnxjit.SessionOptions(strict=True)
        state = state_of(onnxjit.InferenceSession(model_path(workload.model), options, [provider]))
        _, executable = state.variants.run(Run(state.check_feed(workload.feed(0))))
    module, notes, overheads = executable.plan.devices[1].module, [], [0.0]
    for entry, code in zip(module.functions, module.objects, strict=True):
        own = counts.get(emulator.name_of(code), emulator.Counts(0, 0, 1, 1))
        notes += [f"{entry.name} spills {made[code].spilled} bytes"] * bool(made[code].spilled)
        notes += [f"{entry.name} has {own.conflicts:.0f} conflicts"] * bool(own.conflicts)
        if own.fetched - own.used > 0.02 * sum(x.fetched for x in counts.values()):
            notes.append(f"{entry.name} uses {own.used / own.fetched:.0%} of its bytes")
        if entry.name in large:
            matrix, others = main_loop(code)
            overheads.append(others / matrix)
            notes += [f"{entry.name} has {others} for {matrix}"] * (overheads[-1] > 2)
    requests, conflicts, used, fetched = map(sum, zip(*counts.values(), strict=True))
    return Figures(
        len(module.functions),
        max(made[code].registers for code in module.objects),
        sum(made[code].spilled for code in module.objects),
        conflicts / requests,
        used / fetched,
        max(overheads),
        notes,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cubins", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(EVERY)}")
    parser.add_argument("--architectures", type=int, nargs="+", default=ARCHITECTURES)
    options = parser.parse_args()
    if unknown := set(options.workloads) - (every := EVERY | ROWS).keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    os.environ["ONNXJIT_CACHE"] = "off"
    columns = "Kernels", "Registers", "Spilled", "Conflicts", "Bytes used", "Others"
    heading("The kernels of each workload", "Workload", "GPU", *columns)
    pairs = [(x, n) for x in options.workloads or ROWS for n in options.architectures]
    misses, context = [], multiprocessing.get_context("spawn")
    for name, _ in pairs:
        model_path(every[name].model)
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        jobs = [pool.submit(measure, every[x], n, x.endswith("TF32")) for x, n in pairs]
        for (name, architecture), job in zip(pairs, jobs, strict=True):
            x, gpu = job.result(), f"sm_{architecture}"
            shares = f"{x.conflicts:.1%}", f"{x.used:.0%}", f"{x.overhead:.2f}" * bool(x.overhead)
            row(name, gpu, *x[:3], *shares)
            if missed := x.misses():
                misses.append(f"{name} on {gpu} {', and '.join(missed)}. {'; '.join(x.notes)}")
    print("", *misses, sep="\n")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
