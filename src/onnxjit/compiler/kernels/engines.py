"""Picks the engine for a problem."""

from __future__ import annotations

from onnxjit.compiler.kernels import attention, band, contraction, rows, stencil
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.problems import Attention, Band, Contraction, Problem, Rows, Stencil
from onnxjit.compiler.target import Target


def launch(problem: Problem, target: Target) -> Launch:
    match problem:
        case Rows():
            return rows.launch(problem, target)
        case Contraction():
            return contraction.launch(problem, target)
        case Stencil():
            return stencil.launch(problem, target)
        case Band():
            return band.launch(problem, target)
        case Attention():
            return attention.launch(problem, target)
