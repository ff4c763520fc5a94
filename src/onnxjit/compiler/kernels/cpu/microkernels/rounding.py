"""The micro-kernel of `half_attention`, which has both operands rounded to bfloat16 as they are
packed.

Neither operand is a constant, and the scores never leave the kernel, so no producer can do that.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import BF16, F32, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing, Use
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile, best_tiles
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims

_CHUNK = 32
"""It is whole rounds, so the inner loop may run on into the zeros that fill the last chunk."""

_FEWEST_ROWS, _SHALLOWEST = 16, 16
"""With less than this, packing takes longer than the products."""


class RoundingTile(RegisterTile):
    prefix, uses = "half_", Use.ATTENTION
    slice_kb, packs_rows, fuses_epilogue = (), True, False

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if problem.a.memory.dtype != F32:
            return "it takes float32"
        if Format.BFLOAT16 not in problem.formats:
            return "the precision does not allow bfloat16"
        return "" if target.multiplies_bfloat16 else "the processor has no bfloat16 products"

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        rows, depth = dims.hint(shapes[0].problem.body.shape[-2]), dims.hint(shapes[0].depth)
        # On x86, int16 has a tenth of the error at nearly the same speed.
        return rows >= _FEWEST_ROWS and depth >= _SHALLOWEST and not target.is_x86

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> RoundingTile:
        tiles = best_tiles(target, BF16, BF16, (shape.height, shape.depth, shape.width))
        return cls(**vars(next(iter(tiles.values()))))

    @property
    def row_format(self) -> Packing:
        return Packing(U16, _CHUNK, _CHUNK)

    @property
    def panel_format(self) -> Packing:
        """A chunk is `[pairs of depth, columns, 2]`."""
        return Packing(U16, _CHUNK, _CHUNK * self.columns)

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        to.store(in_bfloat16(source.load(span)))

    def pack_columns(
        self, k: Code, to: Value, staged: Value, depth: Value, table: Value | None
    ) -> None:
        for line in k.range(0, _CHUNK, 2):
            for first in range(0, self.columns, self.lanes):
                lines = (staged + ((line + n) * self.columns + first) for n in (0, 1))
                even, odd = (in_bfloat16(x.load(Span(self.lanes))).to(U32) for x in lines)
                (to + (line * self.columns + 2 * first)).pointer(U32).store(even | odd << 16)


def in_bfloat16(x: Value) -> Value:
    """The bits of the nearest bfloat16."""
    return x.round_bfloat16() if "round_bfloat16" in x.function.builtins else cast(x, F32, BF16)
