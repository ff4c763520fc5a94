"""Turns index maps into strides, forwards and backwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.dtypes import I32, I64
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Primitive
from onnxjit.compiler.problems import Access, Buffer
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import DType


class View(NamedTuple):
    """One index map, with the shapes before and after it."""

    op: Primitive
    source: Shape
    result: Shape


Chain: TypeAlias = tuple[View, ...]


def strided(buffer: Buffer | None, offset: Dim, shape: Shape, strides: Iterable[Dim]) -> Access:
    pairs = zip(shape, strides, strict=True)
    return Access(buffer, offset, tuple(0 if size == 1 else stride for size, stride in pairs))


def dense(buffer: Buffer | None, shape: Shape, order: Sequence[int] | None = None) -> Access:
    """A layout without gaps. `order` lists the axes from the outermost in."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return strided(buffer, 0, shape, strides)


def temporary(dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Access:
    """A new buffer, with a layout without gaps."""
    return dense(Buffer(dtype, dims.product(shape)), shape, order)


def is_contiguous(access: Access, shape: Shape, axis: int) -> bool:
    return shape[axis] == 1 or access.strides[axis] == 1


def innermost(axis: int, rank: int) -> list[int]:
    """The order of axes for an image's channels (-1) to be contiguous, or else the axis of its
    lines, which only channels follow."""
    return (
        list(range(rank))
        if axis == -1
        else [0, *range(rank + axis + 1, rank), *range(1, rank + axis + 1)]
    )


def extend(chain: Chain, view: View) -> Chain:
    if chain and isinstance(view.op, p.Reshape) and isinstance(chain[-1].op, p.Reshape):
        chain, view = chain[:-1], view._replace(source=chain[-1].source)
        if view.source == view.result:
            return chain
    return (*chain, view)


def invertible(chain: Chain) -> bool:
    return all(map(_loses_nothing, chain))


def _loses_nothing(view: View) -> bool:
    if not isinstance(op := view.op, p.Slice):
        return not isinstance(op, p.Broadcast)
    ends = zip(op.starts, op.steps, view.source, strict=True)
    only_flips = all((start, step) in ((0, 1), (size - 1, -1)) for start, step, size in ends)
    return op.whole or (only_flips and view.result == view.source)


def forward(access: Access, chain: Chain) -> Access | None:
    """The same elements as seen at the end of the chain, if strides can say that."""
    for op, source, result in chain:
        offset, strides = access.offset, access.strides
        if isinstance(op, p.Transpose):
            strides = tuple(strides[axis] for axis in op.order)
        elif isinstance(op, p.Slice):
            offset += sum(a * b for a, b in zip(op.starts, strides, strict=True))
            strides = tuple(a * b for a, b in zip(op.steps, strides, strict=True))
        elif isinstance(op, p.Reshape):
            if (reshaped := _reshape(strides, source, result)) is None:
                return None
            strides = reshaped
        access = strided(access.buffer, offset, result, strides)
    return access


def roughly(access: Access, chain: Chain) -> Access:
    """Like `forward`, for choosing a layout.

    Where strides fail, it gives each axis's first step.
    """
    for view in chain:
        if onward := forward(access, (view,)):
            access = onward
            continue
        steps = []
        for flat in map(dims.hint, dense(None, view.result).strides):
            steps.append(0)
            for size, stride in zip(view.source[::-1], access.strides[::-1], strict=True):
                flat, index = divmod(flat, dims.likely(size))
                steps[-1] += index * dims.hint(stride)
        access = Access(access.buffer, 0, tuple(steps))
    return access


def backward(access: Access, chain: Chain) -> Access | None:
    """An access in the shape at the end of the chain, as seen from its start."""
    if not invertible(chain):
        return None
    return forward(access, tuple(map(_inverse, reversed(chain))))


def _inverse(view: View) -> View:
    op: Primitive = p.Reshape(view.source)
    if isinstance(view.op, p.Transpose):
        op = p.Transpose(tuple(map(view.op.order.index, range(len(view.source)))))
    elif isinstance(view.op, p.Slice):
        op = dataclasses.replace(view.op, shape=view.source)
    return View(op, view.result, view.source)


def _reshape(strides: Shape, source: Shape, result: Shape) -> Shape | None:
    runs: list[tuple[Dim, Dim]] = []  # sizes and strides of stretches that act as one axis
    for size, stride in zip(source, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    if len(runs) <= 1:
        return tuple(step * (runs[0][1] if runs else 0) for step in dense(None, result).strides)
    backwards: list[Dim] = []
    left: Dim | None = 1
    for size in reversed(result):
        if size != 1 and left == 1 and runs:
            left, stride = runs.pop()
        if left is None or (left := dims.exact_quotient(left, size)) is None:
            return None
        backwards.append(stride)
        stride *= size
    return None if runs or left != 1 else tuple(reversed(backwards))


_CHANNELS = 8


def axis_order(shape: Shape, accesses: Iterable[Access], for_windows: bool = False) -> list[int]:
    """The layout, outermost axis first, that best follows the fullest of `accesses`.

    `for_windows` says that a later kernel has its vectors across channels. Many channels that lie
    side by side then stay so, also where the last axis is gathered.
    """
    axes = list(range(len(shape)))

    def fullness(access: Access) -> tuple[int, bool, bool]:
        """On a tie, a gather's data decides, and not its indices."""
        is_data = access.buffer is not None and access.buffer.dtype not in (I32, I64)
        return sum(stride != 0 for stride in access.strides), is_data, access.strides[-1:] == (1,)

    main = max(accesses := list(accesses), key=fullness, default=None)
    if main is None:
        return axes
    steps = [abs(dims.hint(stride)) for stride in main.strides]
    moving = [axis for axis in axes if shape[axis] != 1]
    if all(steps[axis] for axis in moving):
        return sorted(axes, key=lambda axis: -steps[axis])
    repeats = main.buffer is not None and main.buffer.constant is not None
    has_rows = main.strides[-1] == 0 and any(x.strides[-1] == 1 for x in accesses)
    has_rows &= not (for_windows and 1 in steps and dims.hint(shape[steps.index(1)]) >= _CHANNELS)
    is_index = not fullness(main)[1] and sum(map(bool, steps)) == 1
    return (
        axes if repeats or has_rows or is_index else sorted(axes, key=lambda axis: steps[axis] == 1)
    )
