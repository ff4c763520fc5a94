"""The products of Winograd's kernel, between its two transforms."""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Panel, Tile, opaque
from onnxjit.compiler.kernels.launch import Local, Size, Strided, value, values
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.frozen import frozen


@frozen()
class Planes:
    """Scratch memory with a row for each patch, in a plane for each point."""

    start: Local
    pitch: Size
    plane: Size

    def at(self, k: Code, point: Value | int, patch: Value) -> Value:
        offset = value(k, self.plane) * point + patch * value(k, self.pitch)
        return self.start.pointer(k) + offset


@frozen()
class Products:
    """Multiplies the patches of each point by its weights, for a strip of a few panels."""

    tile: MicroKernel
    packer: RowPacker | None
    """It holds the patches of one point."""
    inputs: Planes
    results: Planes
    weights: Strided
    """The transformed weights, as `[groups, panels, factors, chunks]`. Any tables end a group."""
    factors: Strided
    """For each point, its place within a panel's weights, and last the next panel's."""
    points: Size
    channels: Size
    filters: Size
    ragged_chunks: bool

    @routine
    def multiply(self, k: Code, group: Value, count: Value, left: Value, right: Value) -> None:
        tile, form, factors = self.tile, self.tile.panel_format, self.factors.at(k)
        assert form
        points, channels, filters = values(k, (self.points, self.channels, self.filters))
        chunks, stride = (channels + (form.step - 1)) // form.step, (factors + points).load()

        def panel_at(column: Value, point: Value | int) -> Value:
            number = column // tile.columns * stride + (factors + point).load()
            return self.weights.at(k, [group]) + number * chunks * form.size

        tiles = (count + (tile.rows - 1)) // tile.rows
        for point in k.range(0, points):
            if self.packer:
                tables = panel_at(filters + (tile.columns - 1), 0)
                self._pack(k, point, count, tables + (factors + point).load() * chunks * form.table)
            for column in k.range(left, right, tile.columns) if self.packer else [left]:
                start, beside = panel_at(column, point), column + tile.columns
                upcoming = panel_at(left, point + 1)
                if self.packer:
                    upcoming = (beside < right).select(panel_at(beside, point), upcoming)
                ahead = tile.prefetcher(k, start, upcoming, tiles)
                panel = Panel(opaque(start), channels, ahead=ahead)
                self._sweep(k, panel, point, count, column - left if self.packer else 0)

    def _pack(self, k: Code, point: Value, count: Value, tables: Value) -> None:
        assert self.packer
        for row in k.range(0, count):
            source, channels = self.inputs.at(k, point, row), value(k, self.channels)
            self.packer.pack(k, row, source, channels, 0, self.ragged_chunks, tables)

    def _sweep(self, k: Code, panel: Panel, point: Value, count: Value, column: Index) -> None:
        tile, pitch = self.tile, value(k, self.results.pitch)
        for row, height in tile.cover(k, k.const(0), count, finely=True):
            if self.packer:
                rows = self.packer.rows(k, row, height)
            else:
                rows = [opaque(self.inputs.at(k, point, row + i)) for i in range(height)]
            corner, sums = self.results.at(k, point, row) + column, tile.zeros(k, height)
            tile.accumulate(k, one := Tile(panel, rows, sums, corner, pitch, row, count))
            tile.store(one)
