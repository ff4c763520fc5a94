"""Picks how much of the padding a plan leaves out, and says why it is not more."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Flow
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopEnd
from onnxjit.compiler.passes.causal import fusible_operands, may_join_softmax
from onnxjit.compiler.passes.padding import spans
from onnxjit.compiler.passes.padding.attention import Attention, Costs, masked_attentions
from onnxjit.compiler.passes.padding.demand import Demand, Form, ReadsPadding, token_marks
from onnxjit.compiler.passes.padding.margins import Margins, Unbounded, margins_of
from onnxjit.compiler.passes.padding.packing import QUERIES_ARE_SMALL, Packing
from onnxjit.compiler.passes.simplify import simplifying
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims
from onnxjit.plan.records import Guard

_EXPONENTIALS = p.Map("exp_nonpositive"), p.Map("exp")


class Skipped(NamedTuple):
    graph: PrimitiveGraph
    note: str = ""
    """What `explain` says of the padding."""
    guards: tuple[Guard, ...] = ()


def skip_padding(
    graph: PrimitiveGraph, is_allowed: bool, objection: str, seen: Mapping[str, int]
) -> Skipped:
    """`is_allowed` makes zeros of the outputs' padded positions. An `objection` says why the
    devices cannot pack tokens.

    `seen` has the sizes that the run which needs this plan has read back.
    """
    nodes, unused = graph.nodes(), "skip_padding does nothing, since {}." * is_allowed
    if graph.may_have_empty_input():
        return Skipped(graph, unused.format("the model has a cache, or an input is empty"))
    has_softmax = any(x.op in _EXPONENTIALS for x in nodes)
    if not has_softmax or not (attentions := masked_attentions(nodes, costs := Costs(nodes))):
        return Skipped(graph, unused.format("no attention has a mask that comes from an input"))
    if any(isinstance(x.op, Flow | LoopEnd) for x in nodes):
        return Skipped(graph, "Padding is computed, since the model branches or loops.")
    return _Skipper(graph, attentions, costs, is_allowed).skipped(objection, seen)


class _Skipper:
    def __init__(
        self,
        graph: PrimitiveGraph,
        attentions: Mapping[Node, Attention],
        costs: Costs,
        is_allowed: bool,
    ) -> None:
        self._graph, self._attentions, self._costs = graph, attentions, costs
        self._is_allowed, self._tokens = is_allowed, token_marks(graph.nodes(), attentions)

    def skipped(self, objection: str, seen: Mapping[str, int]) -> Skipped:
        graph, reason, advice = self._graph, objection, ""
        if not reason and any(x.origin.epoch or isinstance(x.op, p.Step) for x in graph.nodes()):
            reason = "the model has steps in Python, or sizes that depend on data"
        if not reason and seen.get(QUERIES_ARE_SMALL) == 0:
            reason = "a run's scores were large beside its mask"
        if not reason:
            try:
                return self._packed()
            except Unbounded as unbounded:
                reason = str(unbounded)
            except ReadsPadding as reader:
                reason, advice = str(reader), self._advice()
        note = f"Padded tokens are computed, since {reason}."
        new = self._key_counts()
        note += " Attention skips them as keys." * bool(new) + advice
        return Skipped(self._rebuilt(new), note)

    def _demand(self, is_allowed: bool) -> Demand:
        demand = Demand(self._graph, self._attentions, self._tokens, self._costs, is_allowed)
        packed = (want.node for want in demand.order if want.form is Form.PACKED)
        if not any(isinstance(x.op, p.MatMul) for x in packed):
            raise ReadsPadding("no product works on them alone")
        return demand

    def _advice(self) -> str:
        try:
            self._demand(True)
        except ReadsPadding:
            return ""
        return " With skip_padding they would cost nothing, and outputs would be 0 there."

    def _packed(self) -> Skipped:
        demand = self._demand(self._is_allowed)
        wanted = (want.attention for want in demand.order if want.attention)
        used = {x.mix: x for x in filter(set(wanted).__contains__, self._attentions.values())}
        if demand.scales:  # padded tokens then have no values at all that could be bounded
            margins = Margins.trusting(used.values())
        else:
            margins = margins_of(used, (x.inputs[at] for x, at in demand.gates.items()))
        graph = Packing(self._graph, demand, margins).graph()
        is_limited = any(x.queries for x in margins.each.values())
        guard = Guard(dims.symbol(QUERIES_ARE_SMALL, low=0, high=1), "!=")
        return Skipped(graph, "Padded tokens are not computed.", (guard,) * is_limited)

    def _key_counts(self) -> Mapping[Node, Node]:
        """The number of each text's keys, for the attentions that can gain from it."""
        emit, attentions = simplifying(), self._attentions.values()
        emit.origin = next(iter(attentions)).scores.node.origin
        masks = spans.Masks(emit, attentions)
        # A mask with a row for each query hides no key from the padded ones, or is causal.
        if any(x.shape[2] != 1 for x in masks.penalties.values()) or not any(
            map(_may_skip, attentions)
        ):
            return {}
        try:
            margins = margins_of(self._attentions)
        except Unbounded:
            return {}
        # A check of fed queries, keys and values would cost a batch without padding too much.
        if sum(len(x.shape) > 2 for x in margins.inputs) >= len(attentions):
            return {}
        counts = spans.key_counts(emit, masks, margins)
        return {x.mix: counts[x.mix] for x in attentions if _may_skip(x)}

    def _rebuilt(self, counts: Mapping[Node, Node]) -> PrimitiveGraph:
        graph, new = self._graph, dict[Node, Node]()
        for node in postorder(graph.nodes(), lambda x: _operands(x, counts)):
            inputs = tuple(new[x] for x in _operands(node, counts))
            new[node] = node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)
        outputs, emit = {name: new[x] for name, x in graph.outputs.items()}, simplifying()
        for name, x in graph.outputs.items():
            if self._is_allowed and x in self._tokens:
                emit.origin = x.origin
                masks = spans.Masks(emit, self._attentions.values())
                outputs[name] = masks.zero_padding(new[x], self._tokens[x])
        return dataclasses.replace(graph.replaced(new), outputs=outputs)


def _operands(node: Node, counts: Mapping[Node, Node]) -> tuple[Node, ...]:
    return (*node.inputs, counts[node]) if node in counts else node.inputs


def _may_skip(attention: Attention) -> bool:
    weights = attention.mix.inputs[0]
    others = (x for x in postorder([weights], fusible_operands) if x not in attention.sums)
    return weights.shape[-2] != 1 and not any(may_join_softmax(x, weights) for x in others)
