"""A contraction as a kernel sees it, for one tiling. Matmul, convolution and attention use it."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.kernels.gpu.panels import Panels, height_of, terms_of
from onnxjit.compiler.kernels.gpu.tiling import Tiling
from onnxjit.compiler.kernels.gpu.warps import WarpTiling
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Axes,
    Size,
    Strided,
    divides,
)
from onnxjit.compiler.kernels.operands import Operands, pack_constant, packed_size
from onnxjit.compiler.kernels.windows import KernelAxis, rows_and_depth
from onnxjit.compiler.problems import Access, Buffer, Contraction, Formula
from onnxjit.plan import dims
from onnxjit.plan.records import Array, Deferred, DType

AnyTiling = Tiling | WarpTiling


@dataclass(frozen=True)
class Gemm:
    """The operands, sizes and epilogue of a GEMM, for one tiling."""

    tiling: AnyTiling
    dtype: DType
    """The element type of `a`."""
    a: Strided
    a_aligned: bool
    axes: tuple[KernelAxis, ...]
    zeros: Strided | None
    """A row of zeros, which threads read for padding when they do not stage their operands."""
    b: Strided
    """The right operand. Its last strides are along the depth and the columns."""
    packed: bool
    """Whether `b` is in panels as wide as the tile, each contiguous and with room for all."""
    formula: Formula
    operands: tuple[Strided, ...]
    result_rows: tuple[Size, ...]
    """The row axes as the epilogue's operands see them."""
    height: Size
    width: Size
    depth: Size
    taps: Size
    ragged_width: bool
    ragged_depth: bool

    @staticmethod
    def plan(args: Arguments, tiling: AnyTiling, problem: Contraction, batch: Axes) -> Gemm:
        body, b, dtype = problem.body, problem.b, problem.a.memory.dtype
        if isinstance(tiling, WarpTiling):
            tiling = dataclasses.replace(tiling, dtype=dtype)
        slides, depth = rows_and_depth(problem)
        panels = None
        if not isinstance(b, Access):
            make = functools.partial(_panels, b, problem.batch_rank, tiling)
            panels = Deferred(b.dtype, packed_size(b, tiling.width), make)
        a, right, rows, strides = Operands.plan(args, problem, batch, panels)
        if panels:
            within: tuple[Size, Size] = (tiling.width, 1)
            if isinstance(tiling, WarpTiling):  # each column is contiguous
                within = (1, args.size(terms_of(problem)))
            right = dataclasses.replace(right, strides=(*right.strides, *within))
        zeros = None
        if not tiling.staged and any(slide.limit is not None for slide in slides):
            blank = np.zeros(dims.static(depth), dtype)
            zeros = args.strided(Access(Buffer(dtype, blank.size, blank), 0, ()), ())
        moves = (problem.a.offset, *batch.strides[0], *(slide.stride for slide in slides))
        return Gemm(
            tiling=tiling,
            dtype=dtype,
            a=a,
            a_aligned=all(divides(tiling.lanes, move) for move in moves),
            axes=tuple(KernelAxis.plan(args, slide) for slide in slides),
            zeros=zeros,
            b=right,
            packed=isinstance(b, Panels | np.ndarray),
            formula=body.formula,
            operands=tuple(map(args.strided, body.operands, strides)),
            result_rows=tuple(map(args.size, rows)),
            height=args.size(height_of(problem)),
            width=args.size(body.shape[-1]),
            depth=args.size(depth),
            taps=args.simple(math.prod(slide.taps for slide in slides)),
            ragged_width=not divides(tiling.width, body.shape[-1]),
            ragged_depth=not divides(tiling.staged or 1, depth),
        )


def _panels(b: Array, batch_rank: int, tiling: Tiling | WarpTiling) -> Array:
    panels = pack_constant(b, batch_rank, tiling.width)
    return np.moveaxis(panels, -1, batch_rank + 1) if isinstance(tiling, WarpTiling) else panels
