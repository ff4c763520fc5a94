"""The engines of the CPU."""

from __future__ import annotations

from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.graph.serial import CountNonZero, NonZero, Scatter, Serial, Sort, Suppress
from onnxjit.compiler.kernels import forest, nonzero, serial
from onnxjit.compiler.kernels.cpu import elementwise, grouped, native, rounding_gemm, stencil
from onnxjit.compiler.kernels.cpu.amx import engines as amx
from onnxjit.compiler.kernels.cpu.chains import attention, band, projections
from onnxjit.compiler.kernels.cpu.gemm import cache_products, contraction
from onnxjit.compiler.kernels.cpu.winograd import engine as winograd
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.problems import (
    Attention,
    Band,
    Contraction,
    NativeCall,
    Problem,
    Projections,
    Rows,
    SerialWork,
    Stencil,
)
from onnxjit.compiler.target import Target


def _lanes(problem: SerialWork, target: Target) -> Options:
    lanes = target.lanes(problem.inputs[0].access.memory.dtype)
    return {"lanes": (lanes, 2 * lanes)}


def _scatter(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    return serial.scatter(problem, lambda *_: knobs["lanes"])


def _forest(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    return forest.launch(problem, target.lanes(problem.output.access.memory.dtype), **knobs)


_WALKS = {"walks": (8, 4, 16), "rows_per_item": (64, 16, 256)}
"""The knobs of a forest. x86 has registers for eight walks at once."""

_NONZERO = Engine("nonzero", lambda x, *_: nonzero.launch(x))
_SERIAL: dict[type[Serial], Engine] = {
    Scatter: Engine("scatter", _scatter, _lanes),
    Sort: Engine("sort", lambda x, *_: serial.sort(x)),
    Suppress: Engine("suppress", lambda x, _, knobs: serial.suppress(x, **knobs), _lanes),
    CountNonZero: _NONZERO,
    NonZero: _NONZERO,
    Forest: Engine("forest", _forest, lambda *_: _WALKS),
}


def engines_for(problem: Problem, target: Target) -> list[Engine]:
    blocks = [*[amx.BLOCK_MATMUL] * bool(target.matrix_unit), projections.BLOCK_MATMUL]
    match problem:
        case Rows():
            engines = [elementwise.ROWS if problem.reduced else elementwise.MAP]
        case SerialWork():
            engines = [_SERIAL[type(problem.op)]]
        case NativeCall():
            engines = [native.ENGINE]
        case Contraction(takes_pairs=True):
            engines = [amx.CONV]
        case Contraction() if problem.windows:
            engines = [grouped.ENGINE, winograd.ENGINE, contraction.CONV]
            engines[:0] = [amx.CONV] * bool(target.matrix_unit)
        case Contraction():
            engines = [*blocks, cache_products.KEYS, cache_products.VALUES]
            engines += [*[amx.MATMUL] * bool(target.matrix_unit), contraction.MATMUL]
        case Stencil():
            engines = [stencil.DEPTHWISE if problem.weights else stencil.POOL]
        case Projections():
            engines = [*blocks, projections.JOINED_MATMUL]
        case Band():
            engines = [band.ENGINE]
        case Attention():
            engines = [rounding_gemm.ENGINE, attention.ENGINE]
            engines[:0] = [amx.ATTENTION] * bool(target.matrix_unit)
    return engines
