"""The micro-kernel of paired products, which saves a third of the multiplies, and all by zero.

Of three steps of the depth, two become `(a0 + b1)(a1 + b0)`, as in Winograd's inner product of
1968. That is one FMA and two additions, which AMD's cores run on other pipes. The terms `a0 a1`
belong to the row and `b0 b1` to the column, and are taken off afterwards.

The error follows the L2 norms of the chunks, while that of a direct sum follows its own terms. So
the packer bounds the sum of |a·b| from below, for all columns at once. Where that is too small, as
beside a huge value, an infinity or a NaN, it *lists* the row's elements that are not 0, and those
get a direct sum. It also lists a row that is half zeros, as after a ReLU, since that is faster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, I64, U8, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Panel,
    Use,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import Balanced, inverse, power_of_two
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    KIND,
    SCALE,
    Row,
    ScaledTile,
    even_chunk,
    kind_of,
    summed,
)
from onnxjit.compiler.kernels.cpu.microkernels.tiles import widened
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.weights import exact_types, look_trained
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array, DType

_TERM = 2
"""The word of a record that has the row's term."""

_NORM_BITS = 12
"""A chunk's norm is about two to this power, at which weights from float16 still fit that type."""

_ROW_CLIP, _WEIGHT_CLIP, _LEAST_SUM = 0.25, 0.125, 1 / 256
"""In units of a chunk's root mean square: how much of each element counts in the bound, and the
mean of |a·b| that keeps the error under 1e-5 of their sum. Ordinary data has 0.64."""

_SQUARES, _RESCUE = (2.0**-100, 2.0**120), 2.0**32
"""A row whose sum of squares is outside that range is listed, and scaled by this on the way."""

_SPARSE = 0.4, 0.65
"""Up to this share of elements that are not 0, a list is faster. The first is for a narrow tile."""

_LISTED_AT_ONCE = 4

_LONGEST_CHUNK, _CHUNK_BYTES = 384, 48 << 10


@frozen()
class PairedTile(ScaledTile):
    """A round takes an element from each third of the chunk. The first two are the pair."""

    prefix, uses = "paired_", Use.MATMUL | Use.CONV | Use.CHAIN

    weights: DType
    """The type in which a panel stores the weights."""
    folds: bool
    """Whether each instruction loads its own copy of a row's element. On Zen 4, a broadcast to a
    register of 512 bits takes an addition's pipe."""

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if problem.a.memory.dtype != F32 or isinstance(problem.b, Access) or problem.scaling:
            return "it takes float32 with constant weights"
        if not (target.has("avx2") and target.has("fma")):
            return "it takes x86 with AVX2"
        if Format.PAIRED not in problem.formats or not look_trained(problem.b, problem.batch_rank):
            return "the precision allows direct sums alone, at least for these weights"
        return ""

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        return (
            target.adds_beside_fma
            and target.registers == 32
            and super().pays(shapes, target, share)
        )

    @staticmethod
    def tiles(target: Target) -> dict[tuple[int, int], float]:
        if target.registers < 32:
            return {(4, 2): 1.25}
        return {(6, 3): 1.43, (5, 4): 1.38} if _folds(target) else {(6, 3): 1.38, (4, 4): 1.33}

    @staticmethod
    def chunk_of(shape: Geometry, columns: int) -> int:
        return even_chunk(
            dims.static(shape.depth), min(_LONGEST_CHUNK, _CHUNK_BYTES // (4 * columns))
        )

    @classmethod
    def options(cls, shape: Geometry, target: Target) -> Options:
        b = shape.problem.b
        types = [F32] if shape.transformed or isinstance(b, Access) else exact_types(b, target)
        return {**super().options(shape, target), "weights": tuple(x.name for x in types)}

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> PairedTile:
        return cls(*cls.sizes(shape, target, knobs), np.dtype(knobs["weights"]), _folds(target))

    # Formats

    @property
    def rounds(self) -> int:
        return -(-self.chunk // 3)

    @property
    def _lines(self) -> int:
        """The lines of a panel's chunk. A list is filled up with the first line past the chunk."""
        return max(3 * self.rounds, self.chunk + 1)

    @property
    def _padded(self) -> int:
        """The elements of a record, which end with zeros. A list of their numbers follows."""
        return -(-self._lines // self.lanes) * self.lanes

    @property
    def record_words(self) -> int:
        return HEADER + -(-(self._padded * 3 // 2 + 2 * self.lanes) // HEADER) * HEADER

    @property
    def panel_format(self) -> Packing:
        """The scales and the terms come before the lines. A table ends with the least bound."""
        size = self.columns * (8 + self._lines * self.weights.itemsize)
        return Packing(U8, self.chunk, size, table=4 * (self._padded + self.lanes))

    @property
    def expansion(self) -> tuple[Packing, int] | None:
        floats = replace(self, weights=F32).panel_format
        return None if self.weights == F32 else (floats, self.rows // 2)

    @property
    def thin(self) -> tuple[MicroKernel, int, int] | None:
        return None if self.expansion else super().thin

    def _packed(self, weights: Balanced) -> tuple[Sequence[Array], Array]:
        factors, rest, sizes, norms = weights
        (count, _, width), rounds, unit = rest.shape, self.rounds, self._unit
        scales = power_of_two(norms) * F32.type(2.0**-_NORM_BITS)
        rest *= inverse(scales)[:, None]
        # With signs at random, the terms do not pile up where all numbers are positive.
        signs = np.random.default_rng(0).choice(F32.type([-1, 1]), rounds)
        rest[:, :rounds] *= signs[:, None]
        factors[:, :rounds] *= signs
        lines = np.zeros((count, self._lines, width), self.weights)
        table = np.zeros((count, self.panel_format.table // 4), F32)
        lines[:, : self.chunk], table[:, : self.chunk] = rest, factors
        second = rest[:, rounds : 2 * rounds]
        terms = -np.einsum("cfn,cfn->cn", rest[:, : second.shape[1]], second)
        # With clips r and w, Σ|a·b| ≥ w·Σ min(|a|, r) − r·Σ (w − min(|b|, w)) over live features.
        clip = _WEIGHT_CLIP * unit
        reached = np.einsum("cfn->cn", np.minimum(np.abs(rest, out=rest), clip, out=rest))
        lacking = np.count_nonzero(factors, 1)[:, None] * clip - reached
        worst = np.where(scales > 0, lacking, 0).max(1)
        table[:, self._padded] = (_LEAST_SUM * self.chunk * unit + _ROW_CLIP * worst) * unit / clip
        header = np.stack([scales * sizes, terms], 1)
        return (header, lines.view(storage(self.weights))), table

    @property
    def _unit(self) -> float:
        """The root mean square of a scaled chunk."""
        return (1 << _NORM_BITS) / math.sqrt(self.chunk)

    def expand(self, k: Code, to: Value, stored: Value, depth: Value) -> None:
        assert self.expansion
        span, header = Span(self.lanes), 8 * self.columns
        for chunk in k.range(0, (depth + (self.chunk - 1)) // self.chunk):
            source = stored + chunk * self.panel_format.size
            wide = (to + chunk * self.expansion[0].size).pointer(F32)
            for at in range(0, 2 * self.columns, self.lanes):
                (wide + at).store((source.pointer(F32) + at).load(span))
            lines = (source + header).pointer(storage(self.weights))
            for line in k.range(0, self._lines * self.columns, self.columns):
                for at in range(0, self.columns, self.lanes):
                    vector = widened((lines + (line + at)).load(span), self.weights, F32)
                    (wide + (line + (header // 4 + at))).store(vector)

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        assert table
        factors, elements, whole = table.pointer(F32), to + HEADER, Span(self.lanes)
        zero, starts = k.const(0, F32, self.lanes), range(0, self.chunk, self.lanes)

        def given(at: int, end: int = self.chunk, growth: Value | None = None) -> Value:
            factor = (factors + at).load(whole)
            return self._loaded(source, span, at, end - at) * (
                factor * growth if growth else factor
            )

        sums, filled = [zero] * 3, k.const(0)
        for at in starts:
            (elements + at).store(x := given(at))
            sums.append(x.fma(x, sums.pop(0)))
            filled += x.ne(0).bit_mask().apply("popcount")
        for at in range(len(starts) * self.lanes, self._padded, self.lanes):
            (elements + at).store(zero)
        squares = summed(sums)
        is_small, is_finite = squares < _SQUARES[0], squares < _SQUARES[1]
        is_listed = k.var(is_small | ~is_finite | (filled <= int(_SPARSE[self.vectors > 2] * self.chunk)))
        (to + SCALE).store(1)
        with k.when(is_small | ~is_finite):
            growth = is_small.select(k.const(_RESCUE, F32), 1 / _RESCUE)
            for at in starts:
                (elements + at).store(given(at, growth=growth))
            (to + SCALE).store(1 / growth)
        with k.when(~is_listed.get()):
            exponent = (((squares.bits(U32) >> 23) + 128) >> 1) - _NORM_BITS
            growth, clip = ((254 - exponent) << 23).bits(F32), k.const(_ROW_CLIP * self._unit, F32)
            sums, term, rounds = [zero] * 3, zero, self.rounds
            for at in starts:
                (elements + at).store(x := (elements + at).load(whole) * growth)
                sums.append(sums.pop(0) + clip.min(x.apply("abs")))
            # These loads lie across those stores, and would wait for them.
            for at in range(0, min(rounds, self.chunk - rounds), self.lanes):
                term = given(at, rounds).fma(given(rounds + at, min(2 * rounds, self.chunk)), term)
            (to + SCALE).store((exponent << 23).bits(F32))
            (to + KIND).pointer(I32).store(-1)
            (to + _TERM).store(summed([term]) * growth * growth)
            is_listed.set(summed(sums) < (factors + self._padded).load())
        with k.when(is_listed.get()):
            self._list(k, to)

    def _list(self, k: Code, record: Value) -> None:
        """Writes the numbers of the elements that are not 0, and how many there are."""
        count, numbers, step = k.var(0), self._numbers(record), 2 * self.lanes
        for at in k.range(0, self.chunk, step):
            are_there = (record + HEADER + at).load(Span(step)).ne(0)
            own = k.lane_numbers(step).to(U16) + at.to(U16)
            are_there &= own < self.chunk
            (numbers + count.get()).store(own.compress(are_there))
            count.set(count.get() + are_there.bit_mask().apply("popcount"))
        (numbers + count.get()).store(self.chunk, Span(_LISTED_AT_ONCE))
        (record + KIND).pointer(I32).store(count.get().to(I32))

    def _numbers(self, record: Value) -> Value:
        return (record + (HEADER + self._padded)).pointer(U16)

    # The product

    def _first_line(self, panel: Value, weights: DType) -> Value:
        return (panel + 8 * self.columns).pointer(storage(weights))

    def _line(self, start: Value, weights: DType) -> list[Value]:
        return [widened((start + at).load(Span(self.lanes)), weights, F32) for at in self.used]

    def _together(self, k: Code, rows: Sequence[Row], panel: Panel) -> None:
        """The order of the instructions decides whether both kinds of pipe are busy."""
        start, weights = (panel.expanded, F32) if panel.expanded else (panel.start, self.weights)
        terms = self._line(start.pointer(F32) + self.columns, F32)
        sums, b = [[k.var(x) for x in terms] for _ in rows], k.var(self._first_line(start, weights))
        # To fold all would leave no load to spare.
        folded = [len(rows), len(rows), 4 * (self.vectors < 4)]

        def elements(row: int, third: int, step: Value) -> Iterator[Value]:
            place = rows[row].record + step + (HEADER + third * self.rounds)
            if self.folds and len(rows) > 2 and row < folded[third]:
                return (place.load() for _ in self.used)
            return itertools.repeat(place.load().splat(self.lanes), len(self.used))

        def line_of(third: int) -> list[Value]:
            return self._line(b.get() + third * self.rounds * self.columns, weights)

        for step in k.range(0, self.rounds):
            first, second = line_of(0), line_of(1)
            for row, line in enumerate(sums):
                pairs = elements(row, 0, step), elements(row, 1, step), first, second
                for total, a0, a1, b0, b1 in zip(line, *pairs, strict=True):
                    x, y = b1 + a0, b0 + a1
                    total.set(x.fma(y, total.get()).pinned(x, y))
            last = line_of(2)
            for row, line in enumerate(sums):
                for total, a2, b2 in zip(line, elements(row, 2, step), last, strict=True):
                    total.set(b2.fma(a2, total.get()).pinned(b2, *[a2] * (a2.lanes > 1)))
            b.set(b.get() + self.columns)
            if panel.ahead:
                panel.ahead.advance()
        for own, line in zip(rows, sums, strict=True):
            term = (own.record + _TERM).load()
            self._add(own, start, (x.get() - term for x in line))

    def _apart(self, k: Code, row: Row, panel: Value) -> None:
        zero, lines = k.const(0, F32, self.lanes), self._first_line(panel, self.weights)
        sums = [[k.var(zero) for _ in self.used] for _ in range(2)]
        for first in k.range(0, kind_of(row.record).to(I64), _LISTED_AT_ONCE):
            for n in range(_LISTED_AT_ONCE):
                number = (self._numbers(row.record) + first + n).load().to(I64)
                x = (row.record + number + HEADER).load().splat(self.lanes)
                line = self._line(lines + number * self.columns, self.weights)
                for total, weight in zip(sums[n % 2], line, strict=True):
                    total.set(weight.fma(x, total.get()))
        self._add(row, panel, (x.get() + y.get() for x, y in zip(*sums, strict=True)))

    def __str__(self) -> str:
        stored = f", {self.weights} weights" * (self.weights != F32)
        return f"tile {self.rows}x{self.columns}, paired products{stored}"


def _folds(target: Target) -> bool:
    return target.cpu == "znver4" and target.vector_bytes == 64
