"""Hands tiles, heads and stretches to threads, and writes the new keys and values.

A prompt has many tiles, so an item takes one tile and head through all stretches. In a step of few
tokens each stretch is an item, and a further kernel merges their records.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.graph.paged import PagedAttention
from onnxjit.compiler.kernels.cpu.paged.stretch import (
    SCORES_PITCH,
    TALLEST,
    Pages,
    Stretch,
    start_of,
    stretch_of,
    stretches_in,
)
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    Strided,
    is_positive,
    value,
    values,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.paging import PAGE, TILE
from onnxjit.plan.records import THREADS

_FEW_TOKENS, _ITEMS_PER_THREAD = 64, 8

_BYTE_EFFORT = 8
"""About as many flops take as long as a byte that comes from memory."""


class _Tile(NamedTuple):
    """A tile's tokens, with one head of the cache."""

    row: Value
    tokens: Value
    start: Value
    head: Value
    pages: Pages

    @property
    def end(self) -> Value:
        return self.start + self.tokens


@frozen()
class _Tiles:
    """What the three kernels share: the tables, and the cache."""

    stretch: Stretch
    heads: int
    value_size: int
    cache: Strided
    tiles: Strided
    pages: Strided
    sizes: tuple[Size, ...]
    """The tokens, the sequences, the pages of a sequence, and those of the cache."""

    def at(self, k: Code, number: Value) -> _Tile:
        """The tile and head of that number. No entry of a table leads outside of an operand."""
        tokens, sequences, each, pages = values(k, self.sizes)
        tile, head = number // self.heads, number % self.heads
        row, count, start, own = (self.tiles.at(k, [tile, k.const(n)]).load() for n in range(4))
        count = count.min((tokens - sequences + 1).min(TILE)).min(each * PAGE).max(1)
        row, start = row.min(tokens - count).max(0), start.min(each * PAGE - count).max(0)
        pitch = (self.stretch.key_size + self.stretch.width) * PAGE
        numbers = self.pages.at(k, [own.min(sequences - 1).max(0)])
        last, cache = (start + count - 1) // PAGE, self.cache.at(k) + head * pitch
        return _Tile(
            row, count, start, head, Pages(cache, numbers, last, pages, pitch, self.heads * pitch)
        )

    def seen(self, tile: _Tile) -> tuple[Value, Value]:
        """The range of the stretches in which the tile sees a key."""
        return stretch_of(self.stretch.first_seen(tile.start)), stretch_of(tile.end - 1) + 1

    def rows(self, k: Code, tile: _Tile) -> Iterator[tuple[Value, Value, Value]]:
        """Each of the tile's rows, with its token and its query head."""
        group = self.stretch.group
        for row in k.range(0, tile.tokens * group):
            yield row, tile.row + row // group, tile.head * group + row % group


@frozen()
class _New:
    """The new keys and values."""

    keys: Strided
    values: Strided

    def store(self, k: Code, tiles: _Tiles, tile: _Tile, first: Value, end: Value) -> None:
        """Writes those of a range of positions into the cache."""
        stretch = tiles.stretch
        for position in k.range(first.max(tile.start), end.min(tile.end)):
            page, place = tile.pages.at(position // PAGE), position % PAGE
            where = [tile.row + position - tile.start, tile.head]
            for n in k.range(0, stretch.key_size):
                (page + (n * PAGE + place)).store(self.keys.at(k, [*where, n]).load())
            line = page + (stretch.key_size * PAGE + place * stretch.width)
            for n in k.range(0, tiles.value_size):
                (line + n).store(self.values.at(k, [*where, n]).load())


@frozen()
class _Results:
    sinks: Strided
    result: Strided

    def begin(self, k: Code, tiles: _Tiles, total: Value, head: Value) -> None:
        tiles.stretch.begin(k, total, self.sinks.at(k, [head]).load())

    def finish(self, k: Code, tiles: _Tiles, total: Value, token: Value, head: Value) -> None:
        tiles.stretch.finish(k, total, self.result.at(k, [token, head]), tiles.value_size)


@frozen()
class StoreKernel:
    tiles: _Tiles
    new: _New

    def write(self, k: Code) -> None:
        for item in k.range(*k.items()):
            tile = self.tiles.at(k, item)
            self.new.store(k, self.tiles, tile, tile.start, tile.end)


@frozen()
class AttentionKernel:
    tiles: _Tiles
    queries: Strided
    scale: float
    has_slopes: bool
    new: _New | None
    stores: Size
    """Whether each sequence is one tile, so that an item can write the keys that it reads."""
    results: _Results
    records: Strided
    parts: Size
    """The items of a tile and head. A single one takes all stretches, and writes the results."""
    scratch: tuple[Local, ...]

    def write(self, k: Code) -> None:
        tiles, stretch, parts = self.tiles, self.tiles.stretch, value(k, self.parts)
        queries, scores, own, totals = (x.pointer(k) for x in self.scratch)
        for item in k.range(*k.items()):
            tile, part, is_whole = tiles.at(k, item // parts), item % parts, parts.eq(1)
            first, end = tiles.seen(tile)
            first, end = first.max(part), is_whole.select(end, end.min(part + 1))
            with k.when(first < end):
                if self.new:
                    with k.when(value(k, self.stores).ne(0)):
                        self.new.store(k, tiles, tile, start_of(first), start_of(end))
                for row, token, head in tiles.rows(k, tile):
                    self._take(k, queries + row * stretch.key_size, token, head)
                    with k.when(is_whole):
                        self.results.begin(k, tiles, totals + row * stretch.record, head)
                shared = self.records.at(k, [item]).address()
                records = is_whole.select(own.address(), shared).pointer(F32)
                for number in k.range(first, end):
                    self._attend(k, tile, number, (queries, scores, records))
                    for at in k.range(0, is_whole.select(tile.tokens * stretch.group, 0)):
                        stretch.merge(totals + at * stretch.record, records + at * stretch.record)
                with k.when(is_whole):
                    for row, token, head in tiles.rows(k, tile):
                        self.results.finish(k, tiles, totals + row * stretch.record, token, head)

    def _take(self, k: Code, to: Value, token: Value, head: Value) -> None:
        """Copies a query, times the scale."""
        lanes, size = self.tiles.stretch.lanes, self.tiles.stretch.key_size
        for column in range(0, size, lanes):
            span = Span(lanes, k.const(size - column) if size - column < lanes else None)
            query = (self.queries.at(k, [token, head]) + column).load(span)
            (to + column).store(query * self.scale, span)

    def _attend(self, k: Code, tile: _Tile, number: Value, memory: tuple[Value, ...]) -> None:
        stretch, (queries, scores, records) = self.tiles.stretch, memory
        rows, low = tile.tokens * stretch.group, _low_tile(stretch.group)
        first = (self.tiles.heads + tile.head) * stretch.group
        slopes = self.results.sinks.at(k, [first]) if self.has_slopes else None
        for top in k.range(0, rows, TALLEST):
            own = queries + top * stretch.key_size, scores, records + top * stretch.record
            given = tile.pages, number, (tile.start, top, rows - 1), own, slopes
            with k.when(rows - top <= low):
                stretch.attend(k, low, *given)
            with k.otherwise():
                stretch.attend(k, TALLEST, *given)


def _low_tile(group: int) -> int:
    """The height of the last register tile of a single token."""
    return group % TALLEST or TALLEST


@frozen()
class MergeKernel:
    tiles: _Tiles
    results: _Results
    records: Strided
    parts: Size
    total: Local

    def write(self, k: Code) -> None:
        tiles, total = self.tiles, self.total.pointer(k)
        for item in k.range(*k.items()):
            for row, token, head in tiles.rows(k, tile := tiles.at(k, item)):
                self.results.begin(k, tiles, total, head)
                for number in k.range(*tiles.seen(tile)):
                    records = self.records.at(k, [item * value(k, self.parts) + number])
                    tiles.stretch.merge(total, records + row * tiles.stretch.record)
                self.results.finish(k, tiles, total, token, head)


def _launch(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    op, (queries, cache, tiles, pages, sinks, *new) = problem.op, problem.inputs
    assert isinstance(op, PagedAttention)
    tokens, (sequences, each) = queries.shape[0], pages.shape
    heads, size, shared, lines = map(dims.static, (*queries.shape[1:], *cache.shape[1:3]))
    form = cache.access.memory.dtype, op.window, op.softcap, target.lanes(F32), target.registers
    stretch = Stretch(size, lines - size, heads // shared, *form)

    def tiles_in(args: Arguments) -> _Tiles:
        a, b, c = (args.strided(x.access) for x in (cache, tiles, pages))
        sizes = map(args.size, (tokens, sequences, each, cache.shape[0]))
        return _Tiles(stretch, shared, op.value_size, a, b, c, tuple(sizes))

    def new_in(args: Arguments) -> _New:
        return _New(*(args.strided(x.access) for x in new))

    def results_in(args: Arguments) -> _Results:
        return _Results(args.strided(sinks.access), args.strided(problem.output.access))

    wholes, is_cut = tiles.shape[0] * shared, is_positive(tiles.shape[0] - sequences)
    is_busy = dims.minimum(tokens - _FEW_TOKENS, wholes - _ITEMS_PER_THREAD * THREADS)
    parts = dims.maximum(stretches_in(each) * (1 - is_positive(is_busy)), 1)
    is_split = is_positive(parts - 1)
    rows = dims.round_up(dims.minimum(tokens - sequences + 1, TILE) * stretch.group, TALLEST)
    tallest, pitch = dims.round_up(TILE * stretch.group, TALLEST), rows * stretch.record

    args = Arguments()
    scratch = tallest * size, TALLEST * SCORES_PITCH, *[tallest * stretch.record] * 2
    kernel = AttentionKernel(
        tiles_in(args),
        args.strided(queries.access),
        op.scale,
        sinks.shape[0] != heads,
        new_in(args) if new[1:] else None,
        args.size(1 - is_cut),
        results_in(args),
        args.temporary(is_split * wholes * parts * pitch + 1, F32, [pitch]),
        args.size(parts),
        tuple(args.local(count, F32) for count in scratch),
    )
    seen = dims.minimum(each * PAGE, op.window) if op.window else each * PAGE
    flops, effort = 2 * tokens * heads * lines * seen, wholes * lines * seen * 4 * _BYTE_EFFORT
    detail = tokens, " tokens of ", sequences, " sequences, ", f"{heads} heads of {size}"
    launches = [Launch(ENGINE.name, kernel, args, wholes * parts, flops, detail, effort=effort)]
    (records,) = args.temporaries

    if new[1:]:
        args, effort = Arguments(), is_cut * tokens * shared * lines * 8 * _BYTE_EFFORT
        store = StoreKernel(tiles_in(args), new_in(args))
        first = Launch(ENGINE.name, store, args, is_cut * wholes, 0, ("the new keys and values",))
        launches.insert(0, dataclasses.replace(first, effort=effort))

    args = Arguments()
    whole = dataclasses.replace(args.whole(records), strides=(args.size(pitch),))
    total = args.local(stretch.record, F32)
    merge = MergeKernel(tiles_in(args), results_in(args), whole, args.size(parts), total)
    effort = is_split * tokens * heads * parts * stretch.record * _BYTE_EFFORT
    last = Launch(ENGINE.name, merge, args, is_split * wholes, 0, ("the merge",), effort=effort)
    return dataclasses.replace(last, preparations=tuple((problem, x) for x in launches))


ENGINE = Engine("paged_attention", _launch)
