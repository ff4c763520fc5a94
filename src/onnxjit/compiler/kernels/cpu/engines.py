"""The engines of the CPU."""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu import (
    attention,
    band,
    contraction,
    elementwise,
    grouped,
    stencil,
    winograd,
)
from onnxjit.compiler.kernels.cpu.amx import engines as amx
from onnxjit.compiler.kernels.engine import Engine, EngineCandidates
from onnxjit.compiler.problems import Attention, Band, Contraction, Problem, Rows, Stencil
from onnxjit.compiler.target import Target


def menu(problem: Problem, target: Target) -> EngineCandidates:
    engines: list[Engine]
    match problem:
        case Rows():
            engines = [elementwise.ROWS if problem.reduced else elementwise.MAP]
        case Contraction():
            engines = (
                [grouped.ENGINE, winograd.ENGINE, contraction.CONV]
                if problem.windows
                else [contraction.MATMUL]
            )
            engines[:0] = [amx.CONV if problem.windows else amx.MATMUL] * bool(target.matrix_unit)
        case Stencil():
            engines = [stencil.DEPTHWISE if problem.weights else stencil.POOL]
        case Band():
            engines = [band.ENGINE]
        case Attention():
            engines = [*[amx.ATTENTION] * bool(target.matrix_unit), attention.ENGINE]
    return EngineCandidates(problem, target, engines)
