"""Finds each attention over a cache: what goes into it, what comes out, and its settings."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, ancestry
from onnxjit.generation.packing.draft import Refused
from onnxjit.generation.packing.spelled.elements import Unknown
from onnxjit.generation.packing.spelled.probe import Probe
from onnxjit.generation.packing.spelled.scores import Head, Scores
from onnxjit.generation.packing.spelled.views import View, one_position, open_axis, view_of
from onnxjit.plan.records import Array, DType


class Operand(NamedTuple):
    """Queries, or new keys or values, within a value of the model."""

    name: str
    node: Node
    features: Array
    """For each head a row of flat indices into what the value has for one token."""


class Attention(NamedTuple):
    past: str
    """The input that holds the keys."""
    dtype: DType
    queries: Operand
    keys: Operand
    values: Operand
    heads: list[Head]
    """Their scale includes those of the queries and the keys."""
    mix: Node
    """The product of the weights and the values."""
    result: str
    """The value that has just the elements of that product."""


class Finder:
    def __init__(self, probe: Probe, one_token: bool = False) -> None:
        self._probe = probe
        self._names: dict[Node, str] = {}
        for name, node in probe.values.items():
            # Operators read a 16-bit result before it is rounded.
            is_deferred = isinstance(node.op, p.Cast) and node.op.deferred
            self._names.setdefault(node.inputs[0] if is_deferred else node, name)
        self._results = defaultdict[str, list[Node]](list)
        """The values that each of the model's nodes gives."""
        for node in self._names:
            self._results[node.origin.name].append(node)
        nodes = ancestry(probe.outputs)
        views = (view_of(probe, x, lambda x: isinstance(x.op, p.Concat)) for x in probe.outputs)
        joined = (view.source for view in views if view and view.is_whole)
        self._presents = {x: past for x in joined if (past := self._past_of(x))}
        """Each output that is a past followed by the step's tokens, with that past."""
        self._products = {
            x: view
            for x in nodes
            if isinstance(x.op, p.MatMul) and len(x.inputs) == 2
            if (view := view_of(probe, x.inputs[1], self._is_cache))
        }
        """Each product with a cache, and how it reads that."""
        self._mixes = [x for x in self._products if isinstance(x.shape[-1], int)]
        self._scores = Scores(probe, self._products.keys() - self._mixes, one_token)

    def settings(self) -> list[list[tuple[object, ...]]]:
        """How each head of each attention weighs its keys."""
        return [[head[1:] for head in self._heads(mix)] for mix in self._mixes]

    def attentions(self) -> list[Attention]:
        return [self._attention(mix) for mix in self._mixes]

    def _is_cache(self, node: Node) -> bool:
        """At the start of a text, keys and values may go to their products by another way."""
        return node in self._presents or self._probe.past == 0

    def _past_of(self, present: Node) -> Node | None:
        probe, axis = self._probe, open_axis(present.shape)
        lengths = [x.shape[axis] for x in present.inputs if axis is not None]
        if present.op != p.Concat(axis or 0) or lengths != [probe.past, probe.tokens]:
            return None
        view = view_of(probe, present.inputs[0], probe.pasts.__contains__)
        return view.source if view and view.is_whole else None

    def _heads(self, mix: Node) -> list[Head]:
        if not self._has_heads(mix):
            raise Unknown(mix)
        return self._scores.heads(mix.inputs[0])

    def _attention(self, mix: Node) -> Attention:
        heads = self._heads(mix)
        product, count = heads[0].product, len(heads)
        if len({x._replace(slope=0, sink=0) for x in heads}) > 1 or not self._has_heads(product):
            raise Refused(f"the heads of {mix.origin.name!r} differ in their scale or window")
        keys, values = self._products[product], self._products[mix]
        keys = keys._replace(features=keys.features.swapaxes(-1, -2))
        q, k, v = self._unscaled(product.inputs[0]), self._new(keys), self._new(values)
        is_alike = math.prod(one_position(product.shape)) == count
        if not (is_alike and (scale := heads[0].scale * q.scale * k.scale) and v.scale == 1):
            raise Unknown(mix)
        q_rows, k_rows, v_rows = (_by_heads(x.features, count) for x in (q, k, v))
        group = max(n for n in range(1, count + 1) if _share(k_rows, n) and _share(v_rows, n))
        return Attention(
            self._probe.pasts[past := self._presents[keys.source]],
            past.dtype,
            self._operand(q.source, q_rows),
            self._operand(k.source, k_rows[::group]),
            self._operand(v.source, v_rows[::group]),
            [head._replace(scale=scale) for head in heads],
            mix,
            self._result(mix),
        )

    def _has_heads(self, product: Node) -> bool:
        """Whether the left operand is `[*heads, tokens, depth]`."""
        *heads, tokens, _ = product.inputs[0].shape
        return tokens == self._probe.tokens and all(isinstance(n, int) and n for n in heads)

    def _named(self, node: Node) -> View:
        if not (view := view_of(self._probe, node, self._names.__contains__)):
            raise Unknown(node)
        return view

    def _unscaled(self, node: Node) -> View:
        """The attention scales its queries as it reads them, which saves a kernel."""
        view = self._named(node)
        earlier = view_of(
            self._probe, view.source, lambda x: x is not view.source and x in self._names
        )
        return view.of(earlier) if earlier and earlier.scale != 1 else view

    def _new(self, cached: View) -> View:
        """The step's own part of what a product reads of a cache."""
        return cached.of(self._named(cached.source.inputs[1]))

    def _operand(self, node: Node, features: Array) -> Operand:
        return Operand(name := self._names[node], self._probe.values[name], features)

    def _result(self, mix: Node) -> str:
        for node in self._results[mix.origin.name]:
            if (view := view_of(self._probe, node, lambda x: x is mix)) and view.is_whole:
                return self._names[node]
        raise Unknown(mix)


def _by_heads(features: Array, count: int) -> Array:
    """A row for each head. A product repeats an operand that has fewer batch axes."""
    rows = features.reshape(-1, features.shape[-1])
    return np.repeat(rows, count // len(rows), 0)


def _share(rows: Array, group: int) -> bool:
    """Whether the heads in each group of so many neighbours read the same."""
    return len(rows) % group == 0 and np.array_equal(np.repeat(rows[::group], group, 0), rows)
