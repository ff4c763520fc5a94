"""Picks the engine for a problem on a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from onnxjit.compiler.kernels.gpu import attention, contraction, maps, rows, stencil
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.problems import (
    Access,
    Attention,
    Body,
    Buffer,
    Contraction,
    Formula,
    Problem,
    Rows,
    Stencil,
    Step,
)
from onnxjit.devices.base import Traits
from onnxjit.plan import dims


def launches(problem: Problem, traits: Traits) -> Iterator[tuple[Problem, Launch]]:
    copies: list[Rows] = []
    match problem:
        case Rows():
            launch = (rows if problem.reduced else maps).launch(problem, traits)
        case Stencil():
            launch = stencil.launch(problem, traits)
        case Contraction():
            launch = contraction.launch(_straightened(problem, traits, copies), traits)
        case Attention():
            scores, mix = (_straightened(x, traits, copies) for x in (problem.scores, problem.mix))
            launch = attention.launch(Attention(scores, problem.softmax, mix), traits)
        case _:
            raise AssertionError("bands are made for the CPU alone")
    yield from ((copy, maps.launch(copy, traits)) for copy in copies)
    yield problem, launch


def _straightened(problem: Contraction, traits: Traits, copies: list[Rows]) -> Contraction:
    """Without local memory to transpose `b` in, a copy gives it contiguous columns."""
    b, body = problem.b, problem.body
    if traits.fast_shared or not isinstance(b, Access) or b.strides[-1] in (0, 1):
        return problem
    full = (*body.shape[: problem.batch_rank], problem.depth, body.shape[-1])
    shape = tuple(1 if stride == 0 else n for n, stride in zip(full, b.strides, strict=True))
    strides = tuple(0 if n == 1 else dims.product(shape[i + 1 :]) for i, n in enumerate(shape))
    dense = Access(Buffer(b.memory.dtype, dims.product(shape)), 0, strides)
    formula = Formula((Step("load", b.memory.dtype, operand=0),), ((0, 1),))
    note = "a copy, into the layout that the node's kernel reads"
    copies.append(Rows(Body(shape, formula, (b, dense), body.nodes[:1], note, body.device), ()))
    return dataclasses.replace(problem, b=dense)
