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
from typing import TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, I64, U8, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Panel,
    Prefetch,
    Use,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import Balanced, inverse, power_of_two
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    KIND,
    SCALE,
    Places,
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

_Vectors: TypeAlias = Iterator[tuple[int, int, Value, Value]]
"""A row's chunk: each vector's place in its third, that third, its elements and their factors."""

_TERM = 2
"""The word of a record that has the row's term."""

_NORM_BITS = 12
"""A chunk's norm is about two to this power, at which weights from float16 still fit that type."""

_ROW_CLIP, _WEIGHT_CLIP, _LEAST_SUM = 0.25, 0.125, 1 / 256
"""In units of a chunk's root mean square: how much of each element counts in the bound, and the
mean of |a·b| that keeps the error under 1e-5 of their sum. Ordinary data has 0.64."""

_SQUARES, _RESCUE = (2.0**-100, 2.0**120), 2.0**32
"""A row whose sum of squares is outside that range is listed, and scaled by this on the way."""

_SPARSE = 0.6
"""Up to this share of elements that are not 0, a list is faster."""

_LISTED_AT_ONCE = 4

_LONGEST_CHUNK = 256
"""Wide panels take less, so that the offsets of a list fit 16 bits."""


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
        return even_chunk(dims.static(shape.depth), _LONGEST_CHUNK if columns < 64 else 192)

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
    def _third(self) -> int:
        """The words of a record from one third to the next."""
        return -(-self.rounds // self.lanes) * self.lanes

    @property
    def _offsets(self) -> int:
        """Where a listed row has the place of each element's weights, after the elements."""
        return HEADER + 3 * self._third + HEADER

    @property
    def record_words(self) -> int:
        return -(-(self._offsets + (self._offsets - HEADER) // 2) // HEADER) * HEADER

    @property
    def panel_format(self) -> Packing:
        """The scales and the terms come before the rounds. A table ends with the least bound."""
        size = self.columns * (8 + 3 * self.rounds * self.weights.itemsize)
        return Packing(U8, self.chunk, size, table=4 * (3 * self._third + self.lanes))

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
        lines = np.zeros((count, rounds, 3, width), self.weights)
        table = np.zeros((count, self.panel_format.table // 4), F32)
        for third in range(3):
            own = slice(third * rounds, (third + 1) * rounds)
            length = factors[:, own].shape[1]
            lines[:, :length, third] = rest[:, own]
            table[:, third * self._third :][:, :length] = factors[:, own]
        second = rest[:, rounds : 2 * rounds]
        terms = -np.einsum("cfn,cfn->cn", rest[:, : second.shape[1]], second)
        # With clips r and w, Σ|a·b| ≥ w·Σ min(|a|, r) − r·Σ (w − min(|b|, w)) over live features.
        clip = _WEIGHT_CLIP * unit
        reached = np.einsum("cfn->cn", np.minimum(np.abs(rest, out=rest), clip, out=rest))
        lacking = np.count_nonzero(factors, 1)[:, None] * clip - reached
        worst = np.where(scales > 0, lacking, 0).max(1)
        table[:, 3 * self._third] = (
            (_LEAST_SUM * self.chunk * unit + _ROW_CLIP * worst) * unit / clip
        )
        header = np.stack([scales * sizes, terms], 1)
        return (header, lines.reshape(count, -1, width).view(storage(self.weights))), table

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
            for line in k.range(0, 3 * self.rounds * self.columns, 3 * self.columns):
                for at in range(0, 3 * self.columns, self.lanes):
                    vector = widened((lines + (line + at)).load(span), self.weights, F32)
                    (wide + (line + (header // 4 + at))).store(vector)

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        assert table
        factors = table.pointer(F32)

        def vectors() -> _Vectors:
            """Each pass loads the chunk again, since the registers cannot hold it."""
            for at, third in itertools.product(range(0, self.rounds, self.lanes), range(3)):
                start = third * self.rounds + at
                count = max(min(self.rounds - at, self.chunk - start), 0)
                factor = (factors + (third * self._third + at)).load(Span(self.lanes))
                yield at, third, self._loaded(source, span, start, count), factor

        sums, filled = [k.const(0, F32, self.lanes)] * 3, k.const(0)
        for _, third, x, factor in vectors():
            x *= factor
            sums[third] = x.fma(x, sums[third])
            filled += x.ne(0).bit_mask().apply("popcount")
        squares = summed(sums)
        is_small, is_finite = squares < _SQUARES[0], squares < _SQUARES[1]
        is_listed = k.var(is_small | ~is_finite | (filled <= int(_SPARSE * self.chunk)))
        with k.when(~is_listed.get()):
            is_listed.set(
                self._scale(k, to, vectors(), squares) < (factors + 3 * self._third).load()
            )
        with k.when(is_listed.get()):
            growth = is_small.select(_RESCUE, is_finite.select(k.const(1, F32), 1 / _RESCUE))
            self._list(k, to, vectors(), growth)

    def _scale(self, k: Code, to: Value, vectors: _Vectors, squares: Value) -> Value:
        """Writes an ordinary record, and gives the sum of its elements' clipped sizes."""
        exponent = (((squares.bits(U32) >> 23) + 128) >> 1) - _NORM_BITS
        growth = ((254 - exponent) << 23).bits(F32).splat(self.lanes)
        term = before = k.const(0, F32, self.lanes)
        sizes, clip = [term] * 3, k.const(_ROW_CLIP * self._unit, F32)
        for at, third, x, factor in vectors:
            x = x * factor * growth
            (to + (HEADER + third * self._third + at)).store(x)
            sizes[third] += clip.min(x.apply("abs"))
            term, before = before.fma(x, term) if third == 1 else term, x
        (to + SCALE).store((exponent << 23).bits(F32))
        (to + KIND).pointer(I32).store(-1)
        (to + _TERM).store(summed([term]))
        return summed(sizes)

    def _list(self, k: Code, to: Value, vectors: _Vectors, growth: Value) -> None:
        """Writes the elements that are not 0, the offsets of their weights, and their number."""
        count, line = k.const(0), self.columns * self.weights.itemsize
        elements, places = to + HEADER, (to + self._offsets).pointer(U16)
        for at, third, x, factor in vectors:
            x *= factor * growth
            offsets = k.lane_numbers(self.lanes).to(I32) * (3 * line) + (3 * at + third) * line
            (elements + count).store(x.compress(is_there := x.ne(0)))
            (places + count).store(offsets.compress(is_there).to(U16))
            count += is_there.bit_mask().apply("popcount")
        for start in (elements, places):
            (start + count).store(0, Span(_LISTED_AT_ONCE))
        (to + SCALE).store(1 / growth)
        (to + KIND).pointer(I32).store(count.to(I32))

    # The product

    def _lines(self, panel: Value, weights: DType) -> Value:
        return (panel + 8 * self.columns).pointer(storage(weights))

    def _line(self, start: Value, weights: DType) -> list[Value]:
        return [widened((start + at).load(Span(self.lanes)), weights, F32) for at in self.used]

    def _together(
        self,
        k: Code,
        records: Sequence[Value],
        panel: Panel,
        places: Places,
        ahead: Prefetch | None,
    ) -> None:
        """The order of the instructions decides whether both kinds of pipe are busy."""
        start, weights = (panel.expanded, F32) if panel.expanded else (panel.start, self.weights)
        terms = self._line(start.pointer(F32) + self.columns, F32)
        sums = [[k.var(x) for x in terms] for _ in records]
        a, b = k.var(records[0] + HEADER), k.var(self._lines(start, weights))
        # Folding all would leave no load to spare.
        folded = (
            [len(sums), len(sums), 4 * (self.vectors < 4)] if self.folds and sums[1:] else [0] * 3
        )

        def elements(row: int, third: int) -> Iterator[Value]:
            place = a.get() + (row * self.record_words + third * self._third)
            if row < folded[third]:
                return (place.load() for _ in self.used)
            return itertools.repeat(place.load().splat(self.lanes), len(self.used))

        for _ in k.range(0, self.rounds):
            first, second = (self._line(b.get() + n * self.columns, weights) for n in (0, 1))
            for row, line in enumerate(sums):
                parts = zip(line, elements(row, 0), elements(row, 1), first, second, strict=True)
                for total, a0, a1, b0, b1 in parts:
                    x, y = b1 + a0, b0 + a1
                    total.set(x.fma(y, total.get()).pinned(x, y))
            last = self._line(b.get() + 2 * self.columns, weights)
            for row, line in enumerate(sums):
                for total, a2, b2 in zip(line, elements(row, 2), last, strict=True):
                    total.set(b2.fma(a2, total.get()).pinned(b2, *[a2] * (a2.lanes > 1)))
            a.set(a.get() + 1)
            b.set(b.get() + 3 * self.columns)
            if ahead:
                ahead.advance()
        for row, (record, line) in enumerate(zip(records, sums, strict=True)):
            term = (record + _TERM).load()
            self._add(record, start, (x.get() - term for x in line), places.of_row(row))

    def _apart(self, k: Code, record: Value, panel: Value, places: Places) -> None:
        zero, lines = k.const(0, F32, self.lanes), self._lines(panel, self.weights).pointer(U8)
        sums = [[k.var(zero) for _ in self.used] for _ in range(2)]
        for first in k.range(0, kind_of(record).to(I64), _LISTED_AT_ONCE):
            for n in range(_LISTED_AT_ONCE):
                offset = ((record + self._offsets).pointer(U16) + first + n).load().to(I64)
                x = (record + first + (HEADER + n)).load().splat(self.lanes)
                line = self._line((lines + offset).pointer(storage(self.weights)), self.weights)
                for total, weight in zip(sums[n % 2], line, strict=True):
                    total.set(weight.fma(x, total.get()))
        self._add(record, panel, (x.get() + y.get() for x, y in zip(*sums, strict=True)), places)

    def __str__(self) -> str:
        stored = f", {self.weights} weights" * (self.weights != F32)
        return f"tile {self.rows}x{self.columns}, paired products{stored}"


def _folds(target: Target) -> bool:
    return target.cpu == "znver4" and target.vector_bytes == 64
