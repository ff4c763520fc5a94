"""Operators that sort or select elements, and whose results' sizes may depend on data."""

from __future__ import annotations

import math

from onnxjit.compiler.dtypes import BOOL, F32, I64, U8
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axis
from onnxjit.compiler.frontend.empties import guard_empty_sizes
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch, Unsupported
from onnxjit.compiler.graph.primitives import Scan
from onnxjit.compiler.graph.serial import Sort, Suppress
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_MOST_KEYS = 64


def _flat(x: Tensor) -> Tensor:
    return x.reshape([dims.product(x.shape)])


def _order(x: Tensor, count: Dim, largest: bool = False) -> Tensor:
    return x.g.emit(Sort(count, largest), x.cast(U8) if x.dtype == BOOL else x.widen())


def _along_last(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather([*range(x.rank - 1), None], indices.shape, indices)


def true_places(mask: Tensor) -> Tensor:
    """The flat indices at which a tensor is true."""
    if mask.node not in mask.g.places:
        mask.g.places[mask.node] = _search(mask.g, _flat(mask)).node
    return Tensor(mask.g, mask.g.places[mask.node])


def _search(g: Builder, mask: Tensor) -> Tensor:
    if (size := mask.shape[0]) == 0:
        return g.full([0], 0, I64)
    ranks = g.emit(Scan(0), mask.cast(I64))
    count = g.count(ranks.at(0, size - 1))
    spare_first = g.full([count + 1], 0, I64).scatter(
        [None], g.positions(size), g.where(mask, ranks, 0)
    )
    return spare_first.slice(0, 1, count)


def _coordinates(places: Tensor, shape: Shape) -> list[Tensor]:
    return [
        (places / dims.product(shape[axis + 1 :])).map("rem", size)
        for axis, size in enumerate(shape)
    ]


@operator("NonZero")
def non_zero(g: Builder, x: Tensor) -> Tensor:
    places = true_places(x.cast(BOOL))
    return (
        g.stack(_coordinates(places, x.shape), 0) if x.rank else g.full((0, *places.shape), 0, I64)
    )


@operator("Compress", widens=False)
def compress(g: Builder, x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    places = true_places(condition)
    return _flat(x).take(places, 0) if axis is None else x.take(places, normal_axis(axis, x.rank))


@operator("TopK", widens=False)
def top_k(
    g: Builder, x: Tensor, k: Tensor | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis = normal_axis(axis, x.rank)
    (count,) = extents(g, g.sizes(k) if isinstance(k, Tensor) else [k])
    if not g.assume.non_negative(x.shape[axis] - count):
        raise Mismatch(
            f"it takes {g.assume.show(count)} of {g.assume.show(x.shape[axis])} elements"
        )
    rows = x.move(axis, -1)
    indices = _order(rows, count, bool(largest))
    return _along_last(rows, indices).move(-1, axis), indices.move(-1, axis)


@operator("Unique", widens=False)
def unique(g: Builder, x: Tensor, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = (_flat(x), 0) if axis is None else (x, normal_axis(axis, x.rank))
    size, columns = (
        x.shape[axis],
        g.assume.fix(dims.product((*x.shape[:axis], *x.shape[axis + 1 :]))),
    )
    if size == 0:
        return [x, *[g.full([0], 0, I64)] * 3]
    if columns > _MOST_KEYS:
        raise Unsupported(f"its slices have more than {_MOST_KEYS} elements")
    rows, places = x.widen().move(axis, 0).reshape((size, columns)), g.positions(size)
    order = places
    for column in reversed(range(columns)):
        order = order.take(_order(rows.at(1, column).take(order, 0), size), 0)
    here, before = (rows.take(order.take((places - n).map("max", 0), 0), 0) for n in (0, 1))
    same = here.map("eq", before) | ~(here.map("eq", here) | before.map("eq", before))
    opens = ~same.reduce("min", [1]).drop([1]) | places.map("eq", 0)
    starts = guard_empty_sizes(true_places(opens))
    (count,) = starts.shape
    firsts, groups = order.take(starts, 0), g.emit(Scan(0), opens.cast(I64)) - 1
    counts = g.concat([starts, g.tensor(size, I64).reshape([1])], 0).slice(0, 1, count) - starts
    if not sorted:
        arrival = _order(firsts, count)
        firsts, counts = firsts.take(arrival, 0), counts.take(arrival, 0)
        groups = _order(arrival, count).take(groups, 0)
    return [x.take(firsts, axis), firsts, places.scatter([None], groups, order), counts]


@operator("NonMaxSuppression")
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    batch, classes, count = scores.shape
    boxes, rows = boxes.conform((batch, count, 4)), batch * classes
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    if center_point_box:
        boxes = g.concat([first - second / 2, first + second / 2], 2)
    else:
        boxes = g.concat([first.map("min", second), first.map("max", second)], 2)
    passes = scores > least_score.scalar() if least_score else scores.map("eq", scores)
    candidates = passes.cast(I64).reduce("add", [2]).reshape([rows])
    order = _order(g.where(passes, scores, -math.inf), count, largest=True)
    ranked = boxes.gather([0, None, 3], (*scores.shape, 4), order.insert(3)).reshape(
        (rows, count, 4)
    )
    limits = (
        x.scalar().expand((rows,)) if x else g.full([rows], 0, t)
        for x, t in ((most, I64), (overlap, F32))
    )
    places = true_places(g.emit(Suppress(), ranked, candidates, *limits))
    return g.stack([*_coordinates(places, scores.shape)[:2], _flat(order).take(places, 0)], 1)
