"""Rewrites the matmuls whose sizes leave most of a GEMM's tile, or all threads but one, idle.

Each rule goes by sizes that the model fixes, so the order of a sum is the same in every run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxjit.compiler.family import Family
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.rewrite import Emit, Rules
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_TINY, _SHORT, _MANY_ROWS = 4, 16, 256
_LARGE = 256
_DEEP, _NARROW, _PARTS, _WHOLE = 8192, 128, 8, 16
"""A product so deep and narrow is cut into so many parts, each a multiple of `_WHOLE` deep."""


def narrow_product_rules(family_of: Callable[[Node], Family]) -> Rules:
    split = functools.partial(_split_depth, family_of)
    return [(p.MatMul, rule) for rule in (_as_map, _weights_to_the_right, _as_reduction, split)]


def _part(emit: Emit, x: Node, axis: int, start: Dim, count: Dim) -> Node:
    shape, starts = list(x.shape), list[Dim]([0] * len(x.shape))
    shape[axis], starts[axis] = count, start
    return emit(p.Slice(tuple(shape), tuple(starts), (1,) * len(shape)), x)


def _is_plain(node: Node) -> bool:
    """Whether it multiplies floats as they are, and has no horizon."""
    _, b, *horizon = node.inputs
    is_packed = isinstance(b.op, p.BlockQuantizedConstant)
    return b.dtype.kind == "f" and b.dtype == node.dtype and not (horizon or is_packed)


def _as_map(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    """An outer product, or many rows by one tiny matrix, as colours or points are transformed."""
    a, b, *_ = node.inputs
    *batch, depth, width = b.shape
    is_tiny = all(isinstance(n, int) and n <= _TINY for n in (depth, width))
    are_many = dims.bounds(dims.product(a.shape[len(batch) : -1]))[1] >= _MANY_ROWS
    if not _is_plain(node) or not (depth == 1 or (is_tiny and are_many)):
        return None
    row = (*batch, *[1] * (len(a.shape) - len(batch) - 1), width)
    terms = (
        emit.map("mul", _part(emit, a, -1, i, 1), emit.reshape(_part(emit, b, -2, i, 1), row))
        for i in range(dims.static(depth))
    )
    return functools.reduce(functools.partial(emit.map, "add"), terms)


def _weights_to_the_right(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    """Only a right operand is packed, and kept in 16 bits if it fits. Beside a large one, the two
    transposes cost little."""
    a, b, *_ = node.inputs
    stored, rank = a.inputs[0] if isinstance(a.op, p.Broadcast) else a, len(a.shape)
    if type(stored.op) is not p.Constant or isinstance(b.op, p.Constant) or not _is_plain(node):
        return None
    *batch, height, depth = stored.op.value.shape
    if len(b.shape) != rank or set(batch) - {1} or min(height, depth) < _LARGE:
        return None
    swap = p.Transpose((*range(rank - 2), rank - 1, rank - 2))
    weights = emit(p.Transpose((1, 0)), emit.reshape(stored, (height, depth)))
    return emit(swap, emit(op, emit(swap, b), weights))


def _as_reduction(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    """Rows by one column, which is computed or too short to be worth a tile."""
    a, b, *_ = node.inputs
    *batch, depth, width = b.shape
    is_packed = isinstance(b.op, p.Constant) and dims.static(depth) > _SHORT
    if width != 1 or is_packed or not _is_plain(node):
        return None
    row = emit.reshape(b, (*batch, *[1] * (len(a.shape) - len(batch) - 1), depth))
    return emit(p.Reduce("add", (len(a.shape) - 1,)), emit.map("mul", a, row))


def _split_depth(
    family_of: Callable[[Node], Family], emit: Emit, op: p.MatMul, node: Node
) -> Node | None:
    """Split-K: the parts of the depth become a batch, whose results are added up."""
    a, b, *horizon = node.inputs
    (*batch, depth, width), rank = b.shape, len(a.shape)
    if batch or horizon or isinstance(b.op, p.BlockQuantizedConstant):
        return None
    if not isinstance(depth, int) or depth < _DEEP or dims.bounds(width)[1] > _NARROW:
        return None
    if family_of(node).splits_depth:
        return None
    whole = (each := depth // (_PARTS * _WHOLE) * _WHOLE) * _PARTS
    left = emit.reshape(_part(emit, a, -1, 0, whole), (*a.shape[:-1], _PARTS, each))
    left = emit(p.Transpose((rank - 1, *range(rank - 1), rank)), left)
    right = emit.reshape(_part(emit, b, 0, 0, whole), (_PARTS, each, width))
    sums = emit.reshape(emit(p.Reduce("add", (0,)), emit(op, left, right)), node.shape)
    if not (rest := depth - whole):
        return sums
    last = emit(op, _part(emit, a, -1, whole, rest), _part(emit, b, 0, whole, rest))
    return emit.map("add", sums, last)
