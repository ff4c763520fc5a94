"""Has the producers of a contraction's operands write them in 16 bits, where its engine wants that.

They are rounded if the precision allows it, or on tensor cores if the model declares such a type.
Otherwise they must have been widened from it, and then only the order of the sum changes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.compiler.dtypes import BF16, F32, HALVES
from onnxjit.compiler.formats import Format
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.kernels.cpu.formats import wants_bfloat16
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.compiler.problems import Access, Body, Buffer, Contraction, Formula, Windows
from onnxjit.compiler.target import Target
from onnxjit.compiler.walk import postorder
from onnxjit.devices.base import Traits
from onnxjit.plan import dims
from onnxjit.plan.records import Array, DType

_MOVES = (*p.VIEWS, p.Pad, p.Concat)


def narrow_operands(
    graph: PrimitiveGraph, formats: frozenset[Format], target_of: Callable[[Node], Target | Traits]
) -> PrimitiveGraph:
    return rewrite(graph, [((p.MatMul, p.Conv), functools.partial(_narrow, formats, target_of))])


def _on_tensor_cores(
    node: Node, sources: Sequence[Node], formats: frozenset[Format], traits: Traits
) -> DType | None:
    offered = [half for half in HALVES if half.name in traits.tensor_types]
    for half in offered:
        may_fit = Format.FITTING_HALF in formats
        if half == node.origin.half or (may_fit and all(_holds(half, x) for x in sources)):
            return half
    return BF16 if Format.BFLOAT16 in formats and BF16 in offered else None


def _on_cpu(node: Node, formats: frozenset[Format], target: Target) -> DType | None:
    if Format.BFLOAT16 not in formats or type(weights := node.inputs[1].op) is not p.Constant:
        return None
    return BF16 if wants_bfloat16(_likely_problem(node, weights.value, formats), target) else None


def _likely_problem(node: Node, b: Array, formats: frozenset[Format]) -> Contraction:
    """The problem that fusion is going to make of the node, without its epilogue."""
    x, shape, rank, windows = node.inputs[0], node.shape, b.ndim - 2, None
    strides = tuple(dims.product(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    if isinstance(node.op, p.Conv):
        shape, strides = (shape[-2], *shape[:-2], shape[-1]), (b.shape[-2], *strides)
        rank, windows = 1, Windows(node.op.sliding, x.shape[1:-1])
    a = Access(Buffer(F32, dims.product(x.shape)), 0, strides)
    body = Body(shape, Formula((), ()), (), ())
    return Contraction(body, rank, b.shape[-2], a, b, windows, formats=formats)


def _narrow(
    formats: frozenset[Format],
    target_of: Callable[[Node], Target | Traits],
    emit: Emit,
    op: p.MatMul | p.Conv,
    node: Node,
) -> Node | None:
    if {x.dtype for x in node.inputs} != {F32}:
        return None
    upstream = postorder(node.inputs, lambda x: x.inputs if isinstance(x.op, _MOVES) else ())
    sources = [x for x in upstream if not isinstance(x.op, _MOVES)]
    sources.sort(key=lambda x: isinstance(x.op, p.Constant))  # these take long to check
    if any(isinstance(x.op, p.BlockQuantizedConstant) for x in sources):
        return None
    if isinstance(target := target_of(node), Target):
        half = _on_cpu(node, formats, target)
    else:
        half = _on_tensor_cores(node, sources, formats, target)
    if half is None:
        return None
    stored: dict[Node, Node] = {}
    for x in upstream:
        if isinstance(x.op, p.Constant):
            with np.errstate(over="ignore"):
                stored[x] = emit(p.Constant(x.op.value.astype(half)))
        elif isinstance(x.op, _MOVES):
            origin = dataclasses.replace(x.origin, epoch=node.origin.epoch)
            stored[x] = Node.of(x.op, map(stored.__getitem__, x.inputs), origin)
        else:
            stored[x] = x.inputs[0] if _holds(half, x) else emit(p.Cast(half), x)
    return emit(op, *map(stored.__getitem__, node.inputs))


def _holds(half: DType, x: Node) -> bool:
    if type(x.op) is p.Constant:
        with np.errstate(over="ignore"):
            return np.array_equal(x.op.value.astype(half).astype(F32), x.op.value, equal_nan=True)
    return isinstance(x.op, p.Cast) and x.inputs[0].dtype == half
