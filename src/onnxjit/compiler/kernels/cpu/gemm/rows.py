"""Packs the rows of a block in scratch memory, in the format that a micro-kernel reads."""

from __future__ import annotations

from onnxjit.compiler.dtypes import BOOL
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, opaque
from onnxjit.compiler.kernels.launch import Arguments, Local, Size, value
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim, ceil_div, round_up


@frozen()
class RowPacker:
    """The packed rows are `[rows / interleaved, chunks, planes, interleaved, size / planes]`."""

    kernel: MicroKernel
    memory: Local
    chunks: Size

    @staticmethod
    def plan(
        args: Arguments, kernel: MicroKernel, depth: Dim, height: Dim, taps: int = 1
    ) -> RowPacker:
        """Makes room for so many rows."""
        form = kernel.row_format
        chunks = taps * ceil_div(depth, form.step)
        memory = args.local(round_up(height, form.interleaved) * chunks * form.size, form.dtype)
        return RowPacker(kernel, memory, args.size(chunks))

    def rows(self, k: Code, top: Value, count: int, done: Index = 0) -> list[Value]:
        """Where so many rows are, after `done` steps of the depth. They lie within one tile."""
        _, step, size, beside, planes, *_ = self.kernel.row_format
        chunks = value(k, self.chunks)
        first = (top // beside * chunks + done // step) * (beside * size)
        start = self.memory.pointer(k) + (first + top % beside * (size // planes))
        if beside == 1:
            return [opaque(start + chunks * (size * row)) for row in range(count)]
        return [start + size // planes * row for row in range(count)]

    def are_ordinary(self, k: Code, height: Value) -> Value:
        """Whether so many rows of one chunk, which are whole tiles, can all end in registers."""
        kernel, found = self.kernel, k.var(k.const(1, BOOL))
        for top in k.range(0, height, kernel.rows):
            found.set(found.get() & kernel.are_ordinary(self.rows(k, top, kernel.rows)))
        return found.get()

    def pack(
        self,
        k: Code,
        row: Value,
        source: Value,
        depth: Value,
        tap: Index = 0,
        ragged: bool = True,
        tables: Value | None = None,
    ) -> None:
        """Packs one run of a row. `ragged` is whether its depth may not be whole chunks. `tables`
        are those of the weights, if their format has any."""
        _, step, size, beside, *_ = self.kernel.row_format
        whole, before = (
            depth // step * step if ragged else depth,
            (depth + (step - 1)) // step * tap,
        )
        cursor = k.var(self.rows(k, row, 1, before * step)[0])

        def pack_chunk(start: Value, span: Span) -> None:
            form = self.kernel.panel_format
            table = tables + (before + start // step) * form.table if tables and form else None
            self.kernel.pack_row(k, cursor.get(), source + start, span, table)

        for start in k.range(0, whole, step):
            pack_chunk(start, Span(step))
            cursor.set(cursor.get() + beside * size)
        if ragged:
            with k.when(whole < depth):
                pack_chunk(whole, Span(step, depth - whole))
