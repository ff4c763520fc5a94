"""What a contraction is likely to cost on the vector units, which other ways have to beat."""

from __future__ import annotations

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.kernels.cpu.gemm.blocking import Geometry
from onnxjit.compiler.kernels.cpu.winograd import engine as winograd
from onnxjit.compiler.kernels.windows import rows_and_depth
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims

_FMAS_PER_CYCLE = 1.75


def winograd_share(problem: Contraction, target: Target) -> float:
    """The part of the direct way's time that the best float32 engine takes."""
    if not problem.windows or winograd.ENGINE.objection(problem, target):
        return 1
    return min(winograd.relative_cost(problem, target), 1)


def vector_cycles(problem: Contraction, target: Target) -> float:
    """The cycles of one of the batch's products."""
    shape, left = Geometry(problem, *rows_and_depth(problem)), problem.a.memory.dtype
    weights = dims.hint(shape.depth * shape.taps * shape.width)
    per_instruction = target.lanes(F32) * (4 if left.itemsize == 1 else 1)
    work = dims.hint(shape.height) * weights / per_instruction
    fetched = 0 if isinstance(problem.b, Access) else weights * left.itemsize
    return winograd.overlapped(work, fetched) * winograd_share(problem, target) / _FMAS_PER_CYCLE
