"""Proves that the weights of an attention are a causal softmax, and finds its settings."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.softmax import operands_of, softmax_of
from onnxjit.compiler.walk import postorder
from onnxjit.generation.packing.draft import Refused
from onnxjit.generation.packing.spelled.elements import Elements, Index, Piece, Pieces, Unknown
from onnxjit.generation.packing.spelled.linear import Linear, Region, holds, is_empty
from onnxjit.generation.packing.spelled.probe import PAST, ROW, TOKENS, Probe
from onnxjit.generation.packing.spelled.views import is_conversion
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape

_KEY = Linear.variable("key")
_DISTANCE = PAST + ROW - _KEY

_FILL = -1e4
"""A mask hides a key by lowering its score by this much or more. It is GPT-2's first choice."""

_LOWEST = -65504
"""A score that is as low as this, the end of float16, is hidden whatever else is added to it."""


class _Product(NamedTuple):
    """The variable for one head's product of the row's query and the key."""

    node: Node
    head: int
    inner_scale: float = 0
    """If it is not 0, the variable is the hyperbolic tangent of the product times this."""


class Head(NamedTuple):
    product: Node
    scale: float
    softcap: float
    window: int
    """How many keys a token sees, or 0 for all."""
    slope: float
    """By how much a score falls with each position between the key and the query, as in ALiBi."""
    sink: float


class Scores(Elements):
    """Also follows the scores, in which the product of a query and a key is one more variable."""

    def __init__(self, probe: Probe, products: Container[Node], one_token: bool) -> None:
        """With `one_token` it looks only at steps of a single token."""
        super().__init__(probe.lengths)
        self._probe, self._products = probe, products
        self._rows = probe.rows | {TOKENS * -1 + 1} if one_token else probe.rows

    def heads(self, weights: Node) -> list[Head]:
        """`weights` are `[*heads, tokens, keys]`."""
        probe, scores = self._probe, _scores_of(weights)
        *heads, _, width = scores.shape
        if (sinks := width - probe.past - probe.tokens) not in (0, 1):
            raise Unknown(scores)
        found, region = [], self._rows | {_KEY, PAST + TOKENS - _KEY - 1}
        for head, at in enumerate(np.ndindex(*map(dims.static, heads))):
            row, sink = (*map(Linear, at), ROW), -math.inf
            if sinks:
                (_, last), *others = self.of(scores, (*row, PAST + TOKENS), self._rows)
                if others or last.terms:
                    raise Unknown(scores)
                sink = last.constant
            found.append(self._head(scores, head, self.of(scores, (*row, _KEY), region), sink))
        return found

    def _head(self, scores: Node, head: int, pieces: Sequence[Piece], sink: float) -> Head:
        own = next(x for part, x in pieces if not is_empty(part | {_DISTANCE, _DISTANCE * -1}))
        products = [(name, x) for name, x in own.terms if isinstance(name, _Product)]
        if len(products) != 1 or products[0][0].head != head or not math.isfinite(own.constant):
            raise Unknown(scores)
        ((product, factor),) = products
        bias = own - Linear.variable(product) * factor
        if not all(x == own or _is_hidden(x, own) for _, x in pieces):
            raise Unknown(scores)
        # Softmax ignores what a whole row has in common, unless a sink competes with it.
        slope = bias.factor(_KEY)
        if sink != -math.inf and bias != _DISTANCE * -slope:
            raise Unknown(scores)
        seen = tuple((part, x == own) for part, x in pieces)
        if (window := _window(seen, self._probe.limit)) is None:
            raise Refused(f"the mask of {scores.origin.name!r} is not causal, with one window")
        scale, cap = product.inner_scale or 1, factor if product.inner_scale else 0
        return Head(product.node, scale * factor, abs(cap), window, slope, sink)

    def pieces(self, node: Node, index: Index, region: Region) -> Pieces:
        if node not in self._products:
            return super().pieces(node, index, region)
        *heads, row, key = index
        if (row, key) != (ROW, _KEY) or any(x.terms for x in heads):
            raise Unknown(node)
        head = 0
        for x, size in zip(heads, node.shape, strict=False):
            head = head * dims.static(size) + int(x.constant)
        return iter([(region, Linear.variable(_Product(node, head)))])

    def applied(self, node: Node, operands: Sequence[Linear], region: Region) -> Pieces:
        x, *others = sorted(operands, key=lambda operand: not operand.terms)
        match node.op, [*x.terms]:
            case p.Map("tanh"), [(_Product(inner_scale=0) as product, scale)] if not x.constant:
                return iter([(region, Linear.variable(product._replace(inner_scale=scale)))])
            case p.Map("max"), [_, *_] if node.dtype.kind == "f" and _is_lowest(others[0]):
                return iter([(region, others[0] if x.constant <= others[0].constant else x)])
        return super().applied(node, operands, region)


def _is_lowest(score: Linear) -> bool:
    return not score.terms and score.constant <= _LOWEST


def _is_hidden(score: Linear, seen: Linear) -> bool:
    gap = score - seen
    is_level = all(isinstance(name, _Product) for name, _ in gap.terms)
    return gap.constant <= _FILL and (is_level or score.constant <= _LOWEST)


@functools.lru_cache(16)
def _window(pieces: tuple[tuple[Region, bool], ...], limit: int) -> int | None:
    """The window for which a token sees the keys in just the regions that are marked."""
    hidden = [part | {_DISTANCE} for part, is_seen in pieces if not is_seen]

    def hides_within(window: int) -> bool:
        return not all(holds(part, _DISTANCE - window) for part in hidden)

    window = bisect.bisect(range(1, limit + 1), False, key=hides_within)
    seen = (part for part, is_seen in pieces if is_seen)
    if not all(holds(x, _DISTANCE) and holds(x, _DISTANCE * -1 + window - 1) for x in seen):
        return None
    return window % limit


def _scores_of(weights: Node) -> Node:
    """The operand of the softmax that gives these weights, and perhaps one more for a sink."""
    while _keeps_rows(weights) or _replaces_nan(weights):
        weights = weights.inputs[-1]
    softmax = softmax_of(weights)
    if not softmax or softmax.conditions:
        raise Unknown(weights)
    scores = softmax.scores
    within = postorder([weights], lambda x: () if x is scores else x.inputs)
    if any(x.op == p.Map("add") for x in within if x is not scores):  # the sink of an operator
        raise Unknown(weights)
    while is_conversion(scores):
        (scores,) = scores.inputs
    match operands_of(scores, "sub"):
        case x, peak if isinstance(peak.op, p.Broadcast) and peak.inputs[0].shape[-1] == 1:
            return x
    return scores


def _replaces_nan(node: Node) -> bool:
    """PyTorch does so for a row that sees no key, and here each sees its own."""
    match operands_of(node, "select"):
        case condition, _, kept:
            return [operands_of(x, "eq") for x in operands_of(condition, "not")] == [(kept, kept)]
    return False


def _keeps_rows(node: Node) -> bool:
    def leading(shape: Shape) -> Shape:
        return shape[:-1] if isinstance(node.op, p.Slice) else shape[-2:]

    if isinstance(node.op, p.Slice) and (any(node.op.starts) or {*node.op.steps} != {1}):
        return False
    is_view = isinstance(node.op, p.Reshape | p.Slice)
    return is_conversion(node) or (is_view and leading(node.shape) == leading(node.inputs[0].shape))
