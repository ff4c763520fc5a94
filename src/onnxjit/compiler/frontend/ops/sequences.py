"""The operators on sequences and optionals."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from onnx import GraphProto

from onnxjit.compiler.dtypes import BOOL, COMPILED, F32, I64
from onnxjit.compiler.frontend.builder import (
    Builder,
    Tensor,
    Value,
    normal_axis,
    numbers,
    same_type,
    with_size,
)
from onnxjit.compiler.frontend.control.flow import Round, known_size, while_loop
from onnxjit.compiler.frontend.control.forms import Form
from onnxjit.compiler.frontend.loading.model import element_type
from onnxjit.compiler.frontend.ops.scatter import as_stored
from onnxjit.compiler.frontend.ops.shape import split_up
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch, Unsupported
from onnxjit.compiler.frontend.values.empties import guard_empty_sizes
from onnxjit.compiler.frontend.values.lookup import require, required
from onnxjit.compiler.frontend.values.sequences import (
    Erasure,
    InRows,
    Listed,
    Maybe,
    Nothing,
    Ragged,
    Stacked,
    TensorSequence,
)
from onnxjit.compiler.graph import primitives as p
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_MOST_UNROLLED = 8


def _sequence(value: Value) -> TensorSequence:
    if isinstance(value, TensorSequence):
        return value
    if isinstance(value, Tensor) and not value.node.opaque:
        raise TypeError("its input is a tensor, and not a sequence")
    raise Unsupported("its sequence is not one of numbers of one rank")


def _packed(sequence: TensorSequence) -> Stacked | Ragged:
    if (pattern := sequence.pattern()) is None:
        raise Mismatch("its sequence is empty")
    return sequence.packed(pattern, sequence.dtype)


def _place(g: Builder, index: Tensor, count: Dim, spare: int = 0) -> Dim | Tensor:
    """A position from the front, checked. `spare` is 1 where it may be the end."""
    if isinstance(index.node.op, p.Constant) and isinstance(count, int):
        (at,) = g.ints(index.scalar())
        if not -count <= at < count + spare:
            raise Mismatch(f"position {at} is out of range for a sequence of {count}")
        return at + count * (at < 0)
    if spare and known_size(index) == count:
        return count
    index = index.scalar().cast(I64)
    place = g.where(index < 0, index + g.tensor(count, I64), index)
    valid = (place >= 0) & (place < g.tensor(count + spare, I64))
    return require(g.where(valid, place, 0), valid, "its position lies outside the sequence")


@operator("SequenceEmpty", widens=False, composite=True)
def empty(g: Builder, dtype: int | None = None) -> Value:
    if (declared := F32 if dtype is None else element_type(dtype)) not in COMPILED:
        raise Unsupported("its sequence is not one of numbers")
    return Listed(g, (), declared)


@operator("SequenceConstruct", widens=False)
def construct(g: Builder, *items: Tensor) -> Value:
    return Listed(g, items, same_type(*items))


@operator("SequenceLength", widens=False, composite=True)
def length(g: Builder, sequence: Value) -> Value:
    return g.tensor(_sequence(sequence).count, I64)


@operator("SequenceAt", widens=False, composite=True)
def at(g: Builder, value: Value, position: Value) -> Tensor:
    sequence = _sequence(value)
    return _element(sequence, _place(g, numbers(position)[0], sequence.count))


def _element(sequence: TensorSequence, place: Dim | Tensor) -> Tensor:
    if isinstance(sequence, Listed) and isinstance(place, int):
        return sequence.items[place]
    g, packed = sequence.g, _packed(sequence)
    row = packed.rows.take(place, 0) if isinstance(place, Tensor) else packed.rows.at(0, place)
    if isinstance(packed, Stacked):
        return row
    start, shape = _read_row(g, row, packed.common)
    return packed.data.slice(0, start, dims.product(shape)).reshape(shape)


def _read_row(g: Builder, row: Tensor, known: Sequence[Dim | None]) -> tuple[Dim, Shape]:
    """Reads back a number and a shape, of which some sizes are known."""
    names = g.read_back(row.node, (1 + len(known),))
    first, *sizes = (g.assume.count(name, 16) for name in names)
    return first, tuple(read if n is None else n for n, read in zip(known, sizes, strict=True))


@operator("SequenceInsert", widens=False, composite=True)
def insert(g: Builder, value: Value, element: Value, position: Value | None = None) -> Value:
    sequence, (x,) = _sequence(value), numbers(element)
    if (count := sequence.count) != 0 and x.dtype != sequence.dtype:
        raise TypeError(f"it inserts {x.dtype} into a sequence of {sequence.dtype}")
    index = None if position is None else numbers(position)[0]
    place = count if index is None else _place(g, index, count, spare=1)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return Listed(g, (*sequence.items[:place], x, *sequence.items[place:]), x.dtype)
    pattern = Form.of(sequence).join(Form.of(single := Listed(g, (x,), x.dtype))).pattern
    assert pattern is not None
    appends = not isinstance(place, Tensor) and place == count
    erasure = sequence.erasure if isinstance(sequence, InRows) else None
    replaces = bool(erasure and index and _is_same_position(erasure.position, index))
    if not replaces and (appends or not g.counters):
        erasure = None
    held = (erasure.longer if erasure else sequence).stored(pattern, x.dtype)
    row = single.packed(pattern, x.dtype).rows
    if isinstance(held, Ragged):
        row = g.vector((*held.data.shape, *x.shape)).insert(0)
        held = dataclasses.replace(held, data=g.concat([held.data, x.flat()], 0))
    elif g.counters:
        row = as_stored(row, held.rows)
    if erasure:
        return _moved(held, erasure.place, place, row, 1 if replaces else None)
    if appends:
        return held.with_rows(g.concat([held.rows, row], 0), held.skipped)
    new, where = g.positions(count + 1), g.tensor(place, I64)
    old = g.where(new.map("eq", where), g.tensor(count, I64), new - (new > where).cast(I64))
    return held.with_rows(g.concat([held.trimmed().rows, row], 0).take(old, 0), 0)


def _is_same_position(a: Tensor, b: Tensor) -> bool:
    return a.node is b.node or ((size := known_size(a)) is not None and size == known_size(b))


def _moved(
    held: InRows, erased: Dim | Tensor, place: Dim | Tensor, row: Tensor, reach: Dim | None
) -> InRows:
    """Erases and inserts at once, as `items[i] = x` does. Only the rows between the two move.

    They are at most `reach`, if that is known. The same position may be one place apart, since a
    negative one counts from the end.
    """
    g, rank = held.g, row.rank
    gap, goal = (g.tensor(x, I64) + g.tensor(held.skipped, I64) for x in (erased, place))
    distance, step = (goal - gap).map("abs"), (goal - gap).clamp(-1, 1)
    if reach is None:
        reach = g.assume.count(g.read_back(distance.node, ())[0], 1)
    targets = gap + g.positions(reach) * step
    rows = g.concat([held.rows.take(targets + step, 0), row], 0)
    places = g.concat([targets, goal.reshape([1])], 0).along(0, rank)
    return held.with_rows(held.rows.scatter([None, *range(1, rank)], rows, places), held.skipped)


@operator("SequenceErase", widens=False, composite=True)
def erase(g: Builder, value: Value, position: Value | None = None) -> Value:
    sequence = _sequence(value)
    if not g.assume.non_negative((count := sequence.count) - 1):
        raise Mismatch("its sequence is empty")
    index = None if position is None else numbers(position)[0]
    place = count - 1 if index is None else _place(g, index, count)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return Listed(g, sequence.items[:place] + sequence.items[place + 1 :], sequence.dtype)
    held = sequence if isinstance(sequence, Stacked | Ragged) else _packed(sequence)
    left, at = g.assume.extent(count - 1), known_size(index) if index and g.counters else None
    if index is None or at in (-1, count - 1):
        shorter = held.with_rows(held.rows.slice(0, 0, held.skipped + left), held.skipped)
    elif at == 0:
        shorter = _without_first(held)
    else:
        kept = g.positions(left)
        old = kept + (kept >= g.tensor(place, I64)).cast(I64)
        shorter = held.with_rows(held.trimmed().rows.take(old, 0), 0)
    return dataclasses.replace(shorter, erasure=Erasure(held, index, place) if index else None)


def _without_first(held: Stacked | Ragged) -> Stacked | Ragged:
    """Skips one more row. Once most are skipped, the rest move to the front."""
    rows, skipped, left = held.rows, held.skipped + 1, held.count - 1
    moves = dims.minimum(dims.maximum(skipped - left, 0), 1)
    moved = rows.slice(0, skipped, count := moves * left)
    rows = rows.scatter([None, *range(1, rows.rank)], moved, held.g.positions(count, 0, rows.rank))
    skipped -= moves * skipped
    return held.with_rows(rows.slice(0, 0, skipped + left), skipped)


def _places_in_data(offsets: Tensor, lengths: Tensor, shape: Shape, axis: int) -> Tensor:
    """Where the elements of a ragged sequence lie, if it is joined along an axis to this shape."""
    g, total, inner = offsets.g, shape[axis], dims.product(shape[axis + 1 :])
    starts = g.emit(p.Scan(0), lengths) - lengths
    ones = g.full(starts.shape, 1, I64)
    marks = g.full([total + 1], 0, I64).scatter([None], ones, starts, fold="add")
    owners = g.emit(p.Scan(0), marks).slice(0, 0, total) - 1
    offset, length, start = (x.take(owners, 0).along(1, 3) for x in (offsets, lengths, starts))
    line = g.positions(dims.product(shape[:axis]), 0, 3) * length + g.positions(total, 1, 3) - start
    return (offset + line * g.tensor(inner, I64) + g.positions(inner, 2, 3)).reshape(shape)


@operator("ConcatFromSequence", widens=False, composite=True)
def concatenate(g: Builder, value: Value, axis: int, new_axis: int = 0) -> Tensor:
    sequence = _sequence(value)
    if not g.assume.non_negative((count := sequence.count) - 1):
        raise Mismatch("its sequence is empty")
    if isinstance(sequence, Listed):
        axis = normal_axis(axis, sequence.items[0].rank + bool(new_axis))
        return (g.stack if new_axis else g.concat)(sequence.items, axis)
    packed = _packed(sequence)
    axis = normal_axis(axis, len(packed.pattern()) + bool(new_axis))
    if isinstance(packed, Stacked):
        x = packed.rows.move(0, axis)
        if new_axis:
            return x
        return x.reshape((*x.shape[:axis], count * x.shape[axis + 1], *x.shape[axis + 2 :]))
    offsets, shapes = packed.rows.at(1, 0), packed.rows.slice(1, 1, rank := len(packed.common))
    free = g.positions(rank).map("eq", -1 if new_axis else axis)
    alike = (shapes.map("eq", shapes.slice(0, 0, 1)) | free).reduce("min", [0, 1]).reshape([1])
    whole = g.where(free, shapes.reduce("add", [0]), shapes.slice(0, 0, 1)).reshape([rank])
    row = g.concat([required(alike, "the shapes in its sequence do not fit together"), whole], 0)
    known = [None if a == axis and not new_axis else n for a, n in enumerate(packed.common)]
    _, shape = _read_row(g, row, known)
    if not new_axis:
        return packed.data.take(_places_in_data(offsets, shapes.at(1, axis), shape, axis), 0)
    places = offsets.insert(1) + g.positions(dims.product(shape), 1, 2)
    return packed.data.take(places, 0).reshape((count, *shape)).move(0, axis)


@operator("SplitToSequence", widens=False)
def split_to_sequence(
    g: Builder, x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> Value:
    size = x.shape[axis := normal_axis(axis, x.rank)]
    if split is None:
        rows = x.move(axis, 0)
        return Stacked(g, rows.insert(axis + 1) if keepdims else rows)
    if split.rank > 1:
        raise Mismatch(f"its split has rank {split.rank}")
    if split.rank == 0:
        if not g.assume.non_negative((chunk := g.sizes(split)[0]) - 1):
            raise Mismatch("its split is not positive")
        if g.assume.equal(size % chunk, 0):
            count = g.assume.extent(size // chunk)
            return Stacked(g, x.reshape(with_size(x.shape, axis, count, chunk)).move(axis, 0))
        starts = g.positions(dims.ceil_div(size, chunk)) * g.tensor(chunk, I64)
        split = (g.tensor(size, I64) - starts).map("min", g.tensor(chunk, I64))
    if isinstance(count := split.shape[0], int) and 0 < count <= _MOST_UNROLLED**2:
        return Listed(g, tuple(split_up(g, x, split, axis)), x.dtype)
    return _split_unevenly(g, x, guard_empty_sizes(split.cast(I64)), axis)


def _split_unevenly(g: Builder, x: Tensor, lengths: Tensor, axis: int) -> Value:
    if (count := lengths.shape[0]) == 0:
        g.assume.require_equal(x.shape[axis], 0, "the parts' total and the axis")
        return Listed(g, (), x.dtype)
    size, others = g.tensor(x.shape[axis], I64), dims.product(x.shape[:axis] + x.shape[axis + 1 :])
    fits = lengths.reduce("add", [0]).map("eq", size) & (lengths.reduce("min", [0]) >= 0)
    lengths = require(lengths, fits, "its split does not add up to the axis")
    offsets = (g.emit(p.Scan(0), lengths) - lengths) * g.tensor(others, I64)
    data, places = x.flat(), _places_in_data(offsets, lengths, x.shape, axis).flat()
    sizes = [g.tensor(n, I64).expand((count,)) for n in x.shape]
    sizes[axis] = lengths
    pattern = tuple(None if a == axis else n for a, n in enumerate(x.shape))
    return Ragged(g, g.stack([offsets, *sizes], 1), data.scatter([None], data, places), pattern)


@operator("SequenceMap", widens=False, composite=True)
def sequence_map(g: Builder, *inputs: Value, body: GraphProto) -> Sequence[Value]:
    count = _sequence(inputs[0]).count
    for other in inputs[1:]:
        if isinstance(other, TensorSequence):
            g.assume.require_equal(other.count, count, "the lengths of its sequences")

    def step(index: Dim, results: Sequence[Value]) -> Round:
        given = [_element(x, index) if isinstance(x, TensorSequence) else x for x in inputs]
        pairs = zip(results, g.inline(body, given), strict=True)
        return Round(1, [insert(g, *pair) for pair in pairs], [])

    results: Sequence[Value] = [Listed(g, (), F32)] * len(body.output)
    if not isinstance(count, int) or count > _MOST_UNROLLED:
        with g.attempt():
            return while_loop(g, count, 1, results, step)
    for index in range(count):
        with g.below(str(index)):
            results = step(index, results).states
    return results


@operator("Optional", widens=False, composite=True)
def optional(g: Builder, value: Value | None = None, type: Any = None) -> Value:
    return Nothing(g) if value is None else value


def _compiled(value: Value | None) -> None:
    if isinstance(value, Tensor) and value.node.opaque and not isinstance(value.node.op, p.Input):
        raise Unsupported("its optional comes from a host task")


@operator("OptionalHasElement", widens=False, composite=True)
def has_element(g: Builder, value: Value | None = None) -> Tensor:
    _compiled(value)
    if isinstance(value, Maybe):
        return g.tensor(value.items.count, I64) > 0
    return g.constant(not isinstance(value, Nothing | None), BOOL)


@operator("OptionalGetElement", widens=False, composite=True)
def get_element(g: Builder, value: Value) -> Value:
    _compiled(value)
    if isinstance(value, Maybe) and g.assume.non_negative(value.items.count - 1):
        return _element(value.items, 0)
    if isinstance(value, Maybe | Nothing):
        raise Mismatch("its optional is empty")
    return value
