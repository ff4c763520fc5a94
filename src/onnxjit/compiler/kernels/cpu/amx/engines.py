"""The engines whose names start with `amx_`, and the rules for when they pay."""

from __future__ import annotations

import dataclasses
import functools
import math

from onnxjit.compiler.kernels.cpu import costs
from onnxjit.compiler.kernels.cpu.amx import block_dots
from onnxjit.compiler.kernels.cpu.amx.blocking import SIDE, TileBlocking, objection
from onnxjit.compiler.kernels.cpu.amx.gemm import TileGemm
from onnxjit.compiler.kernels.cpu.amx.unit import ROW_BYTES
from onnxjit.compiler.kernels.cpu.chains import attention, projections
from onnxjit.compiler.kernels.cpu.gemm.contraction import launch_blocks
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.problems import Attention, Contraction, Projections
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

_ROWS_KB = (512, 256, 1024)
"""A block's packed rows, which stay in the second-level cache while the panels pass."""

_FEWEST_ROWS, _MOST_ROWS = 128, 256
_MOST_COLUMNS = 512

_WORTHWHILE = 0.85

_FEWEST_SPLITS, _NARROW = 4, 256
"""A producer splits the numbers that a convolution would split so many times, if that has no more
than so many columns. Beside the products of a wider one, splitting takes no time."""

_FEWEST_BLOCK_ROWS = 8
"""Half a tile of rows pays for unpacking block-quantized weights."""


def _block_size(blocking: TileBlocking, knobs: Knobs, batches: Dim) -> tuple[Dim, Dim]:
    """Each block of rows fetches the weights again, and each block of columns packs the rows."""
    row_bytes = blocking.chunks * blocking.parts.a * ROW_BYTES
    tallest = minimum(maximum(knobs["rows_kb"] * 1024 // row_bytes, _FEWEST_ROWS), _MOST_ROWS)
    tall = round_up(ceil_div(blocking.height, ceil_div(blocking.height, tallest)), SIDE)
    down, panels = ceil_div(blocking.height, tall), ceil_div(blocking.width, SIDE)
    wanted = ceil_div(knobs["items_per_thread"] * THREADS, batches * down)
    across = maximum(ceil_div(panels, _MOST_COLUMNS // SIDE), wanted)
    return tall, ceil_div(panels, across) * SIDE


def _options(problem: Contraction, target: Target) -> Options:
    return {"rows_kb": _ROWS_KB, "items_per_thread": (2, 1, 4, 8)}


def _launch(problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    blocking, name = TileBlocking.of(problem, target), "conv" if problem.windows else "matmul"
    size = functools.partial(_block_size, blocking, knobs)
    return launch_blocks(f"amx_{name}", blocking, target, size, TileGemm.plan)


def pays(target: Target, *problems: Contraction) -> bool:
    tiles = sum(TileBlocking.of(problem, target).cycles() for problem in problems)
    return tiles < _WORTHWHILE * sum(costs.vector_cycles(problem, target) for problem in problems)


def gains_from_pairs(problem: Contraction, target: Target) -> bool:
    if not (target.matrix_unit and problem.windows) or objection(problem, target):
        return False
    sliding, width = problem.windows.sliding, dims.hint(problem.body.shape[-1])
    splits = math.prod(sliding.taps) / math.prod(sliding.strides)
    is_split = TileBlocking.of(problem, target).parts.a == 2
    return splits >= _FEWEST_SPLITS and width <= _NARROW and is_split


def _attention_objection(problem: Attention, target: Target) -> str:
    return objection(problem.scores, target) or objection(problem.mix, target)


def _has_rows_for_tiles(problem: Contraction | Projections, target: Target) -> bool:
    rows = dims.product(projections.joined(problem).products[0].body.shape[:-1])
    return dims.bounds(rows)[1] >= _FEWEST_BLOCK_ROWS


_BLOCKS = projections.BLOCKS._replace(
    name="amx_block_matmul", blocking_of=block_dots.blocking_of, plan=block_dots.TileDots.plan
)
BLOCK_MATMUL = dataclasses.replace(_BLOCKS.engine(), pays=_has_rows_for_tiles)
MATMUL, CONV = (
    Engine(name, _launch, _options, objection, lambda problem, target: pays(target, problem))
    for name in ("amx_matmul", "amx_conv")
)
ATTENTION = Engine(
    "amx_attention",
    functools.partial(attention.launch, "amx_attention", TileBlocking.of, TileGemm.plan),
    attention.options,
    _attention_objection,
    lambda problem, target: pays(target, problem.scores, problem.mix),
)
