"""Joins problems in a row into one, where the tensors between them can stay in scratch memory."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from onnxjit.compiler.faults import FallbackLevel, Fallbacks
from onnxjit.compiler.fusion import views
from onnxjit.compiler.fusion.projections import Joining, join_projections
from onnxjit.compiler.problems import (
    FEW_QUERIES,
    Access,
    Attention,
    Band,
    Body,
    Buffer,
    Contraction,
    FlowWork,
    FusedModel,
    Rows,
    Stencil,
    Work,
    buffers_read,
    is_long_cache,
    overwrites_state,
)
from onnxjit.plan.dims import Shape, hint, product
from onnxjit.plan.records import HOST

_LARGE_IMAGE = 1 << 18
"""Elements of one image that no second-level cache holds."""

_SHALLOW = 32
"""Up to this depth, a convolution takes longer to write its result than to compute it."""

_FEW_WEIGHTS = 1 << 13
"""The most weights that can be read again for each line of an image at no cost."""


def join_chains(program: FusedModel, fallbacks: Fallbacks, joining: Joining) -> FusedModel:
    if fallbacks.floor >= FallbackLevel.SINGLE_ENGINE:
        return program

    def join(steps: Sequence[Work]) -> tuple[Work, ...]:
        return join_projections(_joined(list(map(with_joined_bodies, steps)), fallbacks), joining)

    def with_joined_bodies(step: Work) -> Work:
        if not isinstance(step, FlowWork):
            return step
        bodies = (dataclasses.replace(x, work=join(x.work)) for x in step.bodies)
        return dataclasses.replace(step, bodies=tuple(bodies))

    return dataclasses.replace(program, work=join(program.work))


def _joined(steps: Sequence[Work], fallbacks: Fallbacks) -> tuple[Work, ...]:
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for index, step in enumerate(steps):
        for buffer in buffers_read(step):
            readers[buffer].add(index)
    work = dict(enumerate(steps))

    def sole_reader(body: Body) -> int:
        """The one problem that reads the body's only result, which is all of a temporary."""
        result, *others = body.written()
        if fallbacks.level(*body.nodes) >= FallbackLevel.SINGLE_ENGINE:
            return -1
        found, whole = readers[result.memory], result.memory.size == product(body.shape)
        return (
            min(found)
            if len(found) == 1 and not others and whole and result.memory.temporary
            else -1
        )

    def joins(part: Rows | Stencil | Contraction, device: int) -> bool:
        return part.body.device == device and not fallbacks.level(*part.body.nodes)

    for first in range(len(steps)):
        if not isinstance(head := work.get(first), Contraction):
            continue
        if not isinstance(middle := work.get(second := sole_reader(head.body)), Rows | Stencil):
            continue
        tail = work.get(third := sole_reader(middle.body))
        device, passed = head.body.device, steps[first + 1 : max(second, third)]
        is_outdated = any(overwrites_state(x, part) for part in (head, middle) for x in passed)
        if is_outdated or not joins(middle, device):
            continue
        tail = tail if isinstance(tail, Contraction) and joins(tail, device) else None
        if isinstance(middle, Rows):
            if device == HOST and _is_one_step(head):
                continue
            if tail and _is_matmul(head) and _is_matmul(tail) and _same_rows(head, middle, tail):
                del work[first], work[second]
                work[third] = Attention(head, middle, tail)
        elif device == HOST and _feeds_window(head, middle):
            tail = tail if tail and _is_pointwise_after(middle, tail) else None
            del work[first]
            work[second] = Band(head, middle, tail)
            if tail:
                work[third] = work.pop(second)
    return tuple(work[index] for index in sorted(work))


def _is_matmul(problem: Contraction) -> bool:
    return not problem.windows and isinstance(problem.b, Access)


def _is_one_step(scores: Contraction) -> bool:
    """Whether one token attends to a long cache, which has engines of its own."""
    *rows, keys = scores.body.shape[scores.batch_rank :]
    few = isinstance(count := product(rows), int) and count <= FEW_QUERIES
    return few and rows[-1:] == [1] and is_long_cache(keys)


def _passes_image(writer: Body, image: Access, shape: Shape, reader: Body) -> bool:
    """Whether `image` is the writer's dense result, which the reader's epilogue leaves alone."""
    (result,) = writer.written()
    return (
        len(shape) == 4
        and writer.shape in (shape, (1, *shape))
        and result == views.dense(image.buffer, writer.shape)
        and dataclasses.replace(image, strides=image.strides[-4:])
        == views.dense(image.buffer, shape)
        and all(access.buffer is not image.buffer for access in reader.operands)
    )


def _feeds_window(conv: Contraction, window: Stencil) -> bool:
    shape = (window.body.shape[0], *window.windows.spatial, window.body.shape[-1])
    if not conv.windows or isinstance(conv.b, Access) or conv.b.size > _SHALLOW * conv.b.shape[-1]:
        return False
    return (
        hint(product(shape[1:])) >= _LARGE_IMAGE
        and not (window.weights and window.weights.buffer is window.x.buffer)
        and _passes_image(conv.body, window.x, shape, window.body)
    )


def _is_pointwise_after(window: Stencil, conv: Contraction) -> bool:
    shape = window.body.shape
    if not conv.windows or isinstance(conv.b, Access) or conv.b.size > _FEW_WEIGHTS:
        return False
    sliding = conv.windows.sliding
    return (
        {*sliding.taps, *sliding.strides} == {1}
        and conv.body.shape[:-1] == (1, *shape[:-1])
        and (*conv.windows.spatial, conv.depth) == shape[1:]
        and not any(sliding.padded(conv.windows.spatial))
        and _passes_image(window.body, conv.a, shape, conv.body)
    )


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
        and scores.dtype == mix.dtype
        and (
            mix.body.device != HOST
            or raw.memory.dtype == weights.memory.dtype == scores.a.memory.dtype
        )
        and all(access == raw for access in operands if access.buffer is raw.buffer)
        and all(access.buffer is not raw.buffer for access in gathered)
        and mix.a == weights
        and all(access.buffer is not weights.buffer for access in (mix.b, *mix.body.operands))
    )
