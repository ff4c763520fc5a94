"""Evaluates primitives one at a time in NumPy: it folds constants, and tests trust it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.graph import repeat
from onnxjit.compiler.graph.node import Node, PrimitiveGraph, ancestry
from onnxjit.compiler.graph.primitives import Input, Read
from onnxjit.plan import dims
from onnxjit.plan.records import Array


def compute(node: Node, operands: Sequence[Array], sizes: Mapping[str, int] | None = None) -> Array:
    """The value of one node. `sizes` gives the symbols, if it has any."""
    with np.errstate(all="ignore"):
        result = node.op.compute(lambda dim: dims.evaluate(dim, sizes or {}), *operands)
        return np.asarray(result, node.dtype)


def interpret(graph: PrimitiveGraph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs of a graph that has no host nodes or calls, and whose loops are enclosed."""
    sizes: dict[str, int] = {}
    values: dict[Node, Any] = {}
    for node in graph.inputs.values():
        assert isinstance(node.op, Input)
        values[node] = feeds[node.op.name]
        sizes.update(zip(node.op.symbols, values[node].shape, strict=True))
    _evaluate((node for node in graph.nodes() if node not in values), values, sizes)
    return {name: values[node] for name, node in graph.outputs.items()}


def _evaluate(nodes: Iterable[Node], values: dict[Node, Any], sizes: dict[str, int]) -> None:
    for node in nodes:
        operands = [values[operand] for operand in node.inputs]
        if isinstance(node.op, Read):
            sizes.update(zip(node.op.symbols, operands[0].ravel().tolist(), strict=True))
        elif isinstance(node.op, repeat.Repeat):
            values[node] = _repeat(node.op, operands, sizes)
        else:
            values[node] = compute(node, operands, sizes)


def _repeat(op: repeat.Repeat, operands: list[Array], sizes: dict[str, int]) -> list[Array]:
    states, fixed = operands[: op.states], operands[op.states + op.slices :]
    nodes, collected = ancestry(op.body), []
    for turn in range(dims.evaluate(op.count, sizes)):
        given = [*states, *(x[turn] for x in operands[op.states :][: op.slices]), *fixed]
        values = {
            n: np.asarray(given[n.op.index]) for n in nodes if isinstance(n.op, repeat.LoopOperand)
        }
        _evaluate((node for node in nodes if node not in values), values, sizes)
        states = [values[node] for node in op.body[: op.states]]
        collected.append([values[node] for node in op.body[op.states :]])
    return [*states, *map(np.stack, zip(*collected, strict=True))]
