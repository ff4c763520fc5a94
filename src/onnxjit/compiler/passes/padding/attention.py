"""Finds attention under a mask that comes from the inputs, and parts the mask from the scores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, ancestry
from onnxjit.compiler.passes.fold import scalar_value, under_views
from onnxjit.compiler.passes.padding.axes import Mark, Marks, Role
from onnxjit.compiler.passes.padding.magnitudes import Bound, Magnitudes
from onnxjit.compiler.passes.softmax import operands_of, softmax_of
from onnxjit.compiler.walk import postorder
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

T = TypeVar("T")

LEAST_PENALTY = 1000
"""A term that lowers a score by less is a bias, and no mask."""


class Costs:
    """Tells the nodes that are cheap to compute at every position from those that are not."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.fed: dict[Node, frozenset[Node]] = {}
        """The nodes that depend on inputs, each with those."""
        self.heavy: set[Node] = set()
        """The nodes that do so through a product."""
        for node in nodes:
            own = frozenset([node] if isinstance(node.op, p.Input) else ())
            if sources := own.union(*(self.fed.get(x, ()) for x in node.inputs)):
                self.fed[node] = sources
                if isinstance(node.op, p.ANCHORS) or not self.heavy.isdisjoint(node.inputs):
                    self.heavy.add(node)

    def is_light(self, node: Node) -> bool:
        """Whether it follows from the inputs without a product, as a mask does."""
        return node in self.fed and node not in self.heavy


@frozen(eq=False)
class Scores:
    """The scores as a sum of two parts: a *penalty*, which is light, and all the rest."""

    node: Node
    costs: Costs

    def _parts(self, node: Node) -> Sequence[Node]:
        """The operands among which the node's value divides."""
        name = node.op.name if isinstance(node.op, p.Map) else ""
        if name in ("add", "sub"):
            return node.inputs if node in self.costs.heavy or _adds_a_bias(node, self.costs) else ()
        if name == "select":
            is_mask = node in self.costs.heavy and node.inputs[0] not in self.costs.heavy
            return node.inputs[1:] if is_mask else ()
        if name in ("mul", "div") and (scalar_value(node.inputs[1]) or 0) > 0:
            return node.inputs[:1] if node in self.costs.heavy else ()
        keeps = isinstance(node.op, p.Broadcast) or (
            isinstance(node.op, p.Cast) and node.inputs[0].dtype.kind in "fV"
        )
        return node.inputs if keeps and node in self.costs.fed else ()

    @functools.cached_property
    def _terms(self) -> list[Node]:
        return postorder([self.node], self._parts)

    def _is_penalty(self, term: Node) -> bool:
        is_fill = abs(scalar_value(term) or 0) >= LEAST_PENALTY
        return is_fill or self.costs.is_light(term)

    def penalty(self, take: Callable[[Node], T], combine: Callable[..., T]) -> T | None:
        """Folds the penalty from its terms. `combine` takes a map's name and its operands, of which
        one may be None for a 0."""
        found: dict[Node, T | None] = {}
        for node in self._terms:
            parts = [found[x] for x in self._parts(node)]
            if not parts:
                found[node] = take(node) if self._is_penalty(node) else None
            elif all(x is None for x in parts) or not isinstance(node.op, p.Map):
                found[node] = parts[0]
            elif node.op.name == "select":
                found[node] = combine("select", take(node.inputs[0]), *parts)
            else:
                factor = [take(node.inputs[1])] if len(parts) == 1 else []
                found[node] = combine(node.op.name, *parts, *factor)
        return found[self.node]

    def rest(self, magnitude: Callable[[Node], float]) -> float:
        """The greatest magnitude of the part that is no penalty."""
        found: dict[Node, float] = {}
        for node in self._terms:
            parts = [found[x] for x in self._parts(node)]
            if not parts:
                found[node] = 0 if self._is_penalty(node) else magnitude(node)
            elif node.op in (p.Map("mul"), p.Map("div")):
                factor = scalar_value(node.inputs[1]) or 1
                found[node] = parts[0] * (factor if node.op == p.Map("mul") else 1 / factor)
            else:
                found[node] = sum(parts)
        return found[self.node]

    @functools.cached_property
    def masks(self) -> list[Node]:
        """The light nodes that the penalty is made from."""
        taken = self.penalty(lambda x: [x], lambda _, *parts: [y for x in parts for y in x or ()])
        return [x for x in taken or () if x in self.costs.fed]

    def depth(self, of_masks: Magnitudes) -> float:
        """The most that the penalty seems to take off a score."""

        def deepest(name: str, *parts: float | None) -> float:
            a, b = (x or 0 for x in parts[-2:])
            return a * b if name == "mul" else a / b if name == "div" else max(a, b)

        return self.penalty(lambda x: of_masks[x].magnitude, deepest) or 0


def _adds_a_bias(node: Node, costs: Costs) -> bool:
    """Whether a light sum has a term that is as large as the scores, and is no part of the mask."""
    others = (x for x in node.inputs if x not in costs.fed)
    return node in costs.fed and any(set(under_views(x).shape) - {1} for x in others)


@frozen(eq=False)
class Attention:
    """A product of values with a softmax of masked scores."""

    mix: Node
    scores: Scores
    texts: Dim
    sums: frozenset[Node]
    """The softmax's reductions over the keys."""
    inside: frozenset[Node]
    """The nodes from the batched products to the softmax's result."""
    depth: float

    @property
    def keys(self) -> Dim:
        return self.scores.node.shape[-1]

    @functools.cached_property
    def has_all_queries(self) -> bool:
        """Whether each key has a query. A classifier's last layer has only the first, and
        queries from other inputs are other tokens, even if they are as many."""
        fed = self.scores.costs.fed
        pairs = ([fed.get(x) for x in one.inputs[:2]] for one in self.products)
        return self.scores.node.shape[-2] == self.keys and any(a == b for a, b in pairs)

    @property
    def products(self) -> list[Node]:
        return [x for x in self.inside if isinstance(x.op, p.MatMul)]

    def marks(self) -> Marks:
        """Those of the result."""
        shape = self.mix.shape
        texts = Mark(Role.TEXT, self.texts, 0, shape[0] // self.texts)
        queries = Mark(Role.QUERY, self.keys, len(shape) - 2)
        return (texts,) * (self.texts != 1) + (queries,) * self.has_all_queries


def masked_attentions(nodes: Sequence[Node], costs: Costs) -> Mapping[Node, Attention]:
    """Those over the same texts as most of them are, by their results."""
    of_masks, alike = Magnitudes(Bound(0, 1), {}), dict[object, dict[Node, Attention]]()
    for node in nodes:
        if isinstance(node.op, p.MatMul) and (found := _attention(node, costs, of_masks)):
            alike.setdefault((found.texts, found.keys), {})[node] = found
    return max(alike.values(), key=len, default={})


def weights_of(mix: Node) -> Node:
    """The left operand, before any reshape of its batch."""
    weights = mix.inputs[0]
    if isinstance(weights.op, p.Reshape) and weights.inputs[0].shape[-2:] == weights.shape[-2:]:
        return weights.inputs[0]
    return weights


def _attention(mix: Node, costs: Costs, of_masks: Magnitudes) -> Attention | None:
    if len(mix.inputs) > 2 or len(mix.inputs[1].shape) < 3:
        return None
    if not (softmax := softmax_of(weights := weights_of(mix))) or weights.shape[-1] == 1:
        return None
    scores = Scores(softmax.scores, costs)
    if not scores.masks or (depth := scores.depth(of_masks)) < LEAST_PENALTY:
        return None
    sources = [x for x in ancestry(scores.masks) if isinstance(x.op, p.Input) and x.shape]
    texts = sources[0].shape[0] if sources and weights.shape[0] != 1 else 1
    if any(dims.exact_quotient(x.shape[0], texts) is None for x in (mix, weights)):
        return None
    inside: set[Node] = set()
    for node in postorder([weights], lambda x: () if isinstance(x.op, p.ANCHORS) else x.inputs):
        is_product = isinstance(node.op, p.MatMul) and len(node.inputs[1].shape) > 2
        if (is_product and node in costs.heavy) or not inside.isdisjoint(node.inputs):
            inside.add(node)
    own = postorder([weights], lambda x: x.inputs if x in inside and x is not scores.node else ())
    sums = [x for x in own if isinstance(x.op, p.Reduce) and x in inside and x is not scores.node]
    # Any further sum, or a sink's term, would be part of a softmax that is not the plain one.
    if len(sums) != 2 or any(operands_of(x, "add") for x in own if x is not scores.node):
        return None
    return Attention(mix, scores, texts, frozenset(sums), frozenset(inside), depth)
