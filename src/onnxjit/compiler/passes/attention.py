"""Joins a contraction, a row kernel and a second contraction over the same rows into one."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from onnxjit.compiler.kernels.problems import (
    Access,
    Attention,
    Body,
    Buffer,
    Contraction,
    HostCall,
    Problem,
    Program,
    Rows,
    buffers_read,
)
from onnxjit.plan.dims import product


def join_attention(program: Program) -> Program:
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for index, step in enumerate(program.work):
        for buffer in buffers_read(step):
            readers[buffer].add(index)
    work: dict[int, Problem | HostCall] = dict(enumerate(program.work))

    def sole_reader(body: Body) -> int:
        """The one problem that reads the body's only result, which is all of a temporary."""
        result, *others = body.written()
        found = readers[result.memory]
        return min(found) if len(found) == 1 and not others and _is_whole(result, body) else -1

    for first in range(len(program.work)):
        scores = work.get(first)
        if not _is_matmul(scores) or not isinstance(scores, Contraction):
            continue
        softmax = work.get(second := sole_reader(scores.body))
        if not isinstance(softmax, Rows):
            continue
        mix = work.get(third := sole_reader(softmax.body))
        if _is_matmul(mix) and isinstance(mix, Contraction) and _same_rows(scores, softmax, mix):
            del work[first], work[second]
            work[third] = Attention(scores, softmax, mix)
    return dataclasses.replace(program, work=tuple(work.values()))


def _is_matmul(step: Problem | HostCall | None) -> bool:
    return isinstance(step, Contraction) and not step.windows and isinstance(step.b, Access)


def _is_whole(access: Access, body: Body) -> bool:
    return access.memory.temporary and access.memory.size == product(body.shape)


def _same_rows(scores: Contraction, softmax: Rows, mix: Contraction) -> bool:
    """Whether each row of the result needs just its own row of scores."""
    shape = scores.body.shape
    (raw,), (weights,) = scores.body.written(), softmax.body.written()
    formula, operands = softmax.body.formula, softmax.body.operands
    gathered = [operands[s.operand or 0] for s in formula.steps if s.op == "load" and s.args]
    assert isinstance(mix.b, Access)
    return (
        softmax.body.shape == shape == (*mix.body.shape[:-1], mix.depth)
        and softmax.reduced == (len(shape) - 1,)
        and raw.memory.dtype == weights.memory.dtype == scores.a.memory.dtype
        and all(access == raw for access in operands if access.buffer is raw.buffer)
        and all(access.buffer is not raw.buffer for access in gathered)
        and mix.a == weights
        and all(access.buffer is not weights.buffer for access in (mix.b, *mix.body.operands))
    )
