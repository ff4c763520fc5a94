"""Copies the short runs under a window end to end, as im2col does, for one block of rows.

A micro-kernel with scaled chunks then has one long chunk in place of several short ones.
"""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.launch import Arguments, Local, Size, value
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.kernels.windows import RowTable
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim


@frozen()
class JoinedRows:
    table: RowTable
    """Where each tap's run lies."""
    memory: Local
    pitch: Size
    taps: Size
    run: int
    lanes: int

    @staticmethod
    def plan(args: Arguments, shape: Geometry, height: Dim, lanes: int) -> JoinedRows:
        taps, depth = shape.joined_taps, dims.static(shape.depth)
        pitch = dims.round_up(depth, lanes) + lanes  # the last vector of a run is stored whole
        table = RowTable.plan(args, shape.rows, height, taps)
        memory = args.local(height * pitch, shape.problem.a.memory.dtype)
        return JoinedRows(table, memory, args.size(pitch), args.size(taps), depth // taps, lanes)

    @routine
    def copy(self, k: Code, height: Value, entries: Value) -> None:
        """Copies the rows that the table has, and stores the address of each in `entries`."""
        for row in k.range(0, height):
            start = self.memory.pointer(k) + row * value(k, self.pitch)
            (entries + row).store(start.address())
            for tap in k.range(0, value(k, self.taps)):
                source = self.table.rows(k, tap, row, 1)[0].pointer(start.dtype)
                for at in range(0, self.run, self.lanes):
                    left = k.const(self.run - at) if self.run - at < self.lanes else None
                    x = (source + at).load(Span(self.lanes, left))
                    (start + (tap * self.run + at)).store(x)
