"""The operands of a contraction as a kernel sees them. Matmul, convolution and attention use it."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from onnxjit.compiler.kernels.gpu.gemm.epilogue import Epilogue
from onnxjit.compiler.kernels.gpu.gemm.pipeline import CHUNK, STEP, Transfer
from onnxjit.compiler.kernels.gpu.gemm.tensor_cores import prepare
from onnxjit.compiler.kernels.gpu.gemm.tiling import Form
from onnxjit.compiler.kernels.launch import Arguments, Axes, Size, Strided, divides
from onnxjit.compiler.kernels.operands import Operands, batch_strides
from onnxjit.compiler.kernels.windows import KernelAxis, rows_and_depth
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import Array, Deferred, DType


@frozen()
class Gemm:
    """A contraction whose operands are staged. All of its tilings share this, and the weights."""

    form: Form
    architecture: int
    a: Strided
    a_transfer: Transfer
    axes: tuple[KernelAxis, ...]
    b: Strided
    """The right operand. Its last strides are along the taps, the depth and the columns."""
    b_transfer: Transfer
    is_across: bool
    """Whether the staged lines of `b` run across the columns, and not along the depth."""
    is_packed: bool
    """Whether `b` is constant, and has whole steps of depth and whole chunks of columns."""
    depth: Size
    """The contiguous terms under each tap."""
    taps: Size
    whole_steps: int
    """The depth is a multiple of so many steps: 2, 1, or 0 if the last may be partial."""
    epilogue: Epilogue

    @staticmethod
    def plan(
        args: Arguments, problem: Contraction, form: Form, architecture: int, batch: Axes
    ) -> Gemm:
        b, staged, (slides, depth) = problem.b, _staged(problem, form), rows_and_depth(problem)
        lanes, width = CHUNK // staged.itemsize, problem.body.shape[-1]
        moves = (problem.a.offset, depth, *batch.strides[0], *(slide.stride for slide in slides))
        a_transfer = transfer(problem.a.memory.dtype, staged, architecture, 1, 0, moves)
        packed, is_across = None, form is Form.FMA
        if isinstance(b, Access):
            down, across = b.strides[-2:]
            is_across |= staged.itemsize == 2 and across == 1 and down != 1
            lines = (across, down, width) if is_across else (down, across, depth)
            moves = (b.offset, *batch.strides[1], *lines[1:])
            b_transfer = transfer(b.memory.dtype, staged, architecture, *lines[:2], moves)
            within: Shape = (depth * down, down, across)
        else:
            taps, run, columns = _packed_shape(problem, form)
            size = math.prod(b.shape[: problem.batch_rank]) * taps * run * columns
            make = functools.partial(_pack, b, form, dims.static(depth), (taps, run, columns))
            packed = Deferred(b.dtype, size, make)
            b_transfer = transfer(b.dtype, staged, architecture)
            within = (run * columns, columns, 1) if is_across else (run, 1, taps * run)
        a, right, rows, strides = Operands.plan(args, problem, batch, packed)
        outer = right.strides[: len(batch.sizes)]
        step = lanes * STEP // CHUNK
        return Gemm(
            form=form,
            architecture=architecture,
            a=a,
            a_transfer=a_transfer,
            axes=tuple(KernelAxis.plan(args, slide) for slide in slides),
            b=replace(right, strides=(*outer, *map(args.simple, within))),
            b_transfer=b_transfer,
            is_across=is_across,
            is_packed=packed is not None,
            depth=args.size(depth),
            taps=args.simple(math.prod(slide.taps for slide in slides)),
            whole_steps=max((n for n in (1, 2) if divides(n * step, depth)), default=0),
            epilogue=Epilogue.plan(args, problem, rows, strides),
        )


def transfer(
    stored: DType,
    staged: DType,
    architecture: int,
    lane_stride: Dim = 1,
    line_stride: Dim = 0,
    moves: Shape = (),
) -> Transfer:
    """How to stage an operand. `moves` are all numbers that have to be whole chunks for its loads
    to be whole vectors."""
    lanes = CHUNK // staged.itemsize
    is_whole = lane_stride == 1 and all(divides(lanes, move) for move in moves)
    is_async = is_whole and stored == staged and architecture >= 80
    return Transfer(stored, staged, is_whole, is_async, lane_stride != 1 and line_stride == 1)


def staged_strides(problem: Contraction, form: Form) -> list[Shape]:
    """The strides along the batch axes of `a`, of `b` and then of the epilogue's operands."""
    size = 0 if isinstance(problem.b, Access) else math.prod(_packed_shape(problem, form))
    return batch_strides(problem, 1, size)


def steps_of(problem: Contraction, form: Form) -> Dim:
    """How many steps each sum takes."""
    slides, depth = rows_and_depth(problem)
    each = dims.ceil_div(depth, STEP // _staged(problem, form).itemsize)
    return math.prod(slide.taps for slide in slides) * each


def _staged(problem: Contraction, form: Form) -> DType:
    return problem.dtype if form is Form.FMA else problem.a.memory.dtype


def _packed_shape(problem: Contraction, form: Form) -> tuple[int, int, int]:
    """The taps, the padded depth and the padded columns of one batch's weights."""
    (slides, depth), size = rows_and_depth(problem), _staged(problem, form).itemsize
    run = dims.round_up(depth, STEP // size)
    columns = dims.round_up(problem.body.shape[-1], CHUNK // size if form is Form.FMA else 1)
    return math.prod(slide.taps for slide in slides), dims.static(run), dims.static(columns)


def _pack(b: Array, form: Form, depth: int, shape: tuple[int, int, int]) -> Array:
    """Packs weights as `[batch, taps, depth, columns]`. Tensor cores get the columns first."""
    taps, run, columns = shape
    b = b.reshape(-1, taps, depth, b.shape[-1])
    if (run, columns) != b.shape[2:]:
        b = np.pad(b, [(0, 0), (0, 0), (0, run - depth), (0, columns - b.shape[-1])])
    return b if form is Form.FMA else prepare(np.ascontiguousarray(np.moveaxis(b, -1, 1)), form)
