"""A tile whose threads read their operands straight from global memory.

It serves processors, GPUs without fast local memory, and products with few rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.kernels.gpu.gemm.epilogue import Epilogue
from onnxjit.compiler.kernels.gpu.gemm.panels import Panels
from onnxjit.compiler.kernels.gpu.gemm.products import ThreadProduct
from onnxjit.compiler.kernels.gpu.gemm.tiling import Tiling
from onnxjit.compiler.kernels.gpu.stencil import locate
from onnxjit.compiler.kernels.launch import Arguments, Axes, Size, Strided, divides, value, values
from onnxjit.compiler.kernels.operands import Operands, pack_constant, packed_size
from onnxjit.compiler.kernels.windows import KernelAxis, rows_and_depth
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.frozen import frozen
from onnxjit.plan.records import Deferred, DType


@frozen()
class Direct:
    """A contraction with a tiling, whose operands are not staged."""

    tiling: Tiling
    dtype: DType
    """The element type of `a`."""
    a: Strided
    axes: tuple[KernelAxis, ...]
    b: Strided
    """The right operand. Its last strides are along the depth and the columns."""
    is_packed: bool
    """Whether `b` is in panels as wide as the tile, each contiguous and with room for all."""
    depth: Size
    taps: Size
    is_ragged: bool
    """Whether the last tile of a row may be partial."""
    epilogue: Epilogue

    words = 0

    @staticmethod
    def plan(args: Arguments, problem: Contraction, tiling: Tiling, batch: Axes) -> Direct:
        b, dtype, (slides, depth) = problem.b, problem.a.memory.dtype, rows_and_depth(problem)
        panels = None
        if not isinstance(b, Access):
            make = functools.partial(pack_constant, b, problem.batch_rank, tiling.width)
            panels = Deferred(b.dtype, packed_size(b, tiling.width), make)
        a, right, rows, strides = Operands.plan(args, problem, batch, panels)
        return Direct(
            tiling=tiling,
            dtype=dtype,
            a=a,
            axes=tuple(KernelAxis.plan(args, slide) for slide in slides),
            b=replace(right, strides=(*right.strides, tiling.width, 1)) if panels else right,
            is_packed=isinstance(b, Panels | np.ndarray),
            depth=args.size(depth),
            taps=args.simple(math.prod(slide.taps for slide in slides)),
            is_ragged=not divides(tiling.width, problem.body.shape[-1]),
            epilogue=Epilogue.plan(args, problem, rows, strides),
        )

    def multiply(self, k: Code, batch: Sequence[Value], top: Value, left: Value, _: int) -> None:
        """Computes and writes a whole tile."""
        tile = DirectTile(k, self, batch, top, left)
        first = tile.product.row * self.tiling.rows  # a thread's rows are neighbours here
        rows = [first + i for i in range(self.tiling.rows)]
        tile.add(rows)
        for row, totals in zip(rows, tile.product.sums, strict=True):
            tile.finish(row, [total.get() for total in totals])


class DirectTile:
    """The output tile of a work-group, whose corner is at the row `top` and the column `left`."""

    def __init__(
        self, k: Code, plan: Direct, batch: Sequence[Value], top: Value, left: Value
    ) -> None:
        self._k, self._plan, self._batch, self._top, self._left = k, plan, batch, top, left
        epilogue, self._depth = plan.epilogue, value(k, plan.depth)
        self._height, self._width = values(k, (epilogue.height, epilogue.width))
        self._down, self._across = values(k, plan.b.strides[-2:])
        self.product = ThreadProduct(k, plan.tiling, epilogue.dtype)

    def add(self, rows: Sequence[Value], first: Value | int = 0, step: int = 1) -> None:
        """Adds every so many terms of the depth, for these rows of the tile."""
        k, product = self._k, self.product
        for b, starts in self._taps(rows):
            for i in k.range(first, self._depth, step):
                right = [self._widened(self._right(b + i * self._down, x)) for x in product.columns]
                product.add_terms([self._term(a + i, inside) for a, inside in starts], right)

    def finish(self, row: Value, sums: Sequence[Value]) -> None:
        """The epilogue for a thread's sums in one row of the tile."""
        k, epilogue = self._k, self._plan.epilogue
        with k.when((row := self._top + row) < self._height):
            for offset, total in zip(self.product.columns, sums, strict=True):
                column = self._left + offset
                span = Span(total.lanes, self._width - column if self._plan.is_ragged else None)
                with k.when(column < self._width):
                    evaluation = epilogue.evaluate(k, self._batch, row, column, span, total)
                    evaluation.store(epilogue.formula.stores)

    def _term(self, place: Value, inside: Value | None) -> Value:
        term = self._widened(place.load())
        return inside.select(term, 0) if inside else term

    def _taps(
        self, rows: Sequence[Value]
    ) -> Iterator[tuple[Value, list[tuple[Value, Value | None]]]]:
        """For each tap, where it starts in `b` and in these rows, and whether that is no padding.
        Rows past the end repeat the last."""
        k, plan, axes = self._k, self._plan, self._plan.axes
        sizes, a = [value(k, axis.positions) for axis in axes], plan.a.at(k, self._batch)
        places = [k.unravel((self._top + row).min(self._height - 1), sizes) for row in rows]
        column = self._depth * value(k, plan.taps) if plan.is_packed else self._across
        start = k.var(plan.b.at(k, self._batch) + self._left * column)
        for taps in k.grid([value(k, axis.taps) for axis in axes]):
            found = (locate(k, axes, place, taps) for place in places)
            yield start.get(), [(a + at, inside) for at, inside in found]
            start.set(start.get() + self._depth * self._down)

    def _widened(self, stored: Value) -> Value:
        source, target = self._plan.dtype, self._plan.epilogue.dtype
        return stored if source == target else cast(stored, source, target)

    def _right(self, line: Value, column: Value) -> Value:
        """A vector of one line of `b`. What lies outside `b` reads as 0."""
        plan, lanes = self._plan, self._plan.tiling.lanes
        count = self._width - self._left - column if plan.is_ragged and not plan.is_packed else None
        offsets = None if self._across.known == 1 else self._k.lane_numbers(lanes) * self._across
        return (line + column * self._across).load(Span(lanes, count, plan.is_packed), offsets)
