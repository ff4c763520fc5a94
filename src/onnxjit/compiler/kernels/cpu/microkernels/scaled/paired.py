"""The micro-kernel of paired products, which saves a third of the multiplies, and all by zero.

Of three steps of the depth, two become `(a0 + b1)(a1 + b0)`, as in Winograd's inner product of
1968. That is one FMA and two additions, which AMD's cores run on other pipes. The terms `a0 a1`
belong to the row and `b0 b1` to the column, and are taken off afterwards.
`paired_rows.py` says which elements get a direct sum instead.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.dtypes import F32, I64, U8
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Panel,
    Use,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import (
    Balanced,
    balanced,
    inverse,
    power_of_two,
)
from onnxjit.compiler.kernels.cpu.microkernels.scaled.paired_rows import (
    LISTED_AT_ONCE,
    NORM_BITS,
    Records,
)
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    TERM,
    Overheads,
    Row,
    Rows,
    ScaledTile,
    even_chunk,
    kind_of,
)
from onnxjit.compiler.kernels.cpu.microkernels.tiles import widened
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.weights import exact_types, look_trained, once_per_object, stored_bits
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array, DType

_SPARSE = 0.3, 0.42
"""Up to this share of elements that are not 0, a list is faster. The first is for a narrow tile."""

_DENSE, _SAMPLED = 0.7, (64, 4096)
"""The `least_share` that dense rows still reach, and the weights that it is estimated from."""

_LONGEST_CHUNK, _CHUNK_BYTES = 384, 48 << 10

_SIGNS = np.unpackbits(np.frombuffer(hashlib.sha256().digest(), U8)).astype(F32) * 2 - 1
"""Signs without a pattern, which are the same in every process."""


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
            and all(_takes_dense_rows(x.problem.b) for x in shapes)
        )

    @classmethod
    def tiles(cls, target: Target) -> dict[tuple[int, int], float]:
        """The gains were measured on Zen 4. Those for Zen 5 are estimates."""
        if target.registers < 32:
            return {(4, 2): 1.25}
        return {(6, 3): 1.43, (5, 4): 1.38} if _folds(target) else {(6, 3): 1.38, (4, 4): 1.33}

    @classmethod
    def overheads(cls, shape: Geometry, target: Target, tile: tuple[int, int]) -> Overheads:
        return 8, 35, 9

    @staticmethod
    def chunk_of(shape: Geometry, columns: int) -> int:
        return even_chunk(
            dims.static(shape.depth), min(_LONGEST_CHUNK, _CHUNK_BYTES // (4 * columns))
        )

    @classmethod
    def options(cls, shape: Geometry, target: Target) -> Options:
        b = shape.problem.b
        assert not isinstance(b, Access)
        types = exact_types(b, target)
        return {**super().options(shape, target), "weights": tuple(x.name for x in types)}

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> PairedTile:
        return cls(*cls.sizes(shape, target, knobs), np.dtype(knobs["weights"]), _folds(target))

    # Formats

    @property
    def _records(self) -> Records:
        return Records(self.chunk, self.lanes, int(_SPARSE[self.vectors > 2] * self.chunk))

    @property
    def rounds(self) -> int:
        return self._records.rounds

    @property
    def record_words(self) -> int:
        return self._records.words

    @property
    def panel_format(self) -> Packing:
        """The columns' scales and terms come before the lines."""
        size = self.columns * (8 + self._records.lines * self.weights.itemsize)
        return Packing(U8, self.chunk, size, table=4 * (self._records.padded + self.lanes))

    @property
    def expansion(self) -> tuple[Packing, int] | None:
        floats = replace(self, weights=F32).panel_format
        return None if self.weights == F32 else (floats, self.rows // 2)

    @property
    def thin(self) -> tuple[MicroKernel, int, int] | None:
        return None if self.expansion else super().thin

    def _packed(self, weights: Balanced) -> tuple[Sequence[Array], Array]:
        (factors, rest, sizes, _, _), scales = weights, _to_norm(weights)
        (count, _, width), rounds, records = rest.shape, self.rounds, self._records
        # With signs at random, the terms do not pile up where all numbers are positive.
        signs = _SIGNS[:rounds]
        rest[:, :rounds] *= signs[:, None]
        factors[:, :rounds] *= signs
        zeros = np.zeros((count, records.lines - self.chunk, width), storage(self.weights))
        table = np.zeros((count, self.panel_format.table // 4), F32)
        table[:, : self.chunk] = factors
        second = rest[:, rounds : 2 * rounds]
        terms = -np.einsum("cfn,cfn->cn", rest[:, : second.shape[1]], second)
        table[:, records.padded] = records.least_share(weights)
        return (np.stack([scales * sizes, terms], 1), stored_bits(rest, self.weights), zeros), table

    def expand(self, k: Code, to: Value, stored: Value, depth: Value) -> None:
        assert self.expansion
        span, header = Span(self.lanes), 8 * self.columns
        for chunk in k.range(0, (depth + (self.chunk - 1)) // self.chunk):
            source = stored + chunk * self.panel_format.size
            wide = (to + chunk * self.expansion[0].size).pointer(F32)
            for at in range(0, 2 * self.columns, self.lanes):
                (wide + at).store((source.pointer(F32) + at).load(span))
            lines = (source + header).pointer(storage(self.weights))
            for line in k.range(0, self._records.lines * self.columns, self.columns):
                for at in range(0, self.columns, self.lanes):
                    vector = widened((lines + (line + at)).load(span), self.weights, F32)
                    (wide + (line + (header // 4 + at))).store(vector)

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        assert table
        self._records.pack(k, to, source, span, table.pointer(F32))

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
                panel.ahead.advance(k)

        def totals(row: Row, line: Sequence[Var]) -> Iterator[Value]:
            term = (row.record + TERM).load().splat(self.lanes)
            yield from (x.get() - term for x in line)

        self._add_all(k, rows, start, map(totals, rows, sums))

    def _apart(self, k: Code, row: Row, panel: Value) -> None:
        zero, lines = k.const(0, F32, self.lanes), self._first_line(panel, self.weights)
        sums = [[k.var(zero) for _ in self.used] for _ in range(2)]
        for first in k.range(0, kind_of(row.record).to(I64), LISTED_AT_ONCE):
            for n in range(LISTED_AT_ONCE):
                number = (self._records.numbers(row.record) + first + n).load().to(I64)
                x = (row.record + number + HEADER).load().splat(self.lanes)
                line = self._line(lines + number * self.columns, self.weights)
                for total, weight in zip(sums[n % 2], line, strict=True):
                    total.set(weight.fma(x, total.get()))
        self._add(row, panel, (x.get() + y.get() for x, y in zip(*sums, strict=True)))

    def _amend(self, k: Code, rows: Rows, count: Value, panel: Value) -> None:
        """Adds the products of the outliers."""
        zero, lines = k.const(0, F32, self.lanes), self._first_line(panel, self.weights)
        for row in map(rows.at, k.range(0, count)):
            with k.when((outliers := -1 - kind_of(row.record).to(I64)) > 0):
                numbers, values = self._records.outliers(row.record)
                sums = [k.var(zero) for _ in self.used]
                for n in k.range(0, outliers):
                    start = lines + (numbers + n).load().to(I64) * self.columns
                    for total, weight in zip(sums, self._line(start, self.weights), strict=True):
                        total.set(weight.fma((values + n).load(), total.get()))
                again = row._replace(source=row.to, kept=k.const(self.lanes))
                self._add(again, panel, (x.get() for x in sums))

    def __str__(self) -> str:
        stored = f", {self.weights} weights" * (self.weights != F32)
        return f"tile {self.rows}x{self.columns}, paired products{stored}"


def _to_norm(weights: Balanced) -> Array:
    """Scales the columns of `rest` to their norm, and gives what that has taken out."""
    scales: Array = power_of_two(weights.norms) * F32.type(2.0**-NORM_BITS)
    weights.rest[...] *= inverse(scales)[:, None]
    return scales


@once_per_object
def _takes_dense_rows(b: Array) -> bool:
    """Whether no column of a sample has so many tiny weights that most rows would be listed."""
    first = b[(0,) * (b.ndim - 2)]
    sample = first[-_SAMPLED[0] :, : _SAMPLED[1]]
    _to_norm(weights := balanced(sample[None].astype(F32)))
    return bool(Records(len(sample), 1, 0).least_share(weights) < _DENSE)


def _folds(target: Target) -> bool:
    return target.cpu == "znver4" and target.vector_bytes == 64
