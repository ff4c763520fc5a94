"""Rewrites a graph so that it computes only the spans of its texts.

Work on single tokens sees one long text, in which all spans follow each other, so tiles and threads
are as full as they can be. Each attention becomes a loop whose rounds take a text each, and so
costs the square of that text's own length. A batch without padding is one round.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Body, While
from onnxjit.compiler.graph.node import Node, Origin, Primitive, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopOperand
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.compiler.passes.padding import spans
from onnxjit.compiler.passes.padding.attention import Attention
from onnxjit.compiler.passes.padding.axes import Layout, Role, resized
from onnxjit.compiler.passes.padding.demand import Demand, Form, Want
from onnxjit.compiler.passes.padding.margins import Margins
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.compiler.passes.simplify import simplifying
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

QUERIES_ARE_SMALL = "padding.small"
"""The symbol that is 1 if the margins have held for all queries of the run, and otherwise 0."""

_TOKENS = "padding.tokens"

_TEXT, _ROW, _FIRST = (dims.symbol(f"padding.{x}", low=0) for x in ("text", "row", "first"))
"""A round's first text, its first packed row, and its first position. All loops have the same
symbols, so that tuning takes their kernels for one problem."""


class Packing:
    def __init__(self, graph: PrimitiveGraph, demand: Demand, margins: Margins) -> None:
        self._graph, self._demand, self._margins = graph, demand, margins
        self._emit, self._effects = simplifying(), list[Node]()
        self._emit.origin = next(iter(margins.each)).scores.node.origin
        self._masks = spans.Masks(self._emit, margins.each)
        self._texts, self._keys = self._masks.shape
        everything = self._texts * self._keys
        self._rows = dims.symbol(_TOKENS, dims.hint(everything))
        is_padded = dims.minimum(dims.maximum(everything - self._rows, 0), 1)
        self._together = dims.maximum(self._texts - self._texts * is_padded, 1)
        """How many texts a round takes."""
        self._length = dims.symbol(
            "padding.length", dims.hint(self._keys), high=dims.bounds(self._keys)[1]
        )
        """That of the round's texts."""
        self._epochs = {x: 1 + 3 * number for number, x in enumerate(margins.each)}
        """The epoch of each loop. Its body has the next two, and its result the third."""
        self._made: dict[Want, Node] = {}
        self._number_the_tokens(self._masks.span(margins, demand))

    def graph(self) -> PrimitiveGraph:
        made, outputs = self._made, {}
        limited = (x for x, margin in self._margins.each.items() if margin.queries)
        queries = {x: self._demand.queries(x) for x in limited}
        for want in dict.fromkeys(self._demand.order):
            made[want] = self._make(want, self._demand.operands[want])
        for name, want in self._demand.outputs.items():
            x = outputs[name] = made[want]
            if want.form is Form.SPREAD:
                self._at(want.node.origin, x)
                outputs[name] = self._masks.zero_padding(x, want.marks)
        self._check_queries(queries)
        return PrimitiveGraph(self._graph.inputs, outputs, tuple(self._effects))

    def _at(self, origin: Origin, *operands: Node, epoch: int = 1) -> None:
        """Gives the next nodes the earliest epoch in which their sizes are known."""
        epoch = max((epoch, *(x.origin.epoch for x in operands)))
        self._emit.origin = dataclasses.replace(origin, epoch=epoch)

    def _number_the_tokens(self, span: spans.Span) -> None:
        emit, shape, everything = self._emit, self._masks.shape, self._texts * self._keys
        self._spans = emit(p.Concat(1), span.first, emit.map("sub", span.end, span.first))
        positions = emit(p.Ramp(shape, 0, (0, 1)))
        inside = emit.map("le", span.first, positions), emit.map("lt", positions, span.end)
        flags = emit.reshape(emit(p.Cast(I64), emit.map("and", *inside)), (everything,))
        counts = emit(p.Scan(0), flags)
        self._effects.append(emit(p.Read((_TOKENS,)), self._part(counts, {0: (everything - 1, 1)})))
        self._at(emit.origin)
        rows = emit.map("max", emit.map("sub", counts, 1), 0)
        self._row_of = emit.reshape(rows, shape)
        """For each position, its packed row, or outside the spans a neighbour's."""
        places = emit.map("mul", emit(p.Ramp((everything,), 0, (1,))), flags)
        blank = emit.spread(emit.constant(0, I64), (self._rows,))
        places = emit(Scatter((None,), "max"), blank, places, rows)
        keys = emit(p.Ramp((), self._keys, ()))
        self._places = {
            Role.TEXT: emit.map("div", places, keys),
            Role.TOKEN: emit.map("rem", places, keys),
        }
        """For each packed row, its text and its position."""

    def _part(self, x: Node, ranges: dict[int, tuple[Dim, Dim]]) -> Node:
        """A slice, from the start and the size along some axes."""
        starts, shape = zip(*(ranges.get(a, (0, n)) for a, n in enumerate(x.shape)), strict=True)
        return self._emit(p.Slice(shape, starts, (1,) * len(shape)), x)

    def _sizes(self, want: Want) -> dict[Role, Dim]:
        if want.form is Form.PACKED:
            return {Role.TEXT: 1, Role.QUERY: self._rows, Role.TOKEN: self._rows}
        if not want.attention:
            return {}
        return {Role.TEXT: self._together, Role.QUERY: self._length, Role.TOKEN: self._length}

    def _make(self, want: Want, wants: Sequence[Want]) -> Node:
        node, operands = want.node, [self._made[x] for x in wants]
        is_converted = bool(wants) and wants[0].node is node
        if want.form is Form.WHOLE and not is_converted and tuple(operands) == node.inputs:
            return node
        if is_converted and (attention := wants[0].attention):
            return self._looped(want, wants[0], attention)
        epoch = self._epochs[want.attention] + 2 if want.attention else 1
        self._at(node.origin, *operands, epoch=epoch)
        if node in self._demand.picks and want.form is Form.WHOLE:
            return self._picked(node, wants[0])
        sizes = self._sizes(want)
        if not is_converted:
            op: Primitive = resized(node, want.marks, sizes) if want.marks else node.op
            return self._emit(op, *operands)
        layout = Layout(node.shape, want.marks)
        x = self._emit.reshape(operands[0], layout.split(self._sizes(wants[0])))
        if want.attention:
            x = self._cropped(x, layout, wants[0].form)
        elif want.form is Form.PACKED:
            x = self._packed(x, layout)
        else:
            x = self._spread(x, layout, self._row_of)
        return self._emit.reshape(x, layout.merged(sizes))

    def _packed(self, x: Node, layout: Layout) -> Node:
        emit, shape = self._emit, layout.split({Role.TEXT: 1, Role.TOKEN: self._rows})
        token = layout.axis[Role.TOKEN]
        column = tuple(n if axis == token else 1 for axis, n in enumerate(shape))
        picked = {a: self._places[role] for role, a in layout.axis.items() if x.shape[a] != 1}
        follows = tuple(None if axis in picked else axis for axis in range(len(shape)))
        indices = (emit.spread(emit.reshape(one, column), shape) for one in picked.values())
        return emit(p.Gather(follows), x, *indices)

    def _spread(self, x: Node, layout: Layout, rows: Node) -> Node:
        """The packed rows with these numbers, which are `[texts, positions]`."""
        emit, text, token = self._emit, layout.axis[Role.TEXT], layout.axis[Role.TOKEN]
        shape = layout.split({Role.TOKEN: rows.shape[1]})
        kept = [axis for axis in range(len(shape)) if axis != text]
        data = emit.reshape(x, tuple(x.shape[axis] for axis in kept))
        follows = tuple(None if axis == token else axis for axis in kept)
        return emit(p.Gather(follows), data, spans.along(emit, rows, layout, shape))

    def _picked(self, node: Node, source: Want) -> Node:
        assert isinstance(node.op, p.Slice)
        layout, axis = Layout(source.node.shape, source.marks), source.marks[-1].axis
        x = self._emit.reshape(self._made[source], layout.split(self._sizes(source)))
        rows = self._part(self._row_of, {1: (node.op.starts[axis], node.shape[axis])})
        return self._emit.reshape(self._spread(x, layout, rows), node.shape)

    def _cropped(self, x: Node, layout: Layout, source: Form) -> Node:
        text = layout.axis[Role.TEXT]
        tokens = [axis for axis in layout.axis.values() if axis != text]
        if source is Form.WHOLE:
            texts = {text: (_TEXT, self._together)} if x.shape[text] != 1 else {}
            return self._part(x, texts | dict.fromkeys(tokens, (_FIRST, self._length)))
        (token,), emit = tokens, self._emit
        x = self._part(x, {token: (_ROW, self._together * self._length)})
        x = _moved(emit, x, (text, token))
        x = emit.reshape(x, (self._together, self._length, *x.shape[2:]))
        return _moved_back(emit, x, (text, token))

    def _looped(self, want: Want, inner: Want, attention: Attention) -> Node:
        """Closes an attention's loop, each round of which appends its rows to those before."""
        emit, epoch, origin = self._emit, self._epochs[attention], want.node.origin
        self._at(origin, epoch=epoch + 1)
        span = self._part(self._spans, {0: (_TEXT, 1)})
        read = emit(p.Read((str(_FIRST), str(self._length))), span)
        self._at(origin, epoch=epoch + 2)
        layout = Layout(want.node.shape, inner.marks)
        leading = tuple(layout.axis.values())
        x = _moved(emit, emit.reshape(self._made[inner], layout.split(self._sizes(inner))), leading)
        width: Shape = x.shape[len(leading) :]
        x = emit.reshape(x, (dims.product(x.shape[: len(leading)]), *width))
        done, rows = (_ROW, self._rows) if leading[1:] else (_TEXT, self._texts)
        state = emit(p.Concat(0), emit(LoopOperand((done, *width), x.dtype, 0)), x)
        onward = _TEXT + self._together, _ROW + self._together * self._length
        body = Body(range(epoch + 1, epoch + 3), 1, 1, onward)
        variables = str(_TEXT), str(_ROW)
        owned = frozenset((*variables, str(_FIRST), str(self._length)))
        stop = _TEXT + 1 - self._texts
        op = While((body,), (), 1, f"padding.{epoch}", variables, (0, 0), stop, (), owned)
        self._at(origin, epoch=epoch)
        self._effects.append(flow := emit(op, emit.constant(np.zeros(0, x.dtype)), read, state))
        self._at(origin, epoch=epoch + 3)
        y = emit(p.Result((rows, *width), x.dtype, 0), flow)
        y = emit.reshape(y, (*[1] * len(leading[1:]), *y.shape))
        return emit.reshape(_moved_back(emit, y, leading), layout.merged(self._sizes(want)))

    def _check_queries(self, queries: Mapping[Attention, Want]) -> None:
        """Reads back whether the margins have held. If not, the run fails a guard."""
        emit, flags = self._emit, []
        for attention, want in queries.items():
            x, margin = self._made[want], self._margins.each[attention]
            self._at(x.origin, x)
            flags.append(spans.holds_for_all(emit, spans.is_small(emit, margin, x)))
        if flags:
            self._at(emit.origin, *flags, *self._effects, epoch=3 * len(self._epochs) + 1)
            all_hold = functools.reduce(functools.partial(emit.map, "and"), flags)
            self._effects.append(emit(p.Read((QUERIES_ARE_SMALL,)), emit(p.Cast(I64), all_hold)))


def _order(rank: int, leading: Sequence[int]) -> tuple[int, ...]:
    return (*leading, *(axis for axis in range(rank) if axis not in leading))


def _moved(emit: Emit, x: Node, leading: Sequence[int]) -> Node:
    """The tensor with these axes first."""
    return emit(p.Transpose(_order(len(x.shape), leading)), x)


def _moved_back(emit: Emit, x: Node, leading: Sequence[int]) -> Node:
    order = _order(len(x.shape), leading)
    return emit(p.Transpose(tuple(map(order.index, range(len(order))))), x)
