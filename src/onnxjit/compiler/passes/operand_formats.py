"""Has the producers of a contraction's operands write them in 16 bits, where its engine wants that.

They are rounded if the precision allows it, or on tensor cores if the model declares such a type.
Otherwise they must have been widened from it, and then only the order of the sum changes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.family import Family
from onnxjit.compiler.formats import Format
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.compiler.problems import Access, Body, Buffer, Contraction, Formula, Windows
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims
from onnxjit.plan.records import DType

_MOVES = (*p.VIEWS, p.Pad, p.Concat)


def narrow_operands(
    graph: PrimitiveGraph, formats: frozenset[Format], family_of: Callable[[Node], Family]
) -> PrimitiveGraph:
    return rewrite(graph, [((p.MatMul, p.Conv), functools.partial(_narrow, formats, family_of))])


def likely_problem(node: Node, formats: frozenset[Format]) -> Contraction:
    """The problem that fusion is going to make of the node, without its epilogue."""
    (x, w, *_), shape, windows = node.inputs, node.shape, None
    b = w.op.value if type(w.op) is p.Constant else Access(Buffer(F32, 0), 0, ())
    rank = len(w.shape) - 2
    strides = tuple(dims.product(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    if isinstance(node.op, p.Conv):
        shape, strides = (shape[-2], *shape[:-2], shape[-1]), (w.shape[-2], *strides)
        rank, windows = 1, Windows(node.op.sliding, x.shape[1:-1])
    a = Access(Buffer(x.dtype, dims.product(x.shape)), 0, strides)
    body = Body(shape, Formula((), ()), (), ())
    return Contraction(body, rank, w.shape[-2], a, b, windows, formats=formats)


def _narrow(
    formats: frozenset[Format],
    family_of: Callable[[Node], Family],
    emit: Emit,
    op: p.MatMul | p.Conv,
    node: Node,
) -> Node | None:
    factors = node.inputs[:2]
    if {x.dtype for x in factors} != {F32} or (isinstance(op, p.Conv) and op.along_lines):
        return None
    upstream = postorder(factors, lambda x: x.inputs if isinstance(x.op, _MOVES) else ())
    sources = [x for x in upstream if not isinstance(x.op, _MOVES)]
    sources.sort(key=lambda x: isinstance(x.op, p.Constant))  # these take long to check
    if any(isinstance(x.op, p.BlockQuantizedConstant) for x in sources):
        return None

    def is_exact(half: DType) -> bool:
        may_fit = Format.FITTING_HALF in formats
        return half == node.origin.half or (may_fit and all(_holds(half, x) for x in sources))

    if (half := family_of(node).half_type(likely_problem(node, formats), is_exact)) is None:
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
    return emit(op, *map(stored.__getitem__, factors), *node.inputs[2:])


def _holds(half: DType, x: Node) -> bool:
    if type(x.op) is p.Constant:
        with np.errstate(over="ignore"):
            return np.array_equal(x.op.value.astype(half).astype(F32), x.op.value, equal_nan=True)
    return isinstance(x.op, p.Cast) and x.inputs[0].dtype == half
