"""If, Loop and Scan. What cannot be lowered in place becomes a task that runs its bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx import GraphProto

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axis
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import RunsBodies, Unsupported
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.repeat import LoopEnd, LoopVariable
from onnxjit.plan.dims import product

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
    now, items = (
        [g.emit(LoopVariable(side is sliced), x) for x in side] for side in (states, sliced)
    )
    g.in_loop = True
    try:
        results = list(step(now, items))
    finally:
        g.in_loop = False
    if any((x.rank, x.dtype) != (y.rank, y.dtype) for x, y in zip(now, results, strict=False)):
        raise Unsupported("its state changes in rank or type")
    results[: len(now)] = (y.conform(x.shape) for x, y in zip(now, results, strict=False))
    types = [(x.shape, x.dtype) for x in now] + [
        ((count, *y.shape), y.dtype) for y in results[len(now) :]
    ]
    if count == 0:
        return [*states, *(g.full(shape, 0, dtype) for shape, dtype in types[len(now) :])]
    ends = g.emit(LoopEnd(count, len(now), len(items)), *now, *items, *results)
    return [g.emit(p.Result(*type, index), ends) for index, type in enumerate(types)]


@operator("If", widens=False)
def if_(
    g: Builder, condition: Tensor, then_branch: GraphProto, else_branch: GraphProto
) -> list[Tensor]:
    """A condition on shapes, or on inputs that are switches, picks a variant of the plan."""
    assert g.inline
    sources = g.known.sources(condition.node)
    if not all(
        isinstance(x.op, p.Input) and x.dtype.kind in "biu" and product(x.shape) == 1
        for x in sources
    ):
        raise RunsBodies
    (choice,) = g.sizes(condition.scalar().cast(I64) + 1)  # never 0, which would be fixed apart
    return g.inline(then_branch if g.assume.fix(choice) == 2 else else_branch, [])


@operator("Loop", widens=False)
def loop(g: Builder, *inputs: Tensor | None, body: GraphProto) -> list[Tensor]:
    raise RunsBodies


@operator("Scan", widens=False)
def scan(
    g: Builder,
    *inputs: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    inline = g.inline
    assert inline
    if g.opset < 9:
        raise RunsBodies
    if not 0 < num_scan_inputs <= len(inputs):
        raise TypeError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states, sliced = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for i, x in enumerate(sliced):
        x = x.move(normal_axis(scan_input_axes[i] if scan_input_axes else 0, x.rank), 0)
        sliced[i] = x.flip(0) if scan_input_directions and scan_input_directions[i] else x
    try:
        results = repeat(g, states, sliced, lambda now, items: inline(body, [*now, *items]))
    except Unsupported:
        raise RunsBodies from None
    for i, y in enumerate(results[len(states) :]):
        y = y.flip(0) if scan_output_directions and scan_output_directions[i] else y
        results[len(states) + i] = y.move(
            0, normal_axis(scan_output_axes[i] if scan_output_axes else 0, y.rank)
        )
    return results
