"""The code of each kind of stage, for one tile of a chain.

Rows are counted through the whole of a stage's result. A held result keeps such a numbering, and
the kernel moves its base address so that the rows of the current tile fall into scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxjit.compiler.kernels.cpu.byte_formulas import shortened
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.reductions.row_groups import RowGroups, row_sizes
from onnxjit.compiler.kernels.cpu.stencil import StencilKernel
from onnxjit.compiler.kernels.launch import (
    CACHE_LINE,
    Arguments,
    Size,
    Strided,
    merge_axes,
    value,
    values,
)
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Access, Buffer, Chain, Columns, Contraction, Rows, Stage
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim


class Tile(NamedTuple):
    """The rows that a stage computes next."""

    slab: Value
    """The image, or the matrix of a batch, that they lie in."""
    lines: tuple[Value, Value]
    """The range of the image's lines, or of the matrix's rows."""
    rows: tuple[Value, Value]
    seen: Value | None = None
    """Under a mask, how many keys these rows need."""


class Upcoming(NamedTuple):
    """The rows of an operand that a later stage is going to read."""

    start: Value
    stride: Size
    length: Size


Writer = Callable[[Tile], None]


def in_scratch(chain: Chain, pitches: Mapping[Buffer, Dim]) -> list[Stage]:
    """The stages, with the rows of some results so many elements apart."""
    starts = {x.buffer: x.offset for one in chain.stages for x in one.problem.body.written()}

    def moved(stage: Stage, access: Access) -> Access:
        if access.buffer not in pitches:
            return access
        strides, step = list(access.strides), pitches[access.memory]
        for axis in reversed(stage.row_axes):
            size = stage.problem.body.shape[axis]
            strides[axis], step = 0 if size == 1 else step, step * size
        return Access(access.buffer, access.offset - starts[access.buffer], tuple(strides))

    def changed(stage: Stage) -> Stage:
        part, body = stage.problem, stage.problem.body
        operands = tuple(moved(stage, x) for x in body.operands)
        part = replace(part, body=replace(body, operands=operands))
        if isinstance(part, Contraction) and part.is_pointwise:
            part = replace(part, a=moved(stage, part.a))
        return stage._replace(problem=part)

    return list(map(changed, chain.stages))


@frozen()
class RowStage:
    """Maps and reductions, a row at a time."""

    groups: RowGroups
    operands: tuple[Strided, ...]
    outer: tuple[Size, ...]
    inner: tuple[Size, ...]

    @staticmethod
    def plan(args: Arguments, target: Target, stage: Stage, cut: Columns | None = None) -> RowStage:
        """With `cut`, each operand has a stride along that axis after those of the rows."""
        assert isinstance(stage.problem, Rows)
        body, between = shortened(stage.problem.body, target), [cut.axis] if cut else []
        outer, inner = (
            merge_axes(body.shape, [x.strides for x in body.operands], axes, at_least_one=True)
            for axes in (stage.row_axes, [x for x in stage.column_axes if x not in between])
        )
        operands = (
            args.strided(x, (*down, *(x.strides[axis] for axis in between), *along))
            for x, down, along in zip(body.operands, outer.strides, inner.strides, strict=True)
        )
        return RowStage(
            RowGroups.plan(args, target, body.formula, inner.sizes, inner.strides),
            tuple(operands),
            tuple(map(args.size, outer.sizes)),
            row_sizes(args, inner.sizes),
        )

    def write(self, k: Code, where: Sequence[Value]) -> None:
        """Computes the row at those coordinates."""
        self.groups.program.write(k, [x.at(k, where) for x in self.operands], *self._row(k))

    def _row(self, k: Code, length: Value | None = None) -> tuple[list[Value], list[list[Value]]]:
        """A row's sizes, or those of its first `length` columns, and the strides along it."""
        strides = [values(k, x.strides[-len(self.inner) :]) for x in self.operands]
        return [length] if length else values(k, self.inner), strides

    @routine
    def write_rows(self, k: Code, tile: Tile, ahead: Sequence[Upcoming]) -> None:
        """With each row, it prefetches the row of that number within its slab from `ahead`."""
        row = k.var(tile.lines[0])

        def prefetch() -> None:
            for start, stride, length in ahead:
                start = start + row.get() * value(k, stride)
                for offset in k.range(0, value(k, length), CACHE_LINE // start.dtype.itemsize):
                    (start + offset).prefetch()
            row.set(row.get() + 1)

        for line in k.lines(*tile.rows, values(k, self.outer)):
            self.groups.write(k, line, self.operands, *self._row(k, tile.seen), prefetch)


@frozen()
class WindowStage:
    """A depthwise convolution or pooling, a line at a time."""

    kernel: StencilKernel

    def writer(self, k: Code) -> Writer:
        kernel, padding = self.kernel, self.kernel.fill_padding(k)

        def write(tile: Tile) -> None:
            image, length = kernel.x.at(k, [tile.slab]), value(k, kernel.axes[-1].positions)
            left = k.unknown(k.const(0))  # so that a stencil outside a chain has the same routine
            for line in k.range(*tile.lines):
                kernel.write_line(k, image, [tile.slab, line], left, length, padding)

        return write


@frozen()
class LayerStage:
    """A product with constant weights, in blocks whose rows stay in the first-level cache."""

    product: Gemm
    block_height: int

    def writer(self, k: Code) -> Writer:
        product, step = self.product, self.block_height

        def write(tile: Tile) -> None:
            columns, (top, bottom) = (k.const(0), value(k, product.width)), tile.rows
            for row in k.range(top, bottom, step):
                product.write(k, product.block(k, [], (row, (row + step).min(bottom)), columns))

        return write


@frozen()
class BatchStage:
    """A product whose right operand is computed, and differs from slab to slab."""

    product: Gemm
    batch: tuple[Size, ...]
    is_mix: bool
    """Whether the keys that a tile sees are its depth. Otherwise they are its columns."""

    def writer(self, k: Code) -> Writer:
        product, packed_from, packed_keys = self.product, k.var(0), k.var(0)

        def write(tile: Tile) -> None:
            batch, width = k.unravel(tile.slab, values(k, self.batch)), value(k, product.width)
            address, keys = product.b.at(k, batch).address(), tile.seen or k.const(0)
            packed = value(k, product.keeps).eq(1) & packed_from.get().eq(address)
            packed &= keys <= packed_keys.get()
            if self.is_mix and (form := product.kernel.panel_format):  # a chunk has one scale
                packed &= (keys % form.step).eq(0) | keys.eq(packed_keys.get())
            packed_from.set(address)
            packed_keys.set(packed.select(packed_keys.get(), keys))
            reach, end = (tile.seen, width) if self.is_mix else (None, tile.seen or width)
            block = product.block(k, batch, tile.lines, (k.const(0), end), packed)
            product.write(k, replace(block, reach=reach))

        return write

    def upcoming(self, k: Code, slab: Value) -> list[Upcoming]:
        """A slab's operands."""
        product, batch = self.product, k.unravel(slab, values(k, self.batch))
        a, b = product.a, product.b
        lines = [(a, product.table.axes[-1].stride, product.depth)] * isinstance(a.buffer, int)
        if b.strides[-2] == 1 and lines:
            lines.append((b, b.strides[-1], product.depth))
        elif b.strides[-1] == 1 and not lines:
            lines.append((b, b.strides[-2], product.width))
        return [Upcoming(operand.at(k, batch), *rest) for operand, *rest in lines]


def width_of(stage: Stage) -> Dim:
    return dims.product(stage.problem.body.shape[axis] for axis in stage.column_axes)
