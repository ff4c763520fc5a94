"""Rewrites an attention problem so that its scores stay in a kernel's scratch memory."""

from __future__ import annotations

import dataclasses

from onnxjit.compiler.kernels.launch import (
    Arguments,
)
from onnxjit.compiler.problems import Access, Attention, Body, Buffer, Contraction
from onnxjit.plan.dims import Dim

SCORES = "scores"


def with_scores_held(
    args: Arguments, problem: Attention, pitch: Dim
) -> tuple[Contraction, Body, Contraction]:
    """The three parts, each with one row axis, and with the scores wherever `SCORES` is located."""
    rank = len(problem.scores.body.shape) - 2
    virtual = Access(problem.mix.a.memory, 0, (*[0] * rank, pitch, 1))
    args.hold(virtual.memory, SCORES)
    raw, weights = (
        body.written()[0].memory for body in (problem.scores.body, problem.softmax.body)
    )
    hidden: dict[Buffer | None, Access] = {raw: virtual, weights: virtual}
    if raw.dtype != weights.dtype:  # on a GPU alone
        hidden[raw] = dataclasses.replace(virtual, buffer=raw)
        args.hold(raw, f"raw {SCORES}")

    def in_scratch(body: Body) -> Body:
        operands = tuple(hidden.get(x.buffer, x) for x in body.operands)
        return dataclasses.replace(body, operands=operands)

    return (
        _one_row_axis(dataclasses.replace(problem.scores, body=in_scratch(problem.scores.body))),
        in_scratch(problem.softmax.body),
        _one_row_axis(dataclasses.replace(problem.mix, a=virtual)),
    )


def _one_row_axis(problem: Contraction) -> Contraction:
    """Counts all row axes but the last as batch axes, along which `b` repeats."""
    b, rank = problem.b, len(problem.body.shape) - 2
    assert isinstance(b, Access)
    strides = (*b.strides[:-2], *[0] * (rank - problem.batch_rank), *b.strides[-2:])
    return dataclasses.replace(problem, batch_rank=rank, b=dataclasses.replace(b, strides=strides))
