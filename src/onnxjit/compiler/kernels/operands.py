"""The operands of a GEMM for CPU and GPU kernels: their strides, and constant weights in panels."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.kernels.launch import Arguments, Axes, Strided, merge_axes
from onnxjit.compiler.problems import Access, Buffer, Contraction
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import Array, Deferred


def pack_constant(b: Array, batch_rank: int, columns: int, group: int = 1) -> Array:
    """Packs `[*batch, *depth, n]` as `[*batch, panels, *depth, columns]`, padded with zeros.

    With groups, the result is `[*batch, panels, depth / group, columns, group]`.
    """
    spare = -b.shape[-1] % columns
    if spare:
        b = np.pad(b, [(0, 0)] * (b.ndim - 1) + [(0, spare)])
    if group > 1:
        b = b.reshape(*b.shape[:batch_rank], -1, group, b.shape[-1] // columns, columns)
        return np.moveaxis(b, (-2, -3), (batch_rank, -1))
    return np.moveaxis(b.reshape(*b.shape[:-1], -1, columns), -2, batch_rank)


def packed_size(b: Array, columns: int) -> int:
    return int(math.prod(b.shape[:-1]) * (b.shape[-1] + -b.shape[-1] % columns))


def batch_strides(problem: Contraction, panel_width: int, packed: Dim = 0) -> list[Shape]:
    """The strides along the batch axes of `a`, of `b` and then of the epilogue's operands.

    `packed` is the size of one batch's weights, if they are not in plain panels.
    """
    b, rank = problem.b, problem.batch_rank
    if not isinstance(b, Access):
        size = packed or math.prod(b.shape[rank:-1]) * dims.round_up(b.shape[-1], panel_width)
        b = Access(None, 0, tuple(size * math.prod(b.shape[i + 1 : rank]) for i in range(rank)))
    return [access.strides[:rank] for access in (problem.a, b, *problem.body.operands)]


class Operands(NamedTuple):
    """The two operands of a GEMM, and the strides of those of its epilogue."""

    a: Strided
    b: Strided
    """The right operand.

    Unless it is packed, its last strides are along the depth and the columns.
    """
    result_rows: Shape
    """The sizes of the result's row axes, merged as far as the epilogue's operands allow."""
    epilogue_strides: list[Shape]
    """For each operand of the epilogue, its strides along the batch, the rows and the columns."""

    @staticmethod
    def plan(
        args: Arguments, problem: Contraction, batch: Axes, packed: Deferred | None
    ) -> Operands:
        """Passes `a` and `b` to the kernel. `packed` holds the panels of a constant `b`."""
        body, b, (on_a, on_b, *on_operands) = problem.body, problem.b, batch.strides
        if isinstance(b, Access):
            right = args.strided(b, (*on_b, *b.strides[-2:]))
        else:
            assert packed
            right = args.strided(Access(Buffer(packed.dtype, packed.size, packed), 0, ()), on_b)
        every = [access.strides for access in body.operands]
        rows = merge_axes(body.shape, every, range(problem.batch_rank, len(body.shape) - 1), True)
        parts = zip(on_operands, rows.strides, every, strict=True)
        strides = [(*outer, *within, whole[-1]) for outer, within, whole in parts]
        return Operands(args.strided(problem.a, on_a), right, rows.sizes, strides)
