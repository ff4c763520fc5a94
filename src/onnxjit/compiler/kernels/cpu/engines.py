"""The engines of the CPU."""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu import (
    attention,
    band,
    contraction,
    elementwise,
    stencil,
    winograd,
)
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
                [winograd.ENGINE, contraction.CONV] if problem.windows else [contraction.MATMUL]
            )
        case Stencil():
            engines = [stencil.DEPTHWISE if problem.weights else stencil.POOL]
        case Band():
            engines = [band.ENGINE]
        case Attention():
            engines = [attention.ENGINE]
    return EngineCandidates(problem, target, engines)
