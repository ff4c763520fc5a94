"""Lowers a loop whose count and shapes are known before it starts, which makes it one task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.repeat import LoopEnd, LoopVariable

Step: TypeAlias = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]
"""A loop's body. It maps the states and this round's slices to the next states and the outputs."""


def repeat(
    g: Builder, states: Sequence[Tensor], sliced: Sequence[Tensor], step: Step
) -> list[Tensor]:
    """Runs a step for each slice of the first axis.

    Returns the last states and the stacked outputs.
    """
    if g.in_loop:
        raise Unsupported("it lies in a loop")
    count = sliced[0].shape[0]
    sliced = [x.conform((count, *x.shape[1:])) for x in sliced]
    now = [g.emit(LoopVariable(sliced=False), x) for x in states]
    items = [g.emit(LoopVariable(sliced=True), x) for x in sliced]
    g.in_loop = True
    try:
        results = list(step(now, items))
    finally:
        g.in_loop = False
    if any((x.rank, x.dtype) != (y.rank, y.dtype) for x, y in zip(now, results, strict=False)):
        raise Unsupported("its state changes in rank or type")
    results[: len(now)] = (y.conform(x.shape) for x, y in zip(now, results, strict=False))
    types = [(x.shape, x.dtype) for x in now]
    types += [((count, *y.shape), y.dtype) for y in results[len(now) :]]
    if count == 0:
        return [*states, *(g.full(shape, 0, dtype) for shape, dtype in types[len(now) :])]
    ends = g.emit(LoopEnd(count, len(now), len(items)), *now, *items, *results)
    return [g.emit(p.Result(*type, index), ends) for index, type in enumerate(types)]
