"""Brings every kind of split to one test: whether an unsigned key is above a threshold.

A float's key has the float's order. NaN has the least key or the greatest, whichever sends it the
right way, so a feature may have two columns of keys. A test for equality or membership becomes a
binary search over the ranges that pass it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.frontend.builder import Tensor
from onnxjit.plan.records import Array, DType

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
"""The modes of a node, in the numbering of TreeEnsemble."""


@dataclass(frozen=True)
class Nodes:
    """The nodes of an ensemble as a model has them, with a position for each child."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Mapping[int, Array]
    """The values that each node of the mode `MEMBER` tests for."""


@dataclass(frozen=True)
class Splits:
    """The same nodes and some more, which go to `high` if the key is above the threshold."""

    is_leaf: Array
    features: Array
    nan_is_high: Array
    thresholds: Array
    low: Array
    high: Array


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _keys(values: Array) -> Array:
    bits = (values + 0).view(_unsigned(values.dtype))
    sign = bits.dtype.type(1 << 8 * bits.itemsize - 1)
    return np.where(bits & sign, ~bits, bits | sign)


def keys_of(x: Tensor, nan_is_high: bool) -> Tensor:
    """The keys of a tensor of floats."""
    word, top = _unsigned(x.dtype), 8 * x.dtype.itemsize - 1
    bits = (x + 0.0).bits(word)  # the sum makes -0 equal to 0
    keys = bits.map("xor", -bits.map("shr", top) | 1 << top)
    return x.g.where(x.map("eq", x), keys, np.iinfo(word).max if nan_is_high else 0)


def splits_of(nodes: Nodes, dtype: DType) -> Splits:
    """The splits for features of that type. Thresholds of a wider type are compared exactly."""
    modes, exact = nodes.modes, nodes.thresholds
    with np.errstate(over="ignore"):
        nearest = exact.astype(dtype)
    # The greatest key at or below the threshold, or for LT and GTE the greatest below it.
    is_too_high = np.where((modes == LT) | (modes == GTE), nearest >= exact, nearest > exact)
    thresholds, true_is_high = _keys(nearest) - is_too_high, (modes == GTE) | (modes == GT)
    most = np.iinfo(thresholds.dtype).max
    unordered = np.isnan(exact)  # no number passes such a test
    thresholds[unordered] = np.where(true_is_high[unordered], thresholds.dtype.type(most - 1), 0)
    table = [
        modes == LEAF,
        nodes.features,
        nodes.missing_is_true == true_is_high,
        thresholds,
        np.where(true_is_high, nodes.if_false, nodes.if_true),
        np.where(true_is_high, nodes.if_true, nodes.if_false),
    ]
    searches = _Searches(nodes, dtype)
    if not searches.tops:
        return Splits(*table)
    added = np.array(searches.added, object).reshape(-1, len(table)).T
    table = [np.append(old, new.astype(old.dtype)) for old, new in zip(table, added, strict=True)]
    for column in table:
        column[list(searches.tops)] = column[list(searches.tops.values())]
    return Splits(*table)


class _Searches:
    """The splits that stand in for the tests of equality and membership."""

    def __init__(self, nodes: Nodes, dtype: DType) -> None:
        self._nodes, self._dtype = nodes, dtype
        self.added: list[tuple[int, ...]] = []
        self.tops: dict[int, int] = {}
        """For each such test, the first split of its search."""
        inner, count = nodes.modes != LEAF, len(nodes.modes)
        children = np.append(nodes.if_true[inner], nodes.if_false[inner])
        parents = np.bincount(children, minlength=count)
        # Converters write a set of categories as a chain of tests with one outcome.
        onward = np.where(inner, nodes.if_false, 0)
        links = (nodes.modes == EQ) & (nodes.modes[onward] == EQ) & (parents[onward] == 1)
        links &= nodes.features == nodes.features[onward]
        links &= nodes.if_true == nodes.if_true[onward]
        absorbed = set(onward[links].tolist())
        for node in np.flatnonzero(np.isin(nodes.modes, (EQ, NEQ, MEMBER))).tolist():
            chain = [node]
            while node not in absorbed and links[chain[-1]]:
                chain.append(onward[chain[-1]])
            self.tops[node] = self._search(chain)

    def _search(self, chain: list[int]) -> int:
        nodes, node = self._nodes, chain[0]
        values = nodes.members[node] if nodes.modes[node] == MEMBER else nodes.thresholds[chain]
        with np.errstate(over="ignore"):
            narrow = values.astype(self._dtype)
        passing = set(_keys(narrow[narrow == values]).tolist())
        inside, outside = nodes.if_true[node], nodes.if_false[chain[-1]]
        if nodes.modes[node] == NEQ:
            inside, outside = outside, inside
        elif nodes.missing_is_true[chain].any():
            passing.add(0)
        edges = sorted({key - 1 for key in passing if key} ^ passing) or [0]
        outcomes = [inside if 0 in passing else outside]
        outcomes += (inside if edge + 1 in passing else outside for edge in edges)

        def between(first: int, end: int) -> int:
            if first == end:
                return int(outcomes[first])
            middle = (first + end) // 2
            low, high = between(first, middle), between(middle + 1, end)
            self.added.append((False, nodes.features[node], False, edges[middle], low, high))
            return len(nodes.modes) + len(self.added) - 1

        return between(0, len(edges))
