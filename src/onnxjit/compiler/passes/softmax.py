"""Finds the softmax along the last axis that a node is the result of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.fold import scalar_value


class Softmax(NamedTuple):
    """Weights of which each is 0 where `exp(score - greatest score)` is, unless its row is NaN."""

    scores: Node
    conditions: list[Node]
    """The masks under which weights are replaced by 0 afterwards."""


def operands_of(node: Node, name: str) -> Sequence[Node]:
    """The operands of the map of that name. Any other node has none."""
    return node.inputs if node.op == p.Map(name) else ()


def softmax_of(weights: Node) -> Softmax | None:
    conditions: list[Node] = []
    while (earlier := _before(weights, conditions)) is not None:
        weights = earlier
    match (*operands_of(weights, "div"),), (*operands_of(weights, "mul"),):
        case (powers, spread), _:
            mass: Node | None = _per_row(spread)
        case _, (powers, spread):
            mass = _inverted(_per_row(spread))
        case _:
            return None
    # Only the lowerings of operators use this exponential. Their peak may be a sink's score, which
    # then is a term of the mass as well.
    exponents = operands_of(powers, "exp_nonpositive")
    has_sinks = bool(exponents)
    for exponent in exponents or operands_of(powers, "exp"):
        match operands_of(exponent, "sub"):
            case scores, peak if (
                mass
                and _reduces(mass, powers, ("add",), has_sinks)
                and _reduces(_per_row(peak), scores, ("max", "max_unordered"), has_sinks)
            ):
                return Softmax(scores, conditions)
    return None


def _before(weights: Node, conditions: list[Node]) -> Node | None:
    """The operand of a step that keeps weights of 0 as they are. It notes a step's condition."""
    if isinstance(weights.op, p.Cast) and weights.dtype.kind in "fV":
        return weights.inputs[0]
    match operands_of(weights, "select"):
        case condition, yes, no if 0 in (scalar_value(yes), scalar_value(no)):
            kept = no if scalar_value(yes) == 0 else yes
            tests = [operands_of(x, "eq") for x in operands_of(condition, "not")]
            if tests != [(kept, kept)]:  # PyTorch's softmax replaces NaN in this way
                conditions.append(condition)
            return kept
    return None


def _per_row(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, p.Broadcast) else node


def _inverted(factor: Node) -> Node | None:
    """The number that a factor is the reciprocal of, where it is not 0."""
    match operands_of(factor, "select"):
        case test, zero, other if scalar_value(zero) == 0:
            mass = _inverted(other)
            return mass if mass in operands_of(test, "eq")[:1] else None
    match operands_of(factor, "div"):
        case one, mass if scalar_value(one) == 1:
            return mass
    return None


def _reduces(total: Node, x: Node, folds: Sequence[str], has_sinks: bool) -> bool:
    """Whether the total is that of each row of `x`, with one more term if there may be a sink."""
    if has_sinks and (terms := operands_of(total, folds[0])):
        total = terms[0]
    reductions = [p.Reduce(fold, (len(x.shape) - 1,)) for fold in folds]
    return total.op in reductions and total.inputs[0] is x
