"""What the GEMMs of the CPU share: their operands, and the epilogue over a block's stored sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.launch import Local, Size, Strided, value, values
from onnxjit.compiler.kernels.windows import RowTable
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.ir import Value


@dataclass(frozen=True)
class Block:
    """The part of the result that one item computes, and where its operands start."""

    a: Value
    b: Value
    operands: Sequence[Value]
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    packed: Value | None = None
    """Whether the previous block has left all of `b` packed in its panels."""


@dataclass(frozen=True)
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

    def starts(self, k: Code, block: Block, row: Sequence[Value], column: Value) -> list[Value]:
        """Where each operand of the epilogue has the element of that row and column."""
        return [
            start + dot((*row, column), values(k, operand.strides[-len(row) - 1 :]))
            for start, operand in zip(block.operands, self.epilogue.operands, strict=True)
        ]

    def finish_row(self, k: Code, block: Block, row: Value, column: Value) -> None:
        """Applies the epilogue to a row's stored sums, from that column on."""
        starts = self.starts(k, block, k.unravel(row, values(k, self.result_rows)), column)
        sums = self.sums_at(k, block, row, column)
        self.epilogue.on_row(k, starts, sums, block.columns[1] - column)
