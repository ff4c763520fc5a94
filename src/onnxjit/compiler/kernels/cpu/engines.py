"""The engines of the CPU."""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu import elementwise, grouped, rounding_gemm, stencil
from onnxjit.compiler.kernels.cpu.amx import engines as amx
from onnxjit.compiler.kernels.cpu.chains import attention, band, projections
from onnxjit.compiler.kernels.cpu.gemm import cache_products, contraction
from onnxjit.compiler.kernels.cpu.winograd import engine as winograd
from onnxjit.compiler.kernels.engine import Engine, EngineCandidates
from onnxjit.compiler.problems import (
    Attention,
    Band,
    Contraction,
    Problem,
    Projections,
    Rows,
    Stencil,
)
from onnxjit.compiler.target import Target


def menu(problem: Problem, target: Target) -> EngineCandidates:
    engines: list[Engine]
    blocks = [*[amx.BLOCK_MATMUL] * bool(target.matrix_unit), projections.BLOCK_MATMUL]
    match problem:
        case Rows():
            engines = [elementwise.ROWS if problem.reduced else elementwise.MAP]
        case Contraction() if problem.windows:
            engines = [grouped.ENGINE, winograd.ENGINE, contraction.CONV]
            engines[:0] = [amx.CONV] * bool(target.matrix_unit)
        case Contraction():
            engines = [*blocks, cache_products.KEYS, cache_products.VALUES]
            engines += [*[amx.MATMUL] * bool(target.matrix_unit), contraction.MATMUL]
        case Stencil():
            engines = [stencil.DEPTHWISE if problem.weights else stencil.POOL]
        case Projections():
            engines = [*blocks, projections.JOINED_MATMUL]
        case Band():
            engines = [band.ENGINE]
        case Attention():
            engines = [rounding_gemm.ENGINE, attention.ENGINE]
            engines[:0] = [amx.ATTENTION] * bool(target.matrix_unit)
    return EngineCandidates(problem, target, engines)
