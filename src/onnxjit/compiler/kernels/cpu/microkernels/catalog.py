"""The micro-kernels of the CPU. One that is listed here gets an engine for each of its uses."""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu.microkernels.amx.block_dots import TileDots
from onnxjit.compiler.kernels.cpu.microkernels.amx.products import TileProducts
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.cpu.microkernels.block_dots import BlockDots
from onnxjit.compiler.kernels.cpu.microkernels.block_floats import BlockFloats
from onnxjit.compiler.kernels.cpu.microkernels.few_rows import StreamingShorts, StreamingTile
from onnxjit.compiler.kernels.cpu.microkernels.geometry import geometry
from onnxjit.compiler.kernels.cpu.microkernels.rounding import RoundingTile
from onnxjit.compiler.kernels.cpu.microkernels.scaled.computed import ComputedShorts
from onnxjit.compiler.kernels.cpu.microkernels.scaled.paired import PairedTile
from onnxjit.compiler.kernels.cpu.microkernels.scaled.shorts import ShortTile
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target

MICRO_KERNELS: tuple[type[MicroKernel], ...] = (
    TileDots,
    BlockDots,
    BlockFloats,
    TileProducts,
    ComputedShorts,
    RoundingTile,
    StreamingShorts,
    ShortTile,
    PairedTile,
    StreamingTile,
    RegisterTile,
)
"""The first one that takes a product and pays is the likely best. The last takes them all."""


def serving(use: Use) -> list[type[MicroKernel]]:
    return [kind for kind in MICRO_KERNELS if use in kind.uses]


def best(use: Use, problem: Contraction, target: Target) -> type[MicroKernel] | None:
    able = (kind for kind in serving(use) if not kind.objection(problem, target))
    return next((kind for kind in able if kind.pays([geometry(problem)], target, 1)), None)
