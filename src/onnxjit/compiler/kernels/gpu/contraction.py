"""The engines `matmul` and `conv`, with or without tensor cores: a work-group for each tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxjit.compiler.kernels.gpu import tiling, warps
from onnxjit.compiler.kernels.gpu.gemm import AnyTiling, Gemm
from onnxjit.compiler.kernels.gpu.panels import height_of, terms_of
from onnxjit.compiler.kernels.gpu.thread_tile import ThreadTile
from onnxjit.compiler.kernels.gpu.warp_tile import WarpTile
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, merge_axes, show, value, values
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Contraction
from onnxjit.devices.base import Traits
from onnxjit.plan import dims

_BAND = 16
"""Work-groups go down this many tiles and then across, so that those which run together share their
rows and columns in the cache."""


def multiply(k: Code, product: Gemm, batch: Sequence[Value], top: Value, left: Value) -> None:
    kind = WarpTile if isinstance(product.tiling, warps.WarpTiling) else ThreadTile
    kind(k, product, batch, top, left).write()


@dataclass(frozen=True)
class ContractionKernel:
    product: Gemm
    batch: tuple[Size, ...]
    down: Size
    across: Size

    def write(self, k: Code) -> None:
        down, across, tile = value(k, self.down), value(k, self.across), self.product.tiling
        *batch, item = k.unravel(k.group(), [*values(k, self.batch), down * across])
        first = item // (across * _BAND) * _BAND
        column, row = k.unravel(item - first * across, [across, (down - first).min(_BAND)])
        multiply(k, self.product, batch, (first + row) * tile.height, column * tile.width)


def tilings(problem: Contraction, traits: Traits, tensor: bool) -> Mapping[str, AnyTiling]:
    shape, dtype = problem.body.shape, problem.dtype
    batches = dims.product(shape[: problem.batch_rank])
    if tensor:
        return tiling.named(warps.ranked(traits, batches, height_of(problem), shape[-1]))
    return tiling.named(tiling.ranked(traits, dtype, batches, height_of(problem), shape[-1]))


def launch(problem: Contraction, tile: AnyTiling) -> Launch:
    args, shape, rank = Arguments(), problem.body.shape, problem.batch_rank
    batches, height, width = dims.product(shape[:rank]), height_of(problem), shape[-1]
    batch = merge_axes(shape, batch_strides(problem, tile.width), range(rank))
    down, across = dims.ceil_div(height, tile.height), dims.ceil_div(width, tile.width)
    kernel = ContractionKernel(
        Gemm.plan(args, tile, problem, batch),
        tuple(map(args.size, batch.sizes)),
        args.size(down),
        args.size(across),
    )
    detail = (*show((*batch.sizes, height, terms_of(problem), width)), f", tile {tile}")
    flops = 2 * dims.product(shape) * terms_of(problem)
    return Launch(
        "conv" if problem.windows else "matmul",
        kernel,
        args,
        batches * down * across,
        flops,
        detail,
        tile.group,
    )
