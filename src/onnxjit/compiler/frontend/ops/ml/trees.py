"""Reads and checks the attributes of tree ensembles, and makes scores and labels of the sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from onnxjit.compiler.dtypes import BOOL, F32, F64, I32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value
from onnxjit.compiler.frontend.ops.ml import scores as s
from onnxjit.compiler.frontend.ops.ml.forest import Layout, Votes, levels_of
from onnxjit.compiler.frontend.ops.ml.splits import LEAF, MEMBER, Nodes, splits_of
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.plan.records import Array

_MODES = {f"BRANCH_{x}".encode(): n for n, x in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_MODES[b"LEAF"] = LEAF
Aggregate: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]
_MOST_TARGETS = 1 << 20


@dataclass(frozen=True)
class _Ensemble:
    """Checked trees, with the rows that they are applied to."""

    x: Tensor
    layout: Layout
    votes: Votes
    targets: int
    trees: int

    def fold(self, aggregate: Aggregate) -> Tensor:
        """A target that no leaf votes for is 0."""
        if aggregate in ("SUM", "AVERAGE"):
            total = self.layout.fold(self.x, self.votes, self.targets, "add")
            return total if aggregate == "SUM" else total / self.trees
        extreme = self.layout.fold(self.x, self.votes, self.targets, aggregate.lower())
        untouched = extreme.map("eq", math.inf if aggregate == "MIN" else -math.inf)
        return self.x.g.where(untouched, 0, extreme)


def _ensemble(
    x: Tensor, nodes: Nodes, roots: Array, votes: Votes, targets: int, name: Callable[[int], str]
) -> _Ensemble:
    """Checks what all versions have in common. `name` names a node for an error."""
    g, inner = x.g, nodes.modes != LEAF
    x = s.rows_of(x if x.dtype == F64 else x.cast(F32))
    if not len(roots) or not 0 < targets <= _MOST_TARGETS:
        raise TypeError(f"it has {len(roots)} trees and {targets} targets")
    width = x.shape[1] if isinstance(x.shape[1], int) else math.inf
    for node in np.flatnonzero(inner & ((nodes.features < 0) | (nodes.features >= width)))[:1]:
        cause = f"{name(node)} tests feature {nodes.features[node]}, which the input does not have"
        blames_feed = g.assume.has_witness and nodes.features[node] >= 0
        raise Mismatch(cause) if blames_feed else TypeError(cause)
    for vote in np.flatnonzero((votes.targets < 0) | (votes.targets >= targets))[:1]:
        leaf, target = name(votes.leaves[vote]), votes.targets[vote]
        raise TypeError(f"{leaf} votes for target {target} of {targets}")
    needed = int(nodes.features[inner].max(initial=-1)) + 1
    if not g.assume.non_negative(x.shape[1] - needed):
        raise Mismatch(f"its trees test {needed} features, but it has {g.assume.show(x.shape[1])}")
    levels_of(~inner, nodes.if_true, nodes.if_false, name)
    layout, weights = Layout(splits_of(nodes, x.dtype), roots), votes.weights.astype(x.dtype)
    return _Ensemble(x, layout, replace(votes, weights=weights), targets, len(roots))


def _columns(attributes: Mapping[str, Any], prefix: str, *fields: str) -> list[Array]:
    """Attributes that must be equally long. Floats may also come as a tensor."""
    names = [f"{prefix}_{field}" for field in fields]
    lists = (attributes.get(f"{name}_as_tensor", attributes.get(name, ())) for name in names)
    types = (F64 if field in ("splits", "values", "weights") else I64 for field in fields)
    columns = [np.asarray(x, dtype).ravel() for x, dtype in zip(lists, types, strict=True)]
    for name, column in zip(names, columns, strict=True):
        if len(column) != len(columns[0]):
            raise TypeError(f"it has {len(columns[0])} {names[0]}, but {len(column)} {name}")
    return columns


def _missing_is_true(attributes: Mapping[str, Any], count: int) -> Array:
    given = np.asarray(attributes.get("nodes_missing_value_tracks_true", ()), I64)[:count]
    return np.pad(given, (0, count - len(given))).astype(BOOL)


def _by_ids(x: Tensor, attributes: Mapping[str, Any], prefix: str, targets: int) -> _Ensemble:
    """Reads the older operators, in which a node is known by the ids of its tree and of itself."""
    words = attributes.get("nodes_modes", ())
    if unknown := set(words) - _MODES.keys():
        raise TypeError(f"its mode {min(unknown).decode(errors='replace')!r} is unknown")
    attributes = {**attributes, "nodes_modes": np.fromiter(map(_MODES.get, words), I64, len(words))}
    fields = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
    trees, ids, modes, features, thresholds, *sides = _columns(attributes, "nodes", *fields)
    owners, voters, *votes = _columns(attributes, prefix, "treeids", "nodeids", "ids", "weights")
    if not len(ids):
        raise TypeError("it has no trees")

    def name(node: int) -> str:
        return f"node {ids[node]} of tree {trees[node]}"

    for node in np.flatnonzero((trees != trees.astype(I32)) | (ids != ids.astype(I32)))[:1]:
        raise TypeError(f"{name(node)} has an id of more than 32 bits")
    _, roots = np.unique(trees, return_index=True)

    def key(tree: Array, node: Array) -> Array:
        keys: Array = (tree << 32) + node
        return keys

    order = np.argsort(keys := key(trees, ids), kind="stable")
    for node in order[1:][np.diff(keys := keys[order]) == 0][:1]:
        raise TypeError(f"{name(node)} is defined twice")

    def find(tree: Array, node: Array) -> Array:
        """The positions of nodes, or -1."""
        found = order[np.searchsorted(keys, key(tree, node)).clip(max=len(ids) - 1)]
        return np.where((trees[found] == tree) & (ids[found] == node), found, -1)

    if_true, if_false = (find(trees, side) for side in sides)
    for side, found in zip(sides, (if_true, if_false), strict=True):
        for node in np.flatnonzero((modes != LEAF) & (found < 0))[:1]:
            raise TypeError(f"{name(node)} has the child {side[node]}, which is not in its tree")
    for vote in np.flatnonzero((leaves := find(owners, voters)) < 0)[:1]:
        voter = f"node {voters[vote]} of tree {owners[vote]}"
        raise TypeError(f"{voter} has a weight, but does not exist")
    missing = _missing_is_true(attributes, len(ids))
    nodes = Nodes(modes, features, thresholds, if_true, if_false, missing, {})
    return _ensemble(x, nodes, np.sort(roots), Votes(leaves, *votes), targets, name)


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def regress(
    g: Builder,
    x: Tensor,
    aggregate_function: Aggregate = "SUM",
    n_targets: int = 1,
    post_transform: s.Transform = "NONE",
    **attributes: Any,
) -> Tensor:
    y = _by_ids(x, attributes, "target", n_targets).fold(aggregate_function)
    if len(base := _columns(attributes, "base", "values")[0]) not in (0, n_targets):
        raise TypeError(f"it has {len(base)} base_values for {n_targets} targets")
    y = y + g.constant(base, y.dtype) if len(base) else y
    return s.regressed(y.cast(F32), post_transform)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def classify(
    g: Builder,
    x: Tensor,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
    post_transform: s.Transform = "NONE",
    **attributes: Any,
) -> tuple[Value, Tensor]:
    labels = s.labels_of(classlabels_int64s, classlabels_strings)
    ensemble = _by_ids(x, attributes, "class", len(labels))
    (base,) = _columns(attributes, "base", "values")
    votes = ensemble.votes
    if len(base) > len(labels):
        raise TypeError(f"it has {len(base)} base_values for {len(labels)} classes")
    # Of two classes, converters often give only one a score, which then stands for the second.
    voted = np.unique(votes.targets).tolist() if len(labels) == 2 else []
    is_single = voted == [0] and len(base) < 2
    y = replace(ensemble, targets=1 if is_single else len(labels)).fold("SUM")
    if len(base):
        padded = base if is_single else np.pad(base, (0, len(labels) - len(base)))
        y = y + g.constant(padded, y.dtype)
    if len(voted) != 1:
        return s.label_at(labels, s.best(y)), s.regressed(y.cast(F32), post_transform)
    is_probability = bool(votes.weights.min() >= 0) and post_transform != "LOGISTIC"
    label = s.label_at(labels, y.at(1, voted[0]) > (0.5 if is_probability else 0))
    if is_single:
        return label, s.both_classes(y.at(1, 0).cast(F32), post_transform, is_probability)
    return label, s.transformed(y.cast(F32), post_transform)


@operator("ai.onnx.ml.TreeEnsemble")
def ensemble(
    g: Builder,
    x: Tensor,
    tree_roots: Sequence[int],
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Array | None = None,
    n_targets: int = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
    **attributes: Any,
) -> Tensor:
    """Inner nodes and leaves have a list each, and a child is a position in one of them."""
    fields = "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    columns = _columns(attributes, "nodes", "modes", "featureids", "splits", *fields)
    modes, features, thresholds, *sides = columns
    picked, weights = _columns(attributes, "leaf", "targetids", "weights")
    count, leaves, children = len(modes), len(picked), []
    for node in np.flatnonzero((modes < 0) | (modes > MEMBER))[:1]:
        raise TypeError(f"node {node} has the unknown mode {modes[node]}")
    for child, is_leaf in (sides[:2], sides[2:]):
        for node in np.flatnonzero((child < 0) | (child >= np.where(is_leaf, leaves, count)))[:1]:
            raise TypeError(f"node {node} has the child {child[node]}, which does not exist")
        children.append(np.pad(child + count * (is_leaf != 0), (0, leaves)))
    for root in (root for root in tree_roots if not 0 <= root < count):
        raise TypeError(f"its root {root} is none of its {count} nodes")
    values = np.asarray(() if membership_values is None else membership_values, F64).ravel()
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    tests = np.flatnonzero(modes == MEMBER)
    if len(sets) - (not len(sets[-1])) < len(tests):
        raise TypeError(f"its membership_values have no set for some of its {len(tests)} tests")
    nodes = Nodes(
        np.pad(modes, (0, leaves), constant_values=LEAF),
        np.pad(features, (0, leaves)),
        np.pad(thresholds, (0, leaves)),
        children[0],
        children[1],
        _missing_is_true(attributes, count + leaves),
        dict(zip(tests.tolist(), sets, strict=False)),
    )

    def name(node: int) -> str:
        return f"node {node}" if node < count else f"leaf {node - count}"

    votes = Votes(count + np.arange(leaves), picked, weights)
    trees = _ensemble(x, nodes, np.array(tree_roots, I64), votes, n_targets, name)
    y = trees.fold(get_args(Aggregate)[aggregate_function])
    return s.regressed(y, get_args(s.Transform)[post_transform])
