"""The sources of a GEMM's panels: the strips of its right operand, each as wide as a tile."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from onnxjit.compiler.kernels.cpu.gemm.blocking import Block, Blocking, Slice
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Packing, Panel
from onnxjit.compiler.kernels.cpu.transpose import transposed
from onnxjit.compiler.kernels.launch import Arguments, Local, Size, Strided, value, values
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Access
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim, ceil_div


def plan(args: Arguments, blocking: Blocking, b: Strided, width: Dim, keeps: Size) -> Panels:
    """The source that the micro-kernel's formats call for, for blocks of at most that width."""
    kernel, strides = blocking.kernel, b.strides[-2:]
    if not (form := kernel.panel_format):
        return UnpackedPanels(strides)
    chunks, sliced = blocking.chunks(form.step), blocking.depth_slice * blocking.tap_slice
    if isinstance(blocking.problem.b, Access):
        kept = args.dim(keeps) * width // kernel.columns * chunks
        room = args.local((ceil_div(sliced, form.step) + kept) * form.size, form.dtype)
        staged = args.local(form.step * kernel.columns, b.dtype) if form.step > 1 else None
        return ComputedPanels(form, args.size(chunks), room, strides, keeps, staged)
    if not kernel.expansion:
        return ConstantPanels(form, args.size(chunks))
    wide, _ = kernel.expansion
    room = args.local(ceil_div(sliced, wide.step) * wide.size, wide.dtype)
    return ConstantPanels(form, args.size(chunks), room)


@frozen()
class UnpackedPanels:
    """A computed `b` that the micro-kernel reads where it lies."""

    strides: tuple[Size, ...]

    def fetch(
        self, k: Code, kernel: MicroKernel, block: Block, part: Slice, column: Value
    ) -> Panel:
        strides = values(k, self.strides)
        start = block.b + dot((part.line, column), strides)
        return Panel(start, strides=strides, columns=block.columns[1] - column)


@frozen()
class _Packed:
    format: Packing
    chunks: Size

    def offset(self, k: Code, kernel: MicroKernel, column: Value, done: Index) -> Value:
        """Where the panel at `column` is, after `done` steps of the depth."""
        _, step, size, *_ = self.format
        return column * (value(k, self.chunks) * (size // kernel.columns)) + done // step * size


@frozen()
class ConstantPanels(_Packed):
    """Weights that were packed when the plan was made."""

    room: Local | None = None
    """Where a slice is expanded once, for all the tiles that are going to read it."""

    def fetch(
        self, k: Code, kernel: MicroKernel, block: Block, part: Slice, column: Value
    ) -> Panel:
        def at(column: Value, done: Index) -> Value:
            return self.offset(k, kernel, column, done)

        # After the block's last panel comes its next slice, or else likely the next block.
        (left, right), beside = block.columns, column + kernel.columns
        beyond = part.last.select(at(beside, 0), at(left, part.done + part.length))
        upcoming = block.b + (beside < right).select(at(beside, part.done), beyond)
        ahead = kernel.prefetcher(k, upcoming, (block.height + (kernel.rows - 1)) // kernel.rows)
        stored, room = block.b + at(column, part.done), self.room.pointer(k) if self.room else None
        if room and kernel.expansion:
            with k.when(block.height > kernel.expansion[1]):
                kernel.expand(k, room, stored, part.length)
        return Panel(stored, room, ahead)


@frozen()
class ComputedPanels(_Packed):
    """A computed `b`, of which the kernel packs a slice of a panel at a time."""

    room: Local
    strides: tuple[Size, ...]
    keeps: Size
    """It is 1 if all panels stay in scratch memory, for the next block."""
    staged: Local | None
    """Where a chunk is gathered for the micro-kernel to convert, unless the format is plain."""

    def fetch(
        self, k: Code, kernel: MicroKernel, block: Block, part: Slice, column: Value
    ) -> Panel:
        offset = self.offset(k, kernel, column - block.columns[0], part.done)
        panel, strides = self.room.pointer(k) + offset * value(k, self.keeps), self.strides
        first = block.b + dot((part.line, column), values(k, strides))
        count, (_, step, size, *_) = block.columns[1] - column, self.format
        with k.when(~block.packed) if block.packed else nullcontext():
            if not self.staged:
                _gather(k, kernel, panel, first, values(k, strides), part.length, count)
                return Panel(panel)
            staged, cursor = self.staged.pointer(k), k.var(panel)
            for tap in k.range(0, part.taps[1] - part.taps[0]):
                for start in k.range(0, part.depth, step):
                    source = first + (tap * part.depth + start) * value(k, strides[0])
                    lines = (part.depth - start).min(step)
                    _gather(k, kernel, staged, source, values(k, strides), lines, count)
                    for at in k.range(lines * kernel.columns, step * kernel.columns, kernel.lanes):
                        (staged + at).store(0, Span(kernel.lanes))
                    kernel.pack_columns(k, cursor.get(), staged)
                    cursor.set(cursor.get() + size)
        return Panel(panel)


Panels = UnpackedPanels | ConstantPanels | ComputedPanels


def _gather(
    k: Code,
    tile: MicroKernel,
    panel: Value,
    b: Value,
    strides: Sequence[Value],
    depth: Value,
    count: Value,
) -> None:
    """Copies `depth` rows of `b`. Columns from `count` on are filled with harmless values."""
    (down, across), lanes = strides, tile.lanes
    done = k.const(0)
    if down.known == 1 and across.known != 1:
        done = depth // lanes * lanes
        for start in k.range(0, tile.columns, lanes):
            sources = [b + (start + i).min(count - 1) * across for i in range(lanes)]
            for row in k.range(0, done, lanes):
                square = transposed([(source + row).load(Span(lanes)) for source in sources])
                for i, vector in enumerate(square):
                    (panel + ((row + i) * tile.columns + start)).store(vector)

    def copy(ragged: bool) -> None:
        offsets = None if across.known == 1 else k.lane_numbers(lanes) * across
        for row in k.range(done, depth):
            for start in (
                range(0, tile.columns, lanes) if not offsets else k.range(0, tile.columns, lanes)
            ):
                span = Span(lanes, (count - start).max(0) if ragged else None)
                vector = (b + (row * down + across * start)).load(span, offsets)
                (panel + (row * tile.columns + start)).store(vector)

    if across.known != 1:
        copy(ragged=True)
        return
    with k.when(count >= tile.columns):
        copy(ragged=False)
    with k.otherwise():
        copy(ragged=True)
