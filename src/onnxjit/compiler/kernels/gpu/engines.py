"""Picks the engine for a problem on a GPU."""

from __future__ import annotations

from onnxjit.compiler.kernels.gpu import attention, contraction, maps, rows, stencil
from onnxjit.compiler.kernels.gpu.panels import in_panels
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.problems import Attention, Contraction, Problem, Rows, Stencil
from onnxjit.devices.base import Traits


def launches(problem: Problem, traits: Traits) -> list[tuple[Problem, Launch]]:
    """The problem's own launch comes last, after any copies that prepare its operands."""
    copies: list[Rows] = []
    match problem:
        case Rows():
            launch = (rows if problem.reduced else maps).launch(problem, traits)
        case Stencil():
            launch = stencil.launch(problem, traits)
        case Contraction():
            tile = contraction.choose_tiling(problem, traits)
            copies, packed = in_panels(problem, tile)
            launch = contraction.launch(packed, tile)
        case Attention():
            tile = attention.choose_tiling(problem, traits)
            (keys, scores), (values, mix) = (
                in_panels(x, tile) for x in (problem.scores, problem.mix)
            )
            copies = keys + values
            launch = attention.launch(Attention(scores, problem.softmax, mix), traits, tile)
        case _:
            raise AssertionError("bands are made for the CPU alone")
    return [*((copy, maps.launch(copy, traits)) for copy in copies), (problem, launch)]
