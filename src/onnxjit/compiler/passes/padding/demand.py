"""The proof that padded tokens reach no output: a walk back from the outputs, which asks for each
node in the cheapest form that serves its reader."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.padding import axes
from onnxjit.compiler.passes.padding.attention import Attention, Costs
from onnxjit.compiler.passes.padding.axes import Mark, Marks, Role
from onnxjit.compiler.walk import postorder

_MOST_PICKED = 8
"""A slice of more positions is taken for a reader of all."""


class Form(enum.Enum):
    WHOLE = enum.auto()
    """As the model has it."""
    PACKED = enum.auto()
    """As one text, in which the spans of all texts follow each other."""
    SPREAD = enum.auto()
    """In the model's shape, with any other token's values outside the spans."""
    CROPPED = enum.auto()
    """The spans of the texts that one round of an attention's loop takes."""


class Want(NamedTuple):
    node: Node
    form: Form = Form.WHOLE
    marks: Marks = ()
    attention: Attention | None = None


class ReadsPadding(Exception):
    """Its argument says which reader needs every position."""


def token_marks(nodes: Sequence[Node], attentions: Mapping[Node, Attention]) -> dict[Node, Marks]:
    """The nodes that follow from attention by work on each token alone."""
    found: dict[Node, Marks] = {}
    for node in nodes:
        if (one := attentions.get(node)) and one.has_all_queries:
            found[node] = axes.as_tokens(one.marks())
        elif marks := axes.of_reader(node, found):
            found[node] = marks
    return found


class Demand:
    """What the outputs need. It raises `ReadsPadding` if that is attention's result at every
    position."""

    def __init__(
        self,
        graph: PrimitiveGraph,
        attentions: Mapping[Node, Attention],
        tokens: Mapping[Node, Marks],
        costs: Costs,
        is_allowed: bool,
    ) -> None:
        """With `is_allowed`, padded positions of outputs and of dynamic scales do not count."""
        self._attentions, self.tokens, self._costs = attentions, tokens, costs
        self._is_allowed, self._first = is_allowed, next(iter(attentions.values()))
        self.operands: dict[Want, list[Want]] = {}
        """A want's one operand may be another form of the same node."""
        self.gates: dict[Node, int] = {}
        """The nodes at which a light operand hides some tokens of the operand with this index."""
        self.picks: list[Node] = []
        """The slices of a few positions."""
        self.scales: list[Node] = []
        """The reductions of dynamic quantization, which then leave out what is not computed."""
        self.outputs = {
            name: Want(x, Form.SPREAD, tokens[x]) if is_allowed and x in tokens else Want(x)
            for name, x in graph.outputs.items()
        }
        self._blamed = {
            want: f"output {name!r} has padded positions" for name, want in self.outputs.items()
        }
        self.order = postorder(self.outputs.values(), self._visit)

    def queries(self, attention: Attention) -> Want:
        """The left operand of the attention's one product, at the tokens that are computed."""
        x = attention.products[0].inputs[0]
        texts = (Mark(Role.TEXT, attention.texts, 0, x.shape[0] // attention.texts),)
        marks = (
            *texts * (attention.texts != 1),
            Mark(Role.TOKEN, attention.keys, len(x.shape) - 2),
        )
        want = Want(x, Form.PACKED, marks) if attention.has_all_queries else Want(x)
        self._blamed.setdefault(want, _reads_all(x))
        self.order += postorder([want], lambda x: () if x in self.operands else self._visit(x))
        return want

    def _visit(self, want: Want) -> list[Want]:
        node, marks = want.node, want.marks
        if want.form is Form.SPREAD:
            operands = [Want(node, Form.PACKED, marks)]
        elif want.form is Form.PACKED:
            operands = self._packed(node, marks)
        elif want.attention:
            operands = self._cropped(node, marks, want.attention)
        else:
            operands = self._whole(want)
        is_passed_on = want.form is Form.WHOLE and node in self.tokens
        reason = self._blamed[want] if is_passed_on else _reads_all(node)
        for x in operands:
            self._blamed.setdefault(x, reason)
        self.operands[want] = operands
        return operands

    def _whole(self, want: Want) -> list[Want]:
        node, tokens = want.node, self.tokens
        if attention := self._attentions.get(node):
            if attention.has_all_queries:
                raise ReadsPadding(self._blamed[want])
            return [Want(node, Form.CROPPED, attention.marks(), attention)]
        operands = list(map(Want, node.inputs))
        if (at := self._gated(node)) is not None:
            self.gates[node], x = at, node.inputs[at]
            operands[at] = Want(x, Form.SPREAD, tokens[x])
        elif self._is_pick(node):
            self.picks.append(node)
            return [Want(node.inputs[0], Form.PACKED, tokens[node.inputs[0]])]
        elif self._is_allowed and (marks := self._scale_marks(node)):
            self.scales.append(node)
            return [Want(node.inputs[0], Form.PACKED, marks)]
        return operands

    def _gated(self, node: Node) -> int | None:
        """The operand that a light one multiplies, selects or indexes."""
        heavy = [at for at, x in enumerate(node.inputs) if x in self._costs.heavy]
        if len(heavy) != 1 or not (marks := self.tokens.get(node.inputs[at := heavy[0]])):
            return None
        if node.op == p.Map("mul") or (node.op == p.Map("select") and at):
            return at if self._costs.is_light(node.inputs[at == 0]) else None
        if isinstance(node.op, p.Gather) and at == 0:
            are_alone = all(node.inputs[0].shape[x.axis] == x.size for x in marks)
            return at if are_alone and node.op.follows[marks[-1].axis] is None else None
        if isinstance(node.op, p.MatMul) and at == 1 and self._costs.is_light(node.inputs[0]):
            texts = (Mark(Role.TEXT, self._first.texts, 0),) * (self._first.texts != 1)
            is_plain = node.inputs[1].shape[:-1] == (self._first.texts, self._first.keys)
            return (
                at
                if is_plain and marks == (*texts, Mark(Role.TOKEN, self._first.keys, 1))
                else None
            )
        return None

    def _is_pick(self, node: Node) -> bool:
        if not isinstance(op := node.op, p.Slice) or not (marks := self.tokens.get(node.inputs[0])):
            return False
        token, source = marks[-1], node.inputs[0].shape
        others = (axis for axis in range(len(source)) if axis != token.axis)
        count = op.shape[token.axis]
        is_few = isinstance(count, int) and count <= _MOST_PICKED and count != token.size
        is_alone = source[token.axis] == token.size and op.steps[token.axis] == 1
        return is_few and is_alone and all(axes.keeps(op, source, axis) for axis in others)

    def _scale_marks(self, node: Node) -> Marks:
        """The marks of the operand, if the node is the least or greatest value of a quantizer."""
        is_quantizer = node.origin.operator.startswith("DynamicQuantize")
        if not (is_quantizer and isinstance(node.op, p.Reduce) and set(node.shape) == {1}):
            return ()
        (x,), texts, keys = node.inputs, self._first.texts, self._first.keys
        leading = (Mark(Role.TEXT, texts, 0),) * (texts != 1) + (Mark(Role.TOKEN, keys, 1),)
        return self.tokens.get(x, leading if x.shape[:2] == (texts, keys) else ())

    def _packed(self, node: Node, marks: Marks) -> list[Want]:
        attention = self._attentions.get(node)
        if attention and self.tokens.get(node) == marks:
            return [Want(node, Form.CROPPED, attention.marks(), attention)]
        needs = None if attention else axes.of_operands(node, marks)
        if not needs or any(len(need) not in (0, len(marks)) for need in needs):
            return [Want(node)]
        pairs = zip(node.inputs, needs, strict=True)
        return [Want(x, Form.PACKED, need) if need else Want(x) for x, need in pairs]

    def _cropped(self, node: Node, marks: Marks, attention: Attention) -> list[Want]:
        def keys(x: Node, axis: int) -> Mark:
            return Mark(Role.TOKEN, attention.keys, len(x.shape) + axis)

        needs, roles = axes.of_operands(node, marks), axes.roles(marks)
        has_texts = Role.TEXT in roles or attention.texts == 1
        if node is attention.mix and needs:
            needs = [(*needs[0], keys(node, -1)), (*needs[1], keys(node.inputs[1], -2))]
        elif node in attention.sums and needs:
            needs = [(*marks, keys(node, -1))]
        elif node in self._costs.heavy and not isinstance(node.op, p.VIEWS):
            if node not in attention.inside:
                is_packed = has_texts and len(roles - {Role.TEXT}) == 1
                return [Want(node, Form.PACKED, axes.as_tokens(marks)) if is_packed else Want(node)]
        elif not isinstance(node.op, p.VIEWS):
            # A light node is computed once for all layers, unless it is as large as all scores.
            is_large = Role.TEXT in roles and {Role.QUERY, Role.TOKEN} <= roles
            needs = needs if is_large else None
        if not needs:
            return [Want(node)]
        return [
            Want(x, Form.CROPPED, need, attention) if need or x in attention.inside else Want(x)
            for x, need in zip(node.inputs, needs, strict=True)
        ]


def _reads_all(node: Node) -> str:
    if node.origin.operator.startswith("DynamicQuantize"):
        return f"the scale of node {node.origin.name!r} depends on padded positions"
    return f"node {node.origin.name!r} ({node.origin.operator}) reads padded positions"
