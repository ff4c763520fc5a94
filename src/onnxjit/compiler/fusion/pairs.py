"""Has a producer store its result as pairs of bfloat16, where all its readers would split it.

The high and the low part take the place of the float32. Only narrow convolutions on AMX ask for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.problems import (
    PAIR,
    Access,
    Body,
    Buffer,
    Contraction,
    Formula,
    FusedModel,
    Part,
    Problem,
    Step,
    Work,
    buffers_read,
    buffers_written,
    device_of,
)
from onnxjit.plan.dims import product


def split_at_producers(
    program: FusedModel,
    allows: Callable[[Part], bool],
    wants_pairs: Callable[[Contraction], bool],
) -> FusedModel:
    """`allows` says whether a problem may be changed."""
    readers: dict[Buffer, list[Work]] = defaultdict(list)
    writers: dict[Buffer, list[Problem]] = defaultdict(list)
    for step in program.work:
        for buffer in buffers_read(step):
            readers[buffer].append(step)
        if isinstance(step, Problem):
            for buffer in buffers_written(step):
                writers[buffer].append(step)

    def fills(step: Work, buffer: Buffer) -> bool:
        if not isinstance(step, Part):
            return False
        return allows(step) and product(step.body.shape) == buffer.size

    def only_multiplies(step: Work, buffer: Buffer) -> bool:
        if not isinstance(step, Contraction) or isinstance(step.b, Access):
            return False
        alone = all(access.buffer is not buffer for access in step.body.operands)
        return alone and allows(step) and wants_pairs(step)

    split = {
        buffer
        for buffer, (writer, *others) in writers.items()
        if buffer.temporary and buffer.dtype == F32 and not others and fills(writer, buffer)
        if all(isinstance(x, Part) and x.body.device == device_of(writer) for x in readers[buffer])
        if readers[buffer] and all(only_multiplies(step, buffer) for step in readers[buffer])
    }

    def changed(step: Work) -> Work:
        if isinstance(step, Contraction) and step.a.buffer in split:
            step = replace(step, takes_pairs=True)
        if isinstance(step, Part) and buffers_written(step) & split:
            step = replace(step, body=_storing_pairs(step.body, split))
        return step

    return replace(program, work=tuple(map(changed, program.work)))


def _storing_pairs(body: Body, split: Collection[Buffer]) -> Body:
    steps, stores = list(body.formula.steps), list(body.formula.stores)
    for index, (step, operand) in enumerate(stores):
        if body.operands[operand].buffer in split:
            stores[index] = len(steps), operand
            steps.append(Step(PAIR, F32, (step,)))
    return replace(body, formula=Formula(tuple(steps), tuple(stores)))
