"""Lays out the splits of an ensemble as the tables of the `Forest` primitive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.dtypes import I64, U32, U64, identity
from onnxjit.compiler.frontend.builder import Tensor
from onnxjit.compiler.frontend.ops.ml.splits import Splits, keys_of
from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.graph.scalars import SCALAR_OPS
from onnxjit.plan.records import Array

_FEW_FEATURES = 64
"""Up to this many, making keys of all features costs less than picking those that trees use."""


@dataclass(frozen=True)
class Votes:
    """What leaves add to targets. A leaf may have any number of votes."""

    leaves: Array
    targets: Array
    weights: Array


def levels_of(is_leaf: Array, low: Array, high: Array, name: Callable[[int], str]) -> list[Array]:
    """The inner nodes in groups, each node in a later group than all its parents."""
    inner = ~is_leaf
    waiting = np.bincount(np.append(low[inner], high[inner]), minlength=len(inner))
    levels, ready = [], np.flatnonzero(inner & (waiting == 0))
    while len(ready):
        levels.append(ready)
        children, counts = np.unique(np.append(low[ready], high[ready]), return_counts=True)
        waiting[children] -= counts
        ready = children[(waiting[children] == 0) & inner[children]]
    if len(stuck := np.flatnonzero(inner & (waiting > 0))):
        below = np.append(low[stuck], high[stuck]).tolist()
        parents = dict(zip(below, 2 * stuck.tolist(), strict=True))
        node, seen = int(stuck[0]), set()
        while node not in seen:
            seen.add(node)
            node = parents[node]
        raise TypeError(f"{name(node)} is part of a cycle")
    return levels


class Layout:
    """The place of each node. A tree's nodes lie level by level, and siblings side by side."""

    def __init__(self, splits: Splits, roots: Array) -> None:
        self._splits, count = splits, len(splits.low)
        levels = levels_of(splits.is_leaf, splits.low, splits.high, "split {}".format)
        self._owners, heights = np.full(count, -1), np.zeros(count, I64)
        """The last tree that reaches each node, or -1."""
        np.maximum.at(self._owners, roots, np.arange(len(roots)))
        for level in levels:
            for children in (splits.low[level], splits.high[level]):
                np.maximum.at(self._owners, children, self._owners[level])
        for level in reversed(levels):
            heights[level] = 1 + np.maximum(heights[splits.low[level]], heights[splits.high[level]])
        inner = np.concatenate([np.empty(0, I64), *levels])
        inner = inner[self._owners[inner] >= 0]
        self._inner = inner = inner[np.argsort(self._owners[inner], kind="stable")]
        owners, trees = self._owners[inner], np.arange(len(roots))
        self._pairs = np.zeros(count, I64)
        """Where the two children of each node lie."""
        self._pairs[inner] = 2 * np.arange(len(inner)) + owners + 1
        self._starts, self._depths = 2 * np.searchsorted(owners, trees) + trees, heights[roots]
        self._held = np.empty(2 * len(inner) + len(roots), I64)
        """The node in each place. One with several parents has several places."""
        self._held[self._starts] = roots
        self._held[self._pairs[inner]] = splits.low[inner]
        self._held[self._pairs[inner] + 1] = splits.high[inner]
        tree_of_place = np.searchsorted(self._starts, np.arange(len(self._held)), "right") - 1
        self._shares_nodes = bool((self._owners[self._held] != tree_of_place).any())

    def _keys(self, x: Tensor) -> tuple[Tensor, Array]:
        """The keys of the rows, after a column of zeros, and the column of each node."""
        g, splits, inner = x.g, self._splits, self._inner
        parts: list[Tensor] = []
        columns, start = np.zeros(len(splits.low), I64), 1
        for nan_is_high in (False, True):
            if len(own := inner[splits.nan_is_high[inner] == nan_is_high]):
                used, columns[own] = np.unique(splits.features[own], return_inverse=True)
                if (width := int(used[-1]) + 1) <= max(_FEW_FEATURES, 2 * len(used)):
                    features, columns[own] = x.slice(1, 0, width), splits.features[own]
                else:
                    features, width = x.take(g.constant(used), 1), len(used)
                parts.append(keys_of(features, nan_is_high))
                columns[own], start = columns[own] + start, start + width
        return g.concat([g.full((x.shape[0], 1), 0, splits.thresholds.dtype), *parts], 1), columns

    def fold(self, x: Tensor, votes: Votes, targets: int, name: str) -> Tensor:
        """Folds the votes of the leaves that each row reaches, in the type of their weights."""
        splits, held, (keys, columns) = self._splits, self._held, self._keys(x)
        counts = splits.is_leaf[votes.leaves] & (self._owners[votes.leaves] >= 0)
        leaves, picked, weights = (y[counts] for y in (votes.leaves, votes.targets, votes.weights))
        firsts, owners = np.full(len(self._starts), targets), self._owners[leaves]
        np.minimum.at(firsts, owners, picked)
        width = targets if self._shares_nodes else int((picked - firsts[owners]).max(initial=0)) + 1
        firsts = np.minimum(firsts, targets - width)
        rows = np.cumsum(splits.is_leaf) - 1
        values = np.full((rows[-1] + 1, width), identity(name, weights.dtype), weights.dtype)
        combine: np.ufunc = SCALAR_OPS[name].compute  # type: ignore[assignment]
        combine.at(values, (rows[leaves], picked - firsts[owners]), weights)

        is_leaf = splits.is_leaf[held]
        distances = np.where(is_leaf, 0, self._pairs[held] - np.arange(len(held)))
        word = keys.dtype if max(distances.max(), columns.max()) < 1 << 16 else U64
        payloads = values[rows[held], 0].view(f"u{values.itemsize}") if width == 1 else rows[held]
        nodes = np.empty((len(held), 2), word)
        nodes[:, 0] = np.where(is_leaf, payloads.astype(word), splits.thresholds[held])
        nodes[:, 1] = distances << (16 if word == U32 else 32) | columns[held]
        trees = np.stack([self._starts, self._depths, firsts], 1)
        op = Forest(nodes, trees, values[:0] if width == 1 else values, targets, name)
        return x.g.emit(op, keys.cast(word))
