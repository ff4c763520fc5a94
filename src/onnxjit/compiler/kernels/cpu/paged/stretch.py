"""Attention of a few queries over one stretch of a paged cache, and the merging of its records."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, U8, U64
from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.language.math import exp_nonpositive, tanh
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.paging import PAGE
from onnxjit.plan.records import DType

_LONG = 4
"""The pages of a stretch. The first so many have one each, so that threads share a short text."""

TALLEST = 6
"""The rows of a register tile."""

SCORES_PITCH = _LONG * PAGE + 16

_LOWEST = float(np.finfo(F32).min)


def stretches_in(pages: Dim) -> Dim:
    return dims.minimum(pages, dims.ceil_div(pages, _LONG) + (_LONG - 1))


def stretch_of(position: Value) -> Value:
    return (position // PAGE).min(position // (_LONG * PAGE) + (_LONG - 1))


def start_of(stretch: Value) -> Value:
    return stretch.max((stretch - (_LONG - 1)) * _LONG) * PAGE


@frozen()
class Pages:
    """One head's part of the pages of a sequence."""

    cache: Value
    numbers: Value
    last: Value
    """The last of the sequence's pages that the step reads."""
    count: Value
    """The pages of the cache. No number leads outside of it."""
    size: int
    pitch: int
    """The elements of a head's part of a page, and of a whole page."""

    def at(self, page: Value) -> Value:
        number = (self.numbers + page.min(self.last)).load().bits(U64)
        return self.cache + number.min((self.count - 1).bits(U64)).bits(page.dtype) * self.pitch


@frozen()
class _Prefetch:
    """Goes through memory in order, in whatever order the products read it."""

    address: Var
    pace: Value
    """With `_LONG`, it keeps up with the products."""

    def advance(self, size: int) -> None:
        for byte in range(0, size, CACHE_LINE):
            (self.address.get().pointer(U8) + byte).prefetch()
        self.address.set(self.address.get() + self.pace * (size // _LONG))


def _store(places: Sequence[Sequence[Value]], sums: Sequence[Sequence[Var]]) -> None:
    for line, totals in zip(places, sums, strict=True):
        for place, total in zip(line, totals, strict=True):
            place.store(total.get())


@frozen()
class Stretch:
    key_size: int
    width: int
    """The padded size of a value."""
    group: int
    """The query heads that share a head of the cache. A token's are neighbouring rows."""
    dtype: DType
    window: int
    softcap: float
    lanes: int
    registers: int

    @property
    def record(self) -> int:
        """A record has the sums, a vector of the greatest score, and one of the weights' sums."""
        return self.width + 2 * self.lanes

    def first_seen(self, position: Value) -> Value:
        return (position - (self.window - 1)).max(0) if self.window else position.like(0)

    @routine
    def attend(
        self,
        k: Code,
        height: int,
        pages: Pages,
        stretch: Value,
        tile: tuple[Value, Value, Value],
        memory: tuple[Value, Value, Value],
        slopes: Value | None,
    ) -> None:
        """Writes the records of `height` rows. `tile` has the position of a tile's first token,
        the first of those rows and the tile's last, which further rows are taken to be like.
        `memory` has the rows' queries, room for their scores, and their records. `slopes`
        points to those of the group's heads."""
        (start, top, last), (queries, scores, records) = tile, memory
        positions = [start + (top + n).min(last) // self.group for n in range(height)]
        low = start_of(stretch).max(self.first_seen(positions[0]))
        high = start_of(stretch + 1).min(positions[-1] + 1)
        first = low // PAGE
        end = (low < high).select((high + (PAGE - 1)) // PAGE, first)
        scores = scores + -first * PAGE  # so that a key's position is its index
        rows = [scores + n * SCORES_PITCH for n in range(height)]
        values, turn = self.key_size * PAGE, top // TALLEST

        def ahead(page: Value, half: int, following: Value) -> _Prefetch:
            """The first rows prefetch the half of a page that follows. Each later register tile
            finds this stretch in cache, and prefetches one page of the next, at a slower pace."""
            spread = pages.at(end + turn - 1) + ((page - first) * pages.size + half) // _LONG
            address = turn.eq(0).select(following.address(), spread.address())
            return _Prefetch(k.var(address), turn.eq(0).select(_LONG, 1))

        for page in k.range(first, end):
            is_last = (page + 1).eq(end)
            following = pages.at(is_last.select(first, page + 1)) + is_last.select(values, 0)
            own = [x + page * PAGE for x in rows]
            self._score(k, queries, pages.at(page), ahead(page, 0, following), own)
        for n, (row, position) in enumerate(zip(rows, positions, strict=True)):
            if slopes is not None:
                slope = (slopes + (top + n) % self.group).load()
                self._tilt(k, row, position, slope, (first * PAGE, end * PAGE))
            self._hide(k, row, (position + 1).max(first * PAGE), end * PAGE)
            if self.window:
                self._hide(k, row, first * PAGE, self.first_seen(position).min(end * PAGE))
        targets = [records + n * self.record for n in range(height)]
        self._weigh(k, rows, first * PAGE, end * PAGE, targets)
        for column in k.range(0, self.width, self.lanes):
            for target in targets:
                (target + column).store(0, Span(self.lanes))
        for page in k.range(first, end):
            following = pages.at(page + 1) + (page + 1).eq(end).select(0, values)
            steps = (low - page * PAGE).max(0), (high - page * PAGE).min(PAGE)
            own, matrix = [x + page * PAGE for x in rows], (pages.at(page) + values, self.width)
            prefetch = ahead(page, values, following)
            for columns in self._blocks(self.width, height):
                places = [[target + column for column in columns] for target in targets]
                sums = [[k.var(x.load(Span(self.lanes))) for x in line] for line in places]
                self._multiply(k, own, matrix, columns, steps, sums, prefetch)
                _store(places, sums)

    def _blocks(self, width: int, height: int) -> list[range]:
        """The first columns of the vectors of each register tile."""
        most = min(self.registers * 3 // 4 // height, 8)
        size = -(-width // self.lanes // -(-width // self.lanes // most)) * self.lanes
        return [range(x, min(x + size, width), self.lanes) for x in range(0, width, size)]

    def _multiply(
        self,
        k: Code,
        rows: Sequence[Value],
        matrix: tuple[Value, int],
        columns: range,
        steps: tuple[Index, Index],
        sums: list[list[Var]],
        prefetch: _Prefetch,
    ) -> None:
        """Adds the products of the rows and some columns of a matrix, one step after another."""
        start, pitch = matrix
        for step in k.range(*steps):
            stored = [(start + (step * pitch + x)).load(Span(self.lanes)) for x in columns]
            vectors = [cast(x, self.dtype, F32) for x in stored]
            prefetch.advance(len(columns) * self.lanes * self.dtype.itemsize)
            for row, totals in zip(rows, sums, strict=True):
                factor = (row + step).load()
                for vector, total in zip(vectors, totals, strict=True):
                    total.set(vector.fma(factor, total.get()))

    def _score(
        self, k: Code, queries: Value, keys: Value, prefetch: _Prefetch, scores: Sequence[Value]
    ) -> None:
        height = len(scores)
        rows = [queries + n * self.key_size for n in range(height)]
        columns = self._blocks(PAGE, height)[0]
        columns = range(0, 1 << columns.stop.bit_length() - 1, self.lanes)
        for left in k.range(0, PAGE, columns.stop):
            sums = [[k.var(k.const(0, F32, self.lanes)) for _ in columns] for _ in rows]
            self._multiply(
                k, rows, (keys + left, PAGE), columns, (0, self.key_size), sums, prefetch
            )
            _store([[row + (left + column) for column in columns] for row in scores], sums)
        for at in k.range(0, PAGE if self.softcap else 0, self.lanes):
            for place in (row + at for row in scores):
                place.store(tanh(place.load(Span(self.lanes)) / self.softcap) * self.softcap)

    def _tilt(
        self, k: Code, row: Value, position: Value, slope: Value, keys: tuple[Value, Value]
    ) -> None:
        """Lowers each score by its key's distance times the slope."""
        for at in k.range(*keys, self.lanes):
            ahead = k.lane_numbers(self.lanes).to(I32) + (at - position).to(I32)
            (row + at).store(ahead.to(F32).fma(slope, (row + at).load(Span(self.lanes))))

    def _hide(self, k: Code, row: Value, first: Value, end: Value) -> None:
        """Masks a range of keys. What lies past a sequence's end may be anything."""
        for at in k.range(first // self.lanes * self.lanes, end, self.lanes):
            lane = k.lane_numbers(self.lanes).to(I32)
            is_hidden = (lane >= (first - at).to(I32)) & (lane < (end - at).to(I32))
            (row + at).store(is_hidden.select(-math.inf, (row + at).load(Span(self.lanes))))

    def _weigh(
        self, k: Code, rows: Sequence[Value], first: Value, end: Value, records: Sequence[Value]
    ) -> None:
        """Turns scores into weights, and notes each row's greatest score and its weights' sums."""
        span = Span(self.lanes)
        running = [k.var(k.const(_LOWEST, F32, self.lanes)) for _ in rows]
        for at in k.range(first, end, self.lanes):
            for row, most in zip(rows, running, strict=True):
                most.set(most.get().max((row + at).load(span)))
        peaks = [x.get().fold(Value.max).splat(self.lanes) for x in running]
        masses = [k.var(k.const(0, F32, self.lanes)) for _ in rows]
        for at in k.range(first, end, self.lanes):
            for row, peak, mass in zip(rows, peaks, masses, strict=True):
                (row + at).store(weights := exp_nonpositive((row + at).load(span) - peak))
                mass.set(mass.get() + weights)
        for record, peak, mass in zip(records, peaks, masses, strict=True):
            (record + self.width).store(peak)
            (record + (self.width + self.lanes)).store(mass.get())

    def begin(self, k: Code, record: Value, sink: Value) -> None:
        """Writes the record of no key. A sink is a score that has no value."""
        for column in k.range(0, self.width, self.lanes):
            (record + column).store(0, Span(self.lanes))
        (record + self.width).store(sink.max(_LOWEST), Span(self.lanes))
        is_counted = k.lane_numbers(self.lanes).eq(0) & sink.ne(-math.inf)
        (record + (self.width + self.lanes)).store(is_counted.select(sink.like(1), 0))

    def merge(self, total: Value, record: Value) -> None:
        """Adds a record to the total. One that has seen no key changes no bit."""
        span = Span(self.lanes)
        old, new = ((x + self.width).load(span) for x in (total, record))
        (total + self.width).store(peak := old.max(new))
        kept, added = exp_nonpositive(old - peak), exp_nonpositive(new - peak)
        for column in (*range(0, self.width, self.lanes), self.width + self.lanes):
            had, more = ((x + column).load(span) for x in (total, record))
            (total + column).store(more.fma(added, had * kept))

    def finish(self, k: Code, total: Value, result: Value, size: int) -> None:
        mass = (total + (self.width + self.lanes)).load(Span(self.lanes)).fold(Value.__add__)
        factor = mass.eq(0).select(0, 1 / mass)
        for column in range(0, size, self.lanes):
            span = Span(self.lanes, k.const(size - column) if size - column < self.lanes else None)
            (result + column).store((total + column).load(Span(self.lanes)) * factor, span)
