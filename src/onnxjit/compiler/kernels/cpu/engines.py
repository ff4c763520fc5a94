"""The engines of the CPU."""

from __future__ import annotations

import dataclasses
import functools

from onnxjit.compiler.formats import Format
from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.graph.paged import PagedAttention
from onnxjit.compiler.graph.serial import (
    CountNonZero,
    Eliminate,
    NonZero,
    Scatter,
    Serial,
    Sort,
    Suppress,
    Survivors,
)
from onnxjit.compiler.graph.slotted import CausalConv, Recurrence
from onnxjit.compiler.kernels import elimination, forest, suppression
from onnxjit.compiler.kernels.cpu import elementwise, grouped, native, products, stencil
from onnxjit.compiler.kernels.cpu.chains import by_columns, by_rows
from onnxjit.compiler.kernels.cpu.gemm import blocking, cache_products, contraction, indexed
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.cpu.microkernels.catalog import serving
from onnxjit.compiler.kernels.cpu.paged import engine as paged
from onnxjit.compiler.kernels.cpu.planar import engine as planar
from onnxjit.compiler.kernels.cpu.reductions.engine import ROWS
from onnxjit.compiler.kernels.cpu.serial import nonzero, scatter, sort, suppress
from onnxjit.compiler.kernels.cpu.slotted import conv, recurrence
from onnxjit.compiler.kernels.cpu.winograd import engine as winograd
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.problems import (
    Chain,
    Contraction,
    NativeCall,
    Problem,
    Rows,
    SerialWork,
    Stencil,
)
from onnxjit.compiler.target import Target


def _forest(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    return forest.launch(problem, target.lanes(problem.output.access.memory.dtype), **knobs)


def _eliminate(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    return elimination.launch(problem, target.lanes(problem.output.access.memory.dtype))


_WALKS = {"walks": (8, 4, 16), "rows_per_item": (64, 16, 256)}
"""The knobs of a forest. x86 has registers for eight walks at once."""

_SERIAL: dict[type[Serial], Engine] = {
    Scatter: scatter.ENGINE,
    Sort: sort.ENGINE,
    Suppress: suppress.ENGINE,
    Survivors: Engine("nonzero", lambda x, *_: suppression.survivors(x)),
    CountNonZero: nonzero.ENGINE,
    NonZero: nonzero.ENGINE,
    Eliminate: Engine("eliminate", _eliminate),
    PagedAttention: paged.ENGINE,
    CausalConv: conv.ENGINE,
    Recurrence: recurrence.ENGINE,
    Forest: Engine("forest", _forest, lambda *_: _WALKS),
}


def _direct(kinds: list[type[MicroKernel]], noun: str) -> list[Engine]:
    return [products.engine(x, noun, contraction.launch, contraction.options) for x in kinds]


def _joined(use: Use) -> list[Engine]:
    return [products.engine(kind, "matmul", by_columns.launch) for kind in serving(use)]


def engines_for(problem: Problem, target: Target) -> list[Engine]:
    match problem:
        case Rows():
            engines = [ROWS if problem.reduced else elementwise.MAP]
        case SerialWork():
            engines = [_SERIAL[type(problem.op)]]
        case NativeCall():
            engines = [native.ENGINE]
        case Contraction() if problem.picks:
            kinds = *serving(Use.PROJECTION), *serving(Use.PICKS)
            engines = [
                products.engine(x, "matmul", indexed.launch, blocking.options) for x in kinds
            ]
        case Contraction(takes_pairs=True):
            engines = _direct(products.wanting(Format.BFLOAT16_PAIR, problem, target), "conv")
        case Contraction(along_lines=True):
            others = engines_for(dataclasses.replace(problem, along_lines=False), target)
            engines = [planar.ENGINE, *map(planar.after_copies, others)]
        case Contraction() if problem.windows:
            *others, plain = _direct(serving(Use.CONV), "conv")
            engines = [grouped.ENGINE, *others, *map(winograd.engine, serving(Use.WINOGRAD)), plain]
        case Contraction():
            engines = [*_joined(Use.PROJECTION), cache_products.KEYS, cache_products.VALUES]
            engines += _direct(serving(Use.MATMUL), "matmul")
        case Stencil():
            engines = [stencil.DEPTHWISE if problem.weights else stencil.POOL]
        case Chain() if by_columns.takes(problem, target):
            engines = _joined(Use.PROJECTIONS)
        case Chain() if by_rows.name_of(problem) == "attention":
            given = "attention", by_rows.launch, by_rows.options
            engines = [products.engine(kind, *given) for kind in serving(Use.ATTENTION)]
        case Chain():
            name = by_rows.name_of(problem)
            launch = functools.partial(by_rows.launch, name, None)
            engines = [Engine(name, launch, functools.partial(by_rows.options, None))]
    return engines
