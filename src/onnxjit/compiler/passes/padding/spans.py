"""Emits the small kernels that read the masks in each run, and find each text's *span*: the
positions from its first token that matters to its last.

They compute the model's own penalties, so it does not matter how a mask is spelled, or what values
it holds. A text whose padding might show keeps all its positions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onnxjit.compiler.dtypes import BOOL, F32, I32, sum_type
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, ancestry
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.compiler.passes.padding.attention import LEAST_PENALTY, Attention
from onnxjit.compiler.passes.padding.axes import Layout, Marks, Role
from onnxjit.compiler.passes.padding.demand import Demand, Form
from onnxjit.compiler.passes.padding.margins import ANCHOR, LARGEST_INPUT, Margin, Margins
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import DType


class Span(NamedTuple):
    """Both are int64 of `[texts, 1]`. No span is empty."""

    first: Node
    end: Node


def cast(emit: Emit, x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else emit(p.Cast(dtype), x)


def along(emit: Emit, x: Node, layout: Layout, shape: Shape) -> Node:
    """A tensor of `[texts, tokens]`, spread over a split shape."""
    text, token = layout.axis[Role.TEXT], layout.axis[Role.TOKEN]
    sizes = {text: x.shape[0], token: x.shape[1]}
    x = x if text < token else emit(p.Transpose((1, 0)), x)
    return emit.spread(emit.reshape(x, tuple(sizes.get(a, 1) for a in range(len(shape)))), shape)


def is_small(emit: Emit, margin: Margin, queries: Node) -> Node:
    """Whether the margin holds for each of these queries."""
    sizes = emit.map("abs", cast(emit, queries, sum_type(queries.dtype)))
    return emit.map("le", emit(p.Reduce("add", (len(sizes.shape) - 1,)), sizes), margin.most)


def holds_for_all(emit: Emit, flags: Node) -> Node:
    return emit.reshape(_fold(emit, "min", flags, *range(len(flags.shape))), ())


def _fold(emit: Emit, name: str, x: Node, *axes: int) -> Node:
    if not (moving := tuple(axis for axis in axes if x.shape[axis] != 1)):
        return x
    folded = emit(p.Reduce(name, moving), cast(emit, x, I32 if x.dtype == BOOL else x.dtype))
    return cast(emit, folded, x.dtype)


class Masks:
    """What a run's masks say of its texts. Flags of tokens broadcast to `[texts, tokens]`."""

    def __init__(self, emit: Emit, attentions: Iterable[Attention]) -> None:
        self._emit, attentions = emit, list(attentions)
        self.shape = attentions[0].texts, attentions[0].keys
        self.penalties = {x: self._penalty(x) for x in attentions}
        """Each is `[texts, heads, queries, keys]`, with a size of 1 wherever it repeats."""

    def _penalty(self, attention: Attention) -> Node:
        emit, wide = self._emit, sum_type(attention.scores.node.dtype)

        def take(x: Node) -> Node:
            x = x.inputs[0] if isinstance(x.op, p.Broadcast) else x
            return x if x.dtype == BOOL else cast(emit, x, wide)

        def combine(name: str, *parts: Node | None) -> Node:
            if name == "add" and None in parts:
                return next(filter(None, parts))
            return emit.map(name, *(x or emit.constant(0, wide) for x in parts))

        x = attention.scores.penalty(take, combine)
        assert x
        texts = 1 if x.shape[0] == 1 else attention.texts
        return emit.reshape(x, (texts, dims.product(x.shape[:-2]) // texts, *x.shape[-2:]))

    def _any(self, flags: Iterable[Node]) -> Node:
        return functools.reduce(functools.partial(self._emit.map, "or"), dict.fromkeys(flags))

    def _open(self, penalty: Node, hiding: float) -> Node:
        """The keys that some query may see."""
        emit = self._emit
        flags = _fold(emit, "max", emit.map("not", emit.map("le", penalty, -hiding)), 1, 2)
        return emit.reshape(flags, (flags.shape[0], flags.shape[3]))

    def _real(self) -> Node:
        """The tokens that are no padding. EmbedLayerNormalization only counts a mask's ones, and
        attention then takes that many first tokens. There they are those that have a one."""
        masks = (x for attention in self.penalties for x in attention.scores.masks)
        fused = (
            x for x in ancestry(masks) if x.origin.operator.endswith("EmbedLayerNormalization")
        )
        counts = (x for x in fused if x.op == p.Reduce("add", (1,)))
        if flags := [x.inputs[0] for x in counts if x.inputs[0].shape == self.shape]:
            return self._emit.map("not", self._emit.map("eq", flags[0], 0))
        return self._any(self._open(penalty, LEAST_PENALTY) for penalty in self.penalties.values())

    def zero_padding(self, x: Node, marks: Marks) -> Node:
        emit, layout = self._emit, Layout(x.shape, marks)
        real, split = self._real(), emit.reshape(x, layout.split({}))
        return emit.reshape(
            emit.map("select", along(emit, real, layout, split.shape), split, 0), x.shape
        )

    def span(self, margins: Margins, demand: Demand | None = None) -> Span:
        """Without a demand, it is the span of the keys, and all queries count."""
        emit, hiding = self._emit, dict[Node, float]()
        for attention, penalty in self.penalties.items():
            hiding[penalty] = max(hiding.get(penalty, 0), margins.each[attention].hiding)
        keys = [self._open(*x) for x in hiding.items()]
        wanted = emit.spread(
            self._any([*keys, *(self._read(demand) if demand else ())]), self.shape
        )
        shows = self._any(
            [
                *(
                    self._may_show(penalty, wanted if demand and x.has_all_queries else None)
                    for x, penalty in self.penalties.items()
                ),
                *(emit.map("not", self._fits(x)) for x in margins.inputs),
            ]
        )
        wanted = emit.map("or", wanted, shows)
        length, positions = self.shape[1], emit(p.Ramp(self.shape, 0, (0, 1)))
        after = emit.map("add", positions, 1)
        end = emit(p.Reduce("max", (1,)), emit.map("select", wanted, after, 1))
        others = emit.map("select", wanted, positions, emit(p.Ramp((), length, ())))
        return Span(
            emit.map("min", emit(p.Reduce("min", (1,)), others), emit.map("sub", end, 1)), end
        )

    def _fits(self, fed: Node) -> Node:
        emit = self._emit
        size = emit.map("abs", cast(emit, fed, F32))
        return holds_for_all(emit, emit.map("le", size, LARGEST_INPUT))

    def _may_show(self, penalty: Node, queries: Node | None) -> Node:
        """For each text, whether any query may get NaN, or one of these `queries` has only masked
        keys, among which it would spread its weight."""
        emit = self._emit
        peak = _fold(emit, "max", penalty, 3)
        is_lost = emit.map("not", emit.map("le", emit.filled(peak, ANCHOR), peak))
        is_finite = emit.map("lt", emit.map("abs", peak), math.inf)
        is_lost, is_nan = (
            emit.reshape(_fold(emit, "max", x, 1), (peak.shape[0], peak.shape[2]))
            for x in (is_lost, emit.map("not", is_finite))
        )
        is_lost = emit.map("and", is_lost, queries) if queries else is_lost
        return _fold(emit, "max", emit.map("or", is_lost, is_nan), 1)

    def _read(self, demand: Demand) -> Iterable[Node]:
        """The tokens whose own results are read."""
        emit = self._emit
        if any(want.form is Form.SPREAD for want in demand.outputs.values()):
            yield self._real()
        for node, at in demand.gates.items():
            if isinstance(node.op, p.Gather):
                yield self._indexed(node, node.op, demand.tokens[node.inputs[at]])
                continue
            gate = node.inputs[at == 0]
            if node.op == p.Map("select"):
                passes = gate if at == 1 else emit.map("not", gate)
            else:
                passes = emit.map("not", emit.map("eq", gate, 0))
            if isinstance(node.op, p.MatMul):
                rows = range(1, len(gate.shape) - 1)
                yield emit.reshape(_fold(emit, "max", passes, *rows), self.shape)
            else:
                yield self._by_token(passes, demand.tokens[node.inputs[at]])
        positions = emit(p.Ramp((1, self.shape[1]), 0, (0, 1)))
        for node in demand.picks:
            assert isinstance(node.op, p.Slice)
            axis = demand.tokens[node.inputs[0]][-1].axis
            start, count = node.op.starts[axis], node.shape[axis]
            first, end = (emit(p.Ramp((), x, ())) for x in (start, start + count))
            yield emit.map("and", emit.map("le", first, positions), emit.map("lt", positions, end))

    def _indexed(self, node: Node, op: p.Gather, marks: Marks) -> Node:
        """The tokens that a gather reads. A bad index is reported in its name."""
        emit, given = self._emit, iter(node.inputs[1:])
        outer, emit.origin = emit.origin, node.origin
        indices = [next(given) if axis is None else None for axis in op.follows]
        follows = tuple(op.follows[x.axis] for x in marks)
        blank = emit.spread(emit.constant(0, I32), tuple(x.size for x in marks))
        ones = emit.spread(emit.constant(1, I32), node.shape)
        flags = emit(Scatter(follows), blank, ones, *filter(None, (indices[x.axis] for x in marks)))
        emit.origin = outer
        return emit.reshape(cast(emit, flags, BOOL), self.shape)

    def _by_token(self, flags: Node, marks: Marks) -> Node:
        """Whether any flag of each token is set."""
        emit = self._emit
        if isinstance(flags.op, p.Broadcast):
            marked = {x.axis for x in marks}
            sizes = enumerate(zip(flags.shape, flags.inputs[0].shape, strict=True))
            flags = emit.spread(
                flags.inputs[0], tuple(a if i in marked else b for i, (a, b) in sizes)
            )
        layout = Layout(flags.shape, marks)
        text, token = layout.axis[Role.TEXT], layout.axis[Role.TOKEN]
        flags = emit.reshape(flags, layout.split({}))
        others = [axis for axis in range(len(flags.shape)) if axis not in (text, token)]
        flags = emit(p.Transpose((text, token, *others)), _fold(emit, "max", flags, *others))
        return emit.reshape(flags, self.shape)


def key_counts(emit: Emit, masks: Masks, margins: Margins) -> Mapping[Node, Node]:
    """For each attention's result, how many of each text's keys it needs."""
    ends, counts = masks.span(margins).end, {}
    for attention, margin in margins.each.items():
        own = ends
        if margin.queries:
            small = is_small(emit, margin, margin.queries)
            small = emit.reshape(
                small, (masks.shape[0], dims.product(small.shape) // masks.shape[0])
            )
            own = emit.map(
                "select", _fold(emit, "min", small, 1), ends, emit(p.Ramp((), masks.shape[1], ()))
            )
        counts[attention.mix] = emit.reshape(own, masks.shape[:1])
    return counts
