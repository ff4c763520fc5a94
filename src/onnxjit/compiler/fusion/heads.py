"""Finds the maps that work on a product's result one head at a time, as a rotary embedding does."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit.compiler.fusion import views
from onnxjit.compiler.problems import Access, Contraction, HeadMap, Rows
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape

_HEAD_SIZES = range(16, 257)
_FEWEST_ITEMS = 24


def head_map(rows: Rows, products: Sequence[Contraction]) -> HeadMap | None:
    """The map, if each of its steps along one axis reads the next few columns of one product."""
    body = rows.body
    owners = {x.memory: (n, x) for n, one in enumerate(products) for x in one.body.written()}
    loads = [(s, body.operands[s.operand or 0]) for s in body.formula.steps if s.op == "load"]
    reads = [access for _, access in loads if access.buffer in owners]
    if rows.reduced or not reads or any(s.args for s, access in loads if access in reads):
        return None
    number, result = owners[reads[0].memory]
    shape = products[number].body.shape
    if result != views.dense(result.buffer, shape) or not isinstance(width := shape[-1], int):
        return None
    if any(x.buffer is not result.buffer or not isinstance(x.offset, int) for x in reads):
        return None
    strides = reads[0].strides
    down = [n for n, x in enumerate(strides) if not isinstance(x, int) or abs(x) >= width]
    row_shape = tuple(body.shape[axis] for axis in down)
    wanted = [x * width for x in views.dense(None, row_shape).strides]
    if dims.product(row_shape) != dims.product(shape[:-1]):
        return None
    if any([x.strides[axis] for axis in down] != wanted for x in reads):
        return None
    across = [axis for axis, size in enumerate(body.shape) if size != 1 and axis not in down]
    for axis in across[:-1]:
        size, inner = strides[axis], tuple(x for x in across if x != axis)
        if size not in _HEAD_SIZES or any(x.strides[axis] != size for x in reads):
            continue
        assert isinstance(size, int)
        heads = {_head_of(x, body.shape, inner, size) for x in reads}
        count, first = body.shape[axis], heads.pop()
        if heads or first is None or not isinstance(count, int) or (first + count) * size > width:
            continue
        return HeadMap(rows, number, tuple(down), axis, inner, first, size)
    return None


def leaves_enough_items(found: HeadMap, product: Contraction, panel: int) -> bool:
    """Whether threads still get even shares, if each is whole heads and whole panels."""
    unit = math.lcm(found.size, panel)
    return (
        unit in (found.size, panel) or dims.static(product.body.shape[-1]) >= _FEWEST_ITEMS * unit
    )


def _head_of(access: Access, shape: Shape, axes: Sequence[int], size: int) -> int | None:
    """The one head of that size in which the access stays along those axes, if it does."""
    reaches = [access.strides[axis] * (shape[axis] - 1) for axis in axes]
    if not all(isinstance(x, int) for x in reaches):
        return None
    start, steps = dims.static(access.offset), list(map(dims.static, reaches))
    low, high = (start + sum(pick(x, 0) for x in steps) for pick in (min, max))
    return low // size if low // size == high // size else None
