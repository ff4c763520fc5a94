"""Frees what remains of a model around its attention from the mask and the pasts.

It reads them only for sizes, and for positions that it counts by itself.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper

from onnxjit.compiler.frontend.loading.nodes import reads
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.generation.packing.draft import Draft, Refused
from onnxjit.generation.packing.spelled.linear import Linear, Region, is_zero
from onnxjit.generation.packing.spelled.probe import PAST, ROW, TOKENS, Probe
from onnxjit.generation.packing.spelled.views import one_position, open_axis
from onnxjit.plan import dims

_MOST_SIZES = 16

_KEEPING = ("Cast", "Identity", "Squeeze", "Unsqueeze")


class Remains:
    def __init__(self, draft: Draft, probe: Probe) -> None:
        """The draft's attention has been replaced."""
        self._draft, self._probe = draft, probe
        self._tainted = {*probe.pasts.values(), draft.about.decoder.mask}
        """The values that are made from the mask or a past."""
        for node in draft.needed([draft.about.decoder.logits]):
            if not self._tainted.isdisjoint(reads(node)):
                self._tainted.update(node.output)

    def free(self) -> None:
        """Replaces the last such values that have a formula. The draft's check finds the others."""
        pending, seen = [self._draft.about.decoder.logits], set()
        while pending:
            if (name := pending.pop()) in seen or name not in self._draft.producers:
                continue
            seen.add(name)
            if name in self._tainted and name in self._probe.values:
                self._replace(name, self._probe.values[name])
            pending += reads(self._draft.producers[name])

    def _replace(self, name: str, node: Node) -> None:
        draft, maker = self._draft, self._draft.producers[name]
        if made := self._sizes(node) or self._positions(node):
            draft.add("Cast", made, to=helper.np_dtype_to_tensor_dtype(node.dtype), output=name)
        elif maker.op_type == "Gather" and maker.input[0] in self._tainted:
            self._look_up_in_whole_table(maker)
        elif maker.op_type == "Slice" and (axis := self._cut_axis(maker)) is not None:
            assert isinstance(node.op, p.Slice)
            offset = node.op.starts[axis] - self._probe.past
            if isinstance(offset, int) and offset >= 0 and node.shape[axis] == self._probe.tokens:
                rows = self._shifted_positions(offset, [-1])
                table = self._whole(maker.input[0]) or maker.input[0]
                draft.add("Gather", table, rows, axis=axis, output=name)

    def _sizes(self, node: Node) -> str | None:
        """A few numbers that follow from the length of the step alone."""
        count = dims.product(node.shape)
        if node.dtype.kind not in "iu" or not isinstance(count, int) or count > _MOST_SIZES:
            return None
        shape, steps = one_position(node.shape), self._probe.steps
        sizes = [self._formula(node, [*map(Linear, at)], steps) for at in np.ndindex(*shape)]
        known = [x for x in sizes if x and not (x - TOKENS * x.factor(TOKENS)).terms]
        if len(known) < count:
            return None
        draft = self._draft
        constants, factors = (
            np.array(numbers, np.int64).reshape(shape)
            for numbers in ([x.constant for x in known], [x.factor(TOKENS) for x in known])
        )
        if not factors.any():
            return draft.constant(constants)
        tokens = draft.add("Size", draft.about.decoder.tokens)
        multiples = draft.add("Mul", tokens, draft.constant(factors))
        return draft.add("Add", multiples, draft.constant(constants))

    def _positions(self, node: Node) -> str | None:
        if (offset := self._offset(node)) is None:
            return None
        return self._shifted_positions(offset, [n if n == 1 else -1 for n in node.shape])

    def _offset(self, node: Node) -> int | None:
        """What is added to each token's position, if the node is such a row of sums."""
        if dims.product(node.shape) != self._probe.tokens or open_axis(node.shape) is None:
            return None
        index = [Linear() if n == 1 else ROW for n in node.shape]
        formula = self._formula(node, index, self._probe.rows)
        offset = formula and formula - PAST - ROW
        return None if not offset or offset.terms or offset.constant % 1 else int(offset.constant)

    def _shifted_positions(self, offset: int, shape: Sequence[dims.Dim]) -> str:
        draft = self._draft
        positions = draft.add("Add", draft.positions(), draft.constant(offset))
        return draft.add("Reshape", positions, draft.constant(shape))

    def _formula(self, node: Node, index: Sequence[Linear], region: Region) -> Linear | None:
        """The one formula that gives an element everywhere."""
        try:
            pieces = self._probe.elements.of(node, tuple(index), region)
        except Refused:
            return None
        fitting = (x for _, x in pieces if all(is_zero(part, x - y) for part, y in pieces))
        return next(fitting, None)

    def _look_up_in_whole_table(self, gather: NodeProto) -> None:
        """Older exports cut their table of rotations to the text's length before they index it."""
        table, indices = gather.input
        values, axis = self._probe.values, next((x.i for x in gather.attribute), 0)
        is_along = open_axis(values[table].shape) == axis % len(values[table].shape)
        if is_along and self._offset(values[indices]) == 0 and (whole := self._whole(table)):
            self._draft.add("Gather", whole, indices, axis=axis, output=gather.output[0])

    def _whole(self, name: str) -> str | None:
        """The table that a value is the start of."""
        maker = self._draft.producers.get(name)
        if not maker or name not in self._tainted or name not in self._probe.values:
            return None
        if maker.op_type == "Slice" and (axis := self._cut_axis(maker)) is not None:
            node = self._probe.values[name]
            assert isinstance(node.op, p.Slice)
            is_start = node.op.starts[axis] == 0 and open_axis(node.shape) == axis
            return maker.input[0] if is_start else None
        if maker.op_type in _KEEPING and (whole := self._whole(maker.input[0])):
            (copy := NodeProto()).CopyFrom(maker)
            copy.input[0] = whole
            copy.name = copy.output[0] = self._draft.new_name(maker.op_type)
            self._draft.put(copy)
            return copy.name
        return None

    def _cut_axis(self, maker: NodeProto) -> int | None:
        """The one axis that a Slice cuts, if it takes neighbours."""
        node, source = (self._probe.values.get(x) for x in (maker.output[0], maker.input[0]))
        if not node or not isinstance(node.op, p.Slice) or {*node.op.steps} != {1}:
            return None
        if node.inputs[0] is not source and not isinstance(node.inputs[0].op, p.Constant):
            return None
        pairs = enumerate(zip(node.shape, node.inputs[0].shape, strict=True))
        axes = [axis for axis, (new, old) in pairs if new != old]
        return axes[0] if len(axes) == 1 else None
