"""Lowers a decoder for one sequence, with a mask of ones, and a past and a step of any length."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorShapeProto, ValueInfoProto

from onnxjit.compiler.faults import Signal
from onnxjit.compiler.frontend.decoders.kv_caches import past_inputs
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import lower
from onnxjit.compiler.graph.node import Node
from onnxjit.generation.layout import POSITIONS
from onnxjit.generation.packing.draft import Draft, Refused
from onnxjit.generation.packing.spelled.elements import Elements
from onnxjit.generation.packing.spelled.linear import Linear, Region, holds, is_zero, split
from onnxjit.plan import dims
from onnxjit.plan.records import Guard
from onnxjit.storage.source import Change

PAST, TOKENS, ROW = map(Linear.variable, ("past", "tokens", "row"))
"""The two lengths, and the place of a token in its step."""

_Size = TensorShapeProto.Dimension

_LONGEST = 1 << 24
"""Stands for the context of a model whose configuration gives none."""


def pasts_of(draft: Draft, nodes: Iterable[NodeProto]) -> dict[str, int]:
    """The inputs that a node appends to, each with the axis of its positions."""
    pasts = {}
    for node in nodes:
        if node.op_type == "Concat" and len(node.input) == 2 and node.attribute:
            past = node.input[0]
            if (maker := draft.producers.get(past)) and maker.op_type in ("Cast", "Identity"):
                past = maker.input[0]
            pasts[past] = node.attribute[0].i
        elif node.op_type in ("Attention", "MultiHeadAttention"):
            pasts.update(dict.fromkeys(past_inputs(node), -2))
    shapes = {name: draft.port(name).shape or () for name in pasts if name in draft.inputs}
    return {
        name: axis % len(shape)
        for name, shape in shapes.items()
        if len(shape) > 2 and -len(shape) <= (axis := pasts[name]) < len(shape)
        if not isinstance(shape[axis], int)
    }


class Probe:
    def __init__(self, draft: Draft, pasts: Mapping[str, int], has_past: bool = True) -> None:
        self._draft, self._pasts, self._has_past = draft, pasts, has_past
        try:
            lowered = lower(Model(draft.about.source.changed(Change("probe", edit=self._edit))))
        except Signal:
            raise Refused("its form depends on its inputs") from None
        graph = lowered.graph
        self.values: Mapping[str, Node] = {**graph.inputs, **graph.outputs}
        """Every value that the model's outputs need, each after those that it is made from."""
        self.outputs = [graph.outputs[x.name] for x in draft.model.graph.output]
        self.pasts = {graph.inputs[name]: name for name in pasts}
        first, axis = next(iter(pasts.items()))
        self.past = graph.inputs[first].shape[axis]
        self.tokens = graph.inputs[draft.about.decoder.tokens].shape[1]
        self.lengths = {name: x for n, x in self._lengths() for name in dims.symbols(n)}
        self.elements = Elements(self.lengths)
        self.limit = draft.about.limit or _LONGEST
        self.steps: Region = frozenset([PAST, TOKENS - 1, (PAST + TOKENS) * -1 + self.limit])
        """Every past and every step that the context has room for."""
        self.steps |= set() if has_past else {PAST * -1}
        self.rows = self.steps | {ROW, TOKENS - ROW - 1}
        if len(self.lengths) != 1 + has_past or any(dims.terms(n)[1:] for n, _ in self._lengths()):
            raise Refused("it takes only some lengths of its past, or of a step")
        if not all(map(self._always_holds, lowered.guards)):
            raise Refused(f"it does not treat all lengths up to {self.limit} alike")

    def _lengths(self) -> Sequence[tuple[dims.Dim, Linear]]:
        return (self.past, PAST), (self.tokens, TOKENS)

    def _always_holds(self, guard: Guard) -> bool:
        """Other symbols are the sizes of the caches, and counts that depend on the data."""
        if not dims.symbols(guard.dim) <= self.lengths.keys():
            is_declared = guard.relation == "==" and len(dims.terms(guard.dim)) <= 2
            return is_declared or dims.symbols(self.past).isdisjoint(dims.symbols(guard.dim))
        if (pieces := self.elements.sizes(guard.dim, self.steps)) is None:
            return False
        if guard.relation == "!=":
            cuts = ((cut, x) for part, x in pieces for cut in split(part, x))
            return all(not is_above or holds(part, x - 1) for (part, is_above), x in cuts)
        return all((holds if guard.relation == ">=" else is_zero)(*piece) for piece in pieces)

    def _edit(self, model: ModelProto) -> None:
        """Gives the model the draft's nodes, and makes every value an output."""
        _tie_inputs(draft := self._draft.copy(), self._pasts, self._has_past)
        wanted = [x.name for x in model.graph.output]
        nodes = draft.needed(wanted)
        names = dict.fromkeys(name for node in nodes for name in node.output if name)
        names.update(dict.fromkeys(wanted))
        for field in ("node", "input", "output", "value_info"):
            model.graph.ClearField(field)
        model.graph.node.extend(nodes)
        model.graph.input.extend(draft.inputs.values())
        model.graph.output.extend(ValueInfoProto(name=name) for name in names)


def _tie_inputs(draft: Draft, pasts: Mapping[str, int], has_past: bool) -> None:
    """Computes the mask and the positions from the two lengths, as `Context` feeds them."""
    decoder, tokens = draft.about.decoder, draft.port(draft.about.decoder.tokens)
    if len(tokens.shape or ()) != 2 or isinstance((tokens.shape or ())[1], int):
        raise Refused(f"its {tokens.name!r} is no matrix of any width")
    draft.input(tokens.name, (1, "tokens"), np.dtype(tokens.dtype))
    for name, axis in pasts.items():
        size = _Size(dim_param="past") if has_past else _Size(dim_value=0)
        draft.inputs[name].type.tensor_type.shape.dim[axis].CopyFrom(size)

    def length(name: str, axis: int) -> str:
        return draft.add("Gather", draft.add("Shape", name), draft.constant(axis))

    past = length(*next(iter(pasts.items())))
    total, one = draft.add("Add", past, length(tokens.name, 1)), draft.constant(1)
    fed = {
        decoder.mask: draft.add("Expand", one, draft.add("Reshape", total, draft.constant([1]))),
        POSITIONS: draft.add("Range", past, total, one),
    }
    for name in fed.keys() & draft.inputs.keys():
        *rows, _ = draft.port(name).shape or (1, 1)
        shape = [n if isinstance(n, int) else 1 for n in rows] + [1]
        kind = draft.inputs.pop(name).type.tensor_type.elem_type
        spread = draft.add("Expand", fed[name], draft.constant(shape))
        draft.add("Cast", spread, to=kind, output=name)
