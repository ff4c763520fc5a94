"""Compiles the suite for NVIDIA's GPUs, without one, and reports what the kernels take of them."""

import argparse
import os
from unittest import mock

import onnxjit
from bench.method import heading, row
from bench.models import model_path
from bench.workloads import EVERY, WORKLOADS
from onnxjit.api.state import state_of
from onnxjit.compiler.render.cubins import Cubin
from onnxjit.compiler.schedule.module import ModuleBuilder

TARGETS = [(75, False), (80, False), (90, False), (80, True), (90, True)]
"""Each architecture, and whether float32 goes to its tensor cores."""
MAY_NOT_SPILL = ("matmul", "conv", "depthwise")


def kernels(name: str, architecture: int, tf32: bool) -> list[tuple[str, Cubin]]:
    found: dict[Cubin, str] = {}

    def noting(builder: ModuleBuilder, cubins=ModuleBuilder.cubins) -> dict[str, Cubin]:
        made = cubins(builder)
        found.update(zip(made.values(), made, strict=True))
        return made

    provider = "CUDAExecutionProvider", {"device_id": f"sm_{architecture}", "use_tf32": tf32}
    with mock.patch.object(ModuleBuilder, "cubins", noting):
        options, workload = onnxjit.SessionOptions(strict=True), EVERY[name]
        session = onnxjit.InferenceSession(model_path(workload.model), options, [provider])
        state_of(session).variants.prepare(state_of(session).check_feed(workload.feed(0)))
    return [(kernel, cubin) for cubin, kernel in found.items()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cubins", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(EVERY)}")
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := set(names) - EVERY.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    os.environ["ONNXJIT_CACHE"] = "off"
    columns = [f"sm_{number}{', TF32' * tf32}" for number, tf32 in TARGETS]
    title = "Kernels / most registers / most shared memory in KB / bytes spilled"
    heading(title, "Workload", *columns)
    spills = []
    for name in names:
        cells = []
        for column, target in zip(columns, TARGETS, strict=True):
            found = kernels(name, *target)
            _, registers, spilled, shared = zip(*(cubin for _, cubin in found), strict=True)
            cells.append(
                f"{len(found)} / {max(registers)} / {max(shared) / 1024:.0f} / {sum(spilled)}"
            )
            spills += [f"{kernel} ({name}, {column})" for kernel, cubin in found if cubin.spilled]
        row(name, *cells)
    print(f"\nKernels that spill: {', '.join(spills) or 'none'}.")
    if any(engine in spill.split()[0] for spill in spills for engine in MAY_NOT_SPILL):
        raise SystemExit("A matmul or a convolution spills.")


main()
