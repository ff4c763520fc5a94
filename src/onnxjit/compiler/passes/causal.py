"""Lets attention skip the keys that a causal mask hides, however the model spells that mask.

The graph shows that a product's left operand is a softmax of masked scores. It cannot show that
skipping leaves the result alone, since that depends on the data:

- a finite fill, such as -10000, hides nothing beside a huge score, or in a row of fills alone;
- minus infinity that is added to a score of NaN or infinity gives NaN;
- a weight of 0 times a value of NaN or infinity gives NaN.

So the pass adds the few small kernels that prove the horizon in each run, and the product takes it
as its third operand. They bound the scores by the largest query and key, put both bounds through
the model's own scales and masks, and find the last key of each row whose weight may not be 0. Where
that is the last of all, or anything is not finite, nothing is skipped.

Only as many keys as there are queries are examined, the last ones, and no earlier key is skipped.
A step after a long past therefore pays for its own tokens alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import sum_type
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.fold import scalar_value
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.compiler.passes.softmax import Softmax, operands_of, softmax_of
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

_FEW_QUERIES = 128
"""Kernels skip keys in blocks of about half as many, so up to here the proof would not pay."""

_UNDERFLOW = 1000
"""A score that lies so far below its row's greatest has a weight of exactly 0, also in float64."""

_MONOTONE = {
    **dict.fromkeys(("add", "sub", "mul", "max"), (0, 1)),
    **dict.fromkeys(("div", "tanh"), (0,)),
    "select": (1, 2),
}
"""For each map that may lie between a product and its softmax, the operands in which it is
monotone. Rounding is monotone too, so the ends of a range give the ends of its results."""


class _Attention(NamedTuple):
    """The nodes that lead to an attention's weights."""

    softmax: Softmax
    product: Node
    """The queries times the keys."""
    steps: dict[Node, int]
    """The nodes from there to the scores, each with the operand at which it takes the last."""


def skip_masked_keys(graph: PrimitiveGraph) -> PrimitiveGraph:
    products = (node for node in graph.nodes() if isinstance(node.op, p.MatMul))
    if not any(map(_causal_attention, products)):
        return graph
    return rewrite(graph, [(p.MatMul, _give_horizon)])


def _give_horizon(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    if len(node.inputs) > 2 or not (attention := _causal_attention(node)):
        return None
    weights, values = node.inputs
    return emit(op, weights, values, _Proof(emit, attention).horizon(values))


def _causal_attention(mix: Node) -> _Attention | None:
    """The attention that ends in this product, if its mask is likely to be causal."""
    weights, values = mix.inputs[:2]
    if len(weights.shape) < 2 or dims.bounds(weights.shape[-2])[1] <= _FEW_QUERIES:
        return None
    if isinstance(values.op, p.Constant) or not (softmax := softmax_of(weights)):
        return None
    if not (attention := _from_product(softmax)):
        return None
    steps = attention.steps.items()
    masks = [x for step, at in steps for x in step.inputs[:at] + step.inputs[at + 1 :]]
    beside = postorder([*masks, *softmax.conditions], fusible_operands)
    if attention.product in beside or any(may_join_softmax(x, weights) for x in beside):
        return None
    return attention if _looks_triangular(masks) else None


def may_join_softmax(node: Node, weights: Node) -> bool:
    """Whether it is a reduction of the scores' size, which in the softmax's kernel would miss the
    skipped keys."""
    is_fold = isinstance(node.op, p.Reduce | p.Scan)
    return is_fold and dims.product(node.inputs[0].shape) == dims.product(weights.shape)


def fusible_operands(node: Node) -> Sequence[Node]:
    return () if isinstance(node.op, p.ANCHORS) else node.inputs


def _monotone_operands(node: Node) -> Sequence[int]:
    if isinstance(node.op, p.Map):
        return _MONOTONE.get(node.op.name, ())
    return (0,) if isinstance(node.op, p.Cast) and node.dtype.kind in "fV" else ()


def _from_product(softmax: Softmax) -> _Attention | None:
    """The way on which the scores follow monotonely from a product of two computed operands."""
    ways: dict[Node, _Attention] = {}
    for node in postorder([softmax.scores], lambda x: [x.inputs[i] for i in _monotone_operands(x)]):
        is_product = isinstance(node.op, p.MatMul) and node.dtype.kind == "f"
        if is_product and not isinstance(node.inputs[1].op, p.Constant):
            ways[node] = _Attention(softmax, node, {})
        for at in _monotone_operands(node):
            if node not in ways and (way := ways.get(node.inputs[at])):
                ways[node] = way._replace(steps=way.steps | {node: at})
    return ways.get(softmax.scores)


def _looks_triangular(masks: Iterable[Node]) -> bool:
    """Whether a mask compares the positions of rows with those of columns, or is cut from a
    triangular constant. This only decides where the proof is worth its kernels."""

    def operands(node: Node) -> Sequence[Node]:
        """Positions that index a table, as those of a relative bias do, hide nothing."""
        return node.inputs[:1] if isinstance(node.op, p.Gather) else fusible_operands(node)

    crossed: set[Node] = set()
    for node in postorder(masks, operands):
        if _is_triangle(node):
            return True
        if _crosses(node) or not crossed.isdisjoint(operands(node)):
            if node.op in (p.Map("lt"), p.Map("le")):
                return True
            crossed.add(node)
    return False


def _is_triangle(node: Node) -> bool:
    """Whether a constant is not uniform, but its last column is so above the last row."""
    if type(node.op) is not p.Constant or len(node.shape) < 2:
        return False
    above = node.op.value[..., :-1, -1].ravel()
    return bool(above.size > 1 and all(above == above[0]) and np.any(node.op.value != above[0]))


def _crosses(node: Node) -> bool:
    """Whether a map brings a column of numbers together with a row of them."""
    spread = (x.inputs[0] for x in node.inputs if isinstance(x.op, p.Broadcast))
    kinds = {tuple(n == 1 for n in x.shape[-2:]) for x in spread if x.dtype.kind != "b"}
    return isinstance(node.op, p.Map) and kinds == {(False, True), (True, False)}


class _Proof:
    """Emits the nodes that find one attention's horizon.

    They are as small as the masks are, so an axis along which all masks repeat has the size 1.
    """

    def __init__(self, emit: Emit, attention: _Attention) -> None:
        self._emit, self._attention = emit, attention
        self._rows, self._keys = attention.product.shape[-2:]
        self._examined = dims.minimum(self._rows, self._keys)

    def horizon(self, values: Node) -> Node:
        """The scalar h for which row i needs no key after h + i."""
        values = self._last_keys(self._emit(p.Stored(), values), -2)
        if (hidden := self._selected_away()) is not None:
            largest = self._largest([values])
        else:
            queries, keys = (self._emit(p.Stored(), x) for x in self._attention.product.inputs)
            *batch, depth, columns = range(len(keys.shape))
            keys = self._emit(p.Transpose((*batch, columns, depth)), keys)
            largest = self._largest([queries, self._last_keys(keys, -2), values])
            hidden = self._outweighed(largest)
        ahead = self._emit(p.Ramp((self._rows, self._examined), 0, (-1, 1)))
        reach = self._greatest(self._emit.map("select", hidden, 0, ahead), 1)
        proved = self._emit.map("add", reach, self._size(self._keys - self._examined))
        is_finite = self._emit.map("lt", largest, math.inf)
        return self._emit.map("select", is_finite, proved, self._size(self._keys))

    def _selected_away(self) -> Node | None:
        """The hidden keys, if their scores end up replaced by minus infinity. The queries and keys
        then do not matter, and layers with the same mask share this part."""
        match operands_of(self._attention.softmax.scores, "select"):
            case condition, yes, no if _looks_triangular([condition]):
                if scalar_value(yes) == -math.inf:
                    return self._mask(condition)
                if scalar_value(no) == -math.inf:
                    return self._emit.map("not", self._mask(condition))
        return None

    def _outweighed(self, largest: Node) -> Node:
        """The keys that weigh nothing, whatever the products of operands no larger than this."""
        product = self._attention.product
        largest = self._cast(largest, product.dtype)
        # Twice the depth leaves room for the rounding of the operands and of their sum.
        terms = self._cast(self._size(2 * product.inputs[0].shape[-1]), product.dtype)
        bound = self._emit.map("mul", self._emit.map("mul", largest, largest), terms)
        ends = [self._scores_at(x) for x in (self._emit.map("neg", bound), bound)]
        high, low = self._emit.map("max", *ends), self._emit.map("min", *ends)
        peak = self._emit(p.Reduce("max", (len(low.shape) - 1,)), low)
        floor = self._emit.map("sub", peak, _UNDERFLOW)
        never = self._emit.map("eq", high, -math.inf)
        return self._emit.map("or", never, self._emit.map("lt", high, floor))

    def _scores_at(self, product: Node) -> Node:
        """What the scores of the examined keys would be, if all products had that one value."""
        x = product
        for step, at in self._attention.steps.items():
            operands = [x if i == at else self._mask(y) for i, y in enumerate(step.inputs)]
            op = step.op
            x = self._emit.map(op.name, *operands) if isinstance(op, p.Map) else self._emit(op, x)
            if step.op == p.Map("tanh"):  # infinite ends may have NaN between them
                x = self._emit.map("add", x, self._emit.map("sub", *operands * 2))
        x = self._cast(x, sum_type(x.dtype))
        return self._emit.spread(x, (*x.shape[:-2], self._rows, self._examined))

    def _largest(self, tensors: Iterable[Node]) -> Node:
        """The greatest magnitude in any of them, or NaN. Those of one shape share their kernels."""
        by_shape: dict[dims.Shape, list[Node]] = {}
        for x in tensors:
            wide = self._cast(x, sum_type(x.dtype))
            by_shape.setdefault(x.shape, []).append(self._emit.map("abs", wide))
        greater = functools.partial(self._emit.map, "max")
        each = (self._greatest(functools.reduce(greater, same), 2) for same in by_shape.values())
        return functools.reduce(greater, each)

    def _greatest(self, x: Node, inner: int) -> Node:
        """The maximum as a scalar. Threads share the first step, over the `inner` last axes."""
        axes = tuple(range(len(x.shape)))
        for some in (axes[-inner:], axes):
            if any(x.shape[axis] != 1 for axis in some):
                x = self._emit(p.Reduce("max", some), x)
        return self._emit.reshape(x, ())

    def _mask(self, node: Node) -> Node:
        """The examined keys of a scale, bias or mask, without its repetitions."""
        return self._last_keys(node.inputs[0] if isinstance(node.op, p.Broadcast) else node, -1)

    def _last_keys(self, x: Node, axis: int) -> Node:
        if x.shape[axis] in (1, self._examined):
            return x
        shape, starts = list(x.shape), list[Dim]([0] * len(x.shape))
        shape[axis], starts[axis] = self._examined, self._keys - self._examined
        return self._emit(p.Slice(tuple(shape), tuple(starts), (1,) * len(shape)), x)

    def _cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self._emit(p.Cast(dtype), x)

    def _size(self, dim: Dim) -> Node:
        return self._emit(p.Ramp((), dim, ()))
