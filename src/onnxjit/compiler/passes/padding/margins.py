"""Says how large a penalty hides a key, whatever the padded tokens are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onnxjit.compiler.dtypes import F64
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.padding.attention import LEAST_PENALTY, Attention
from onnxjit.compiler.passes.padding.magnitudes import ROUNDING, Bound, Magnitudes
from onnxjit.plan import dims

LARGEST_INPUT = 2.0**16
"""What the bounds assume of the inputs that they depend on. Each run checks it."""

ANCHOR = -10
"""A query sees a key that has no lower penalty than this, or else nothing is left out."""

_LARGEST_SCORE = 1e30
"""Added to the least float32, this does not overflow."""


class Unbounded(Exception):
    """Its argument says which values may be too large for the mask to hide."""


class Margin(NamedTuple):
    hiding: float
    """A key weighs exactly 0 if its penalty is below minus this."""
    queries: Node | None = None
    most: float = math.inf
    """That only holds while the magnitudes in each of those queries add up to no more than this."""


class Margins(NamedTuple):
    each: Mapping[Attention, Margin]
    inputs: list[Node]
    """The inputs that must lie within `LARGEST_INPUT`."""

    @staticmethod
    def trusting(attentions: Iterable[Attention]) -> Margins:
        return Margins(dict.fromkeys(attentions, Margin(LEAST_PENALTY)), [])


def margins_of(attentions: Mapping[Node, Attention], gated: Iterable[Node] = ()) -> Margins:
    """It also shows that the `gated` nodes are finite, so that 0 times them is 0."""
    values = {mix: mix.inputs[1] for mix in attentions}
    is_tight = any(x.depth < _LARGEST_SCORE for x in attentions.values())
    bounds = Magnitudes(Bound.within(LARGEST_INPUT), values, is_tight)
    for node in (*values.values(), *gated):
        if bounds[node].magnitude == math.inf:
            raise Unbounded(f"the result of node {node.origin.name!r} may not be finite")
    return Margins({x: _margin(x, bounds) for x in attentions.values()}, bounds.inputs)


def _hiding(attention: Attention, score: float) -> float:
    underflow = 800 if attention.scores.node.dtype == F64 else 128
    return max(2 * score * ROUNDING + underflow - ANCHOR, LEAST_PENALTY)


def _margin(attention: Attention, bounds: Magnitudes) -> Margin:
    scores = attention.scores
    score = scores.rest(lambda x: bounds[x].magnitude)
    if score < _LARGEST_SCORE and (hiding := _hiding(attention, score)) < attention.depth:
        return Margin(hiding)
    # The weights bound a real model's scores by far more than 10000. Its keys' bound and the real
    # queries do not.
    product, *others = attention.products or [attention.mix]
    is_plain = not others and product.shape == scores.node.shape and score < _LARGEST_SCORE
    queries, keys = product.inputs[:2]

    def hiding_at(most: float) -> float:
        rest = scores.rest(lambda x: bounds.given(x, product, Bound.within(most)).magnitude)
        return _hiding(attention, rest)

    # A query of ones must pass, or else hardly any would.
    key = bounds[keys].magnitude * ROUNDING
    most = key * dims.hint(queries.shape[-1])
    if is_plain and most > 0 and hiding_at(most) < attention.depth:
        for growth in (4, 1.25):
            while most < _LARGEST_SCORE and hiding_at(most * growth) < attention.depth:
                most *= growth
        return Margin(hiding_at(most), queries, most / key)
    raise Unbounded(f"the scores of node {scores.node.origin.name!r} may outweigh its mask")
