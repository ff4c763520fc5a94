"""What the GEMMs of the CPU share: their operands, and the epilogue over a block's stored sums."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.gemm.blocking import Geometry
from onnxjit.compiler.kernels.launch import Arguments, Axes, Local, Size, Strided, value, values
from onnxjit.compiler.kernels.operands import Operands
from onnxjit.compiler.kernels.windows import TABLE_LANES, RowTable
from onnxjit.compiler.language.code import Code, Var, dot
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Deferred


@frozen()
class Block:
    """The part of the result that one item computes, and where its operands start."""

    a: Value
    b: Value
    operands: Sequence[Value]
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    packed: Value | None = None
    """Whether the previous block has left all of `b` packed in its panels."""
    reach: Value | None = None
    """A depth after which the rows are 0."""


@frozen()
class Product:
    """The template of a product of one block of rows by one of columns, with an epilogue."""

    a: Strided
    b: Strided
    table: RowTable
    epilogue: Epilogue
    result_rows: tuple[Size, ...]
    """The row axes as the epilogue's operands see them."""
    width: Size
    depth: Size
    taps: Size
    sums: Local
    pitch: Size
    keeps: Size
    """It is 1 if a `b` that the kernel packs stays whole in scratch memory, for the next block."""
    padding: Local | None

    @staticmethod
    def plan_common(
        args: Arguments,
        target: Target,
        shape: Geometry,
        batch: Axes,
        height: Dim,
        width: Dim,
        weights: Deferred | None = None,
        keeps: Dim = 0,
        on_registers: bool = False,
    ) -> Product:
        """The fields for blocks of at most `height` by `width`. `weights` are those of a constant
        `b`, packed. `on_registers` is whether a short epilogue may be applied there."""
        problem, pitch = shape.problem, width + 16  # a power of two would crowd one cache set
        a, b, rows, strides = Operands.plan(args, problem, batch, weights)
        padded = any(slide.limit is not None for slide in shape.rows)
        return Product(
            a=a,
            b=b,
            table=RowTable.plan(args, shape.rows, height, shape.taps),
            epilogue=Epilogue.plan(args, target, problem, strides, on_registers and len(rows) == 1),
            result_rows=tuple(map(args.size, rows)),
            width=args.size(shape.width),
            depth=args.size(shape.depth),
            taps=args.simple(shape.taps),
            sums=args.local(height * pitch, problem.dtype),
            pitch=args.size(pitch),
            keeps=args.simple(keeps),
            padding=args.local(shape.depth + TABLE_LANES, a.dtype) if padded else None,
        )

    @property
    def is_float(self) -> bool:
        return self.sums.dtype.kind == "f"

    def block(
        self,
        k: Code,
        batch: Sequence[Value],
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        packed: Value | None = None,
    ) -> Block:
        operands = [operand.at(k, batch) for operand in self.epilogue.operands]
        return Block(self.a.at(k, batch), self.b.at(k, batch), operands, rows, columns, packed)

    def write(self, k: Code, block: Block) -> None:
        raise NotImplementedError

    def sums_at(self, k: Code, block: Block, row: Value, column: Value) -> Value:
        down, across = row - block.rows[0], column - block.columns[0]
        return self.sums.pointer(k) + (down * value(k, self.pitch) + across)

    def store_sums(
        self, k: Code, block: Block, row: Value, column: Value, sums: Sequence[Sequence[Var]]
    ) -> None:
        """Stores a register tile that has one lane for each column."""
        for down, line in enumerate(sums):
            corner = self.sums_at(k, block, row + down, column)
            for vector, total in enumerate(x.get() for x in line):
                (corner + vector * total.lanes).store(total)

    def starts(self, k: Code, block: Block, row: Sequence[Value], column: Value) -> list[Value]:
        """Where each operand of the epilogue has the element of that row and column."""
        return [
            start + dot((*row, column), values(k, operand.strides[-len(row) - 1 :]))
            for start, operand in zip(block.operands, self.epilogue.operands, strict=True)
        ]

    def finish_rows(self, k: Code, block: Block) -> None:
        for row in k.range(*block.rows):
            self.finish_row(k, block, row, block.columns[0])

    def finish_row(self, k: Code, block: Block, row: Value, column: Value) -> None:
        """Applies the epilogue to a row's stored sums, from that column on."""
        starts = self.starts(k, block, k.unravel(row, values(k, self.result_rows)), column)
        sums = self.sums_at(k, block, row, column)
        self.epilogue.on_row(k, starts, sums, block.columns[1] - column)


@frozen()
class Projection(Product):
    """A product whose rows are first brought into scratch memory, where other products of the same
    input find them too."""

    records: Local

    def take(self, k: Code, row: Value, source: Value) -> None:
        """Brings a row of the block into the records."""
        raise NotImplementedError
