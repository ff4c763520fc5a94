"""The sums of a work-group's tile, and how FMAs add staged operands to them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from onnxjit.compiler.kernels.gpu.gemm.pipeline import CHUNK, Later, SharedTile
from onnxjit.compiler.kernels.gpu.gemm.tiling import Tiling
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.plan.records import DType


class Staged(NamedTuple):
    """One stage of a tile."""

    tile: SharedTile
    memory: Value
    stage: Index = 0

    def at(self, line: Value, chunk: Index, below: int = 0) -> Value:
        return self.tile.at(self.memory, self.stage, line, chunk, below)


class Row(NamedTuple):
    """A thread's share of one row of a tile: vectors of sums, and their first columns."""

    number: Value
    columns: Sequence[Value]
    sums: Sequence[Value]


class Product(ABC):
    """The sums of a tile, which start at 0. The tile is a stack of strips, and each thread has
    some rows in each strip."""

    sharing: int
    """How many neighbouring threads have the same rows."""
    has_warpgroups = False

    @abstractmethod
    def add(self, left: Staged, right: Staged, is_across: bool, meanwhile: Later) -> None:
        """Adds a slice. The lines of `left` run along the depth, and so do those of `right` unless
        they run across the columns. `meanwhile` is called once, where it delays the sums least."""

    @abstractmethod
    def strips(self) -> list[list[Row]]: ...

    @abstractmethod
    def scale(self, factors: Sequence[Value]) -> None:
        """Multiplies the sums by a factor for each of the thread's rows."""

    def rows(self) -> list[Row]:
        return [row for strip in self.strips() for row in strip]


class ThreadProduct(Product):
    """Sums that FMAs add to. A thread's rows and vectors lie between those of the others."""

    def __init__(self, k: Code, tiling: Tiling, dtype: DType) -> None:
        self._k, self._tiling, self._dtype = k, tiling, dtype
        self.sharing = tiling.across
        self.row = k.member() // tiling.across
        first = k.member() % tiling.across * tiling.lanes
        self.columns = [first + v * tiling.across * tiling.lanes for v in range(tiling.vectors)]
        zero = k.const(0, dtype, tiling.lanes)
        self.sums = [[k.var(zero) for _ in self.columns] for _ in range(tiling.rows)]

    def add_terms(self, a: Sequence[Value], b: Sequence[Value]) -> None:
        """Adds one term to each sum, from a scalar for each row and a vector for each column."""
        for x, totals in zip(a, self.sums, strict=True):
            repeated = x.splat(self._tiling.lanes)
            for y, total in zip(b, totals, strict=True):
                _add_product(total, repeated, y)

    def add(self, left: Staged, right: Staged, is_across: bool, meanwhile: Later) -> None:
        assert is_across
        meanwhile()
        k, tiling, dtype = self._k, self._tiling, self._dtype
        terms, vector = CHUNK // dtype.itemsize, Span(tiling.lanes, aligned=True)
        for chunk in k.range(0, left.tile.chunks):
            places = (left.at(self.row, chunk, i * tiling.down) for i in range(tiling.rows))
            a = [place.pointer(dtype).load(Span(terms, aligned=True)) for place in places]
            for term in range(terms):
                line = right.at(chunk * terms + term, 0).pointer(dtype)
                b = [(line + column).load(vector) for column in self.columns]
                self.add_terms([x.lane(term) for x in a], b)

    def strips(self) -> list[list[Row]]:
        return [
            [Row(self.row + i * self._tiling.down, self.columns, [x.get() for x in totals])]
            for i, totals in enumerate(self.sums)
        ]

    def scale(self, factors: Sequence[Value]) -> None:
        for factor, totals in zip(factors, self.sums, strict=True):
            for total in totals:
                total.set(total.get() * factor)


def _add_product(total: Var, x: Value, y: Value) -> None:
    if x.dtype.kind == "f":
        total.set(x.fma(y, total.get()))
    else:
        total.set(OPERATIONS["add"](OPERATIONS["mul"](x, y), total.get()))
