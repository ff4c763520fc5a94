"""The chains that a GPU takes: two products, with work on whole rows of scores between them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from onnxjit.compiler.kernels.launch import Arguments
from onnxjit.compiler.problems import Access, Body, Buffer, Chain, Contraction, Rows, parts
from onnxjit.plan.dims import Dim, hint

SCORES = "scores"


class Attention(NamedTuple):
    """The stages of such a chain."""

    scores: Contraction
    softmax: Rows
    mix: Contraction

    @staticmethod
    def of(chain: Chain) -> Attention:
        scores, softmax, mix = parts(chain)
        assert isinstance(scores, Contraction) and isinstance(mix, Contraction)
        assert isinstance(softmax, Rows)
        return Attention(scores, softmax, mix)


def gain(chain: Chain) -> float | None:
    """The elements that the chain keeps out of global memory, which is always worth it. It is
    None if no engine could take this chain or a longer one."""
    stages = parts(chain)
    if [type(x) for x in stages] != [Contraction, Rows, Contraction][: len(stages)]:
        return None
    if any(x.windows or not isinstance(x.b, Access) for x in chain.products):
        return None
    if len(stages) < 3:
        return 0
    scores, softmax, mix = Attention.of(chain)
    (raw, *others), (weights, *more) = scores.body.written(), softmax.body.written()
    fits = (
        softmax.body.shape == scores.body.shape == (*mix.body.shape[:-1], mix.depth)
        and softmax.reduced == (len(softmax.body.shape) - 1,)
        and scores.dtype == mix.dtype
        and not (others or more)
        and chain.held == {raw.memory, weights.memory}
        and all(access == raw for access in softmax.body.operands if access.buffer is raw.buffer)
        and mix.a == weights
        and all(access.buffer not in chain.held for access in mix.body.operands)
    )
    return hint(raw.memory.size) if fits else None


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
        dataclasses.replace(
            problem.scores, body=in_scratch(problem.scores.body)
        ).with_one_row_axis(),
        in_scratch(problem.softmax.body),
        dataclasses.replace(problem.mix, a=virtual).with_one_row_axis(),
    )
