"""The engine `map`: elementwise work, with threads along the axis on which results lie."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.kernels.formula import Evaluation, Place
from onnxjit.compiler.kernels.gpu.threads import ThreadGrid, formula_lanes
from onnxjit.compiler.kernels.launch import Arguments, Launch, Strided, show, value
from onnxjit.compiler.kernels.loop_order import map_axes, operands_over
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Formula, Rows
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen


def apply(
    k: Code,
    formula: Formula,
    operands: Sequence[Strided],
    starts: Sequence[Value],
    column: Value,
    span: Span,
    result: Value | None = None,
) -> None:
    """Evaluates and stores one vector, which lies `column` along the last axis from `starts`."""

    def place(index: int) -> Place:
        operand = operands[index]
        start = operand.moved(k, starts[index], [column], len(operand.strides) - 1)
        return start, value(k, operand.strides[-1])

    Evaluation(k, formula, span, place, result=result).store(formula.stores)


@frozen()
class MapKernel:
    formula: Formula
    operands: tuple[Strided, ...]
    cells: ThreadGrid

    def write(self, k: Code) -> None:
        for line, cells in self.cells.lines(k):
            starts = [operand.at(k, line) for operand in self.operands]
            for column, span in cells:
                apply(k, self.formula, self.operands, starts, column, span)


def launch(problem: Rows, traits: Traits) -> Launch:
    args, body = Arguments(), problem.body
    axes = map_axes(body)
    lanes = formula_lanes(traits, body.formula, axes.sizes[-1], (s[-1] for s in axes.strides))
    cells, items = ThreadGrid.plan(args, traits, axes.sizes, lanes)
    kernel = MapKernel(body.formula, operands_over(args, body, axes), cells)
    return Launch("map", kernel, args, items, 0, show(body.shape), cells.group)
