"""Bounds the values of nodes from the weights alone, so also at positions that are not computed.

A masked key weighs nothing only if its score is finite and small beside the mask's penalty, and its
value adds nothing only if that is finite. Intervals show both, since a norm's result is bounded
whatever its input is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxjit.compiler.dtypes import F32, F64
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.scalars import SCALAR_OPS
from onnxjit.compiler.passes.fold import scalar_value
from onnxjit.compiler.passes.softmax import operands_of
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims
from onnxjit.plan.records import Array

ROUNDING = 1.05
"""A factor that covers the rounding of a product or a norm, also in 16 bits."""

_PIECE = 1 << 17


class Bound(NamedTuple):
    """An interval, whose ends are NaN if a value may be."""

    low: float
    high: float
    length: float = math.inf
    """The greatest Euclidean length along the last axis."""

    @staticmethod
    def within(magnitude: float, length: float = math.inf) -> Bound:
        return Bound(-magnitude, magnitude, length) if magnitude < math.inf else _UNKNOWN

    @staticmethod
    def around(values: Sequence[float] | Array) -> Bound:
        array = np.asarray(values)
        return Bound(float(array.min()), float(array.max()))

    @property
    def magnitude(self) -> float:
        """It is infinite also for NaN."""
        return max(-self.low, self.high) if self.low <= self.high else math.inf


_UNKNOWN = Bound(math.nan, math.nan)
_RISING = ("sqrt", "floor", "ceil", "round", "tanh", "erf", "atan", "log", "log1p", "expm1")
_AT_CORNERS = ("add", "sub", "neg", "max", "min", "max_unordered", "exp", *_RISING)
"""These are monotone in each operand, and give NaN only if they do at the operands' ends."""


class Magnitudes:
    """The bound of each node that has been asked about, and of those that it is made from."""

    def __init__(self, fed: Bound, averages: Mapping[Node, Node], is_tight: bool = False) -> None:
        """`fed` is assumed of every input. `averages` has the values that each attention mixes.

        With `is_tight`, it takes the time to find the lengths of the weights' columns.
        """
        self._fed, self._averages, self._is_tight = fed, averages, is_tight
        self._known: dict[Node, Bound] = {}

    @property
    def inputs(self) -> list[Node]:
        """The inputs whose assumed bound has been used."""
        return [x for x in self._known if isinstance(x.op, p.Input) and x.dtype.kind != "b"]

    def __getitem__(self, root: Node) -> Bound:
        known = self._known
        with np.errstate(all="ignore"):
            for node in postorder([root], lambda x: () if x in known else self._operands(x)):
                if node not in known:
                    known[node] = self._bound(node, known.__getitem__)
        return known[root]

    def given(self, root: Node, source: Node, bound: Bound) -> Bound:
        """The bound of a node, if one of those that it is made from had another."""
        new = {source: bound}
        with np.errstate(all="ignore"):
            for node in postorder([root], lambda x: () if _is_past(x) else self._operands(x)):
                if not new.keys().isdisjoint(node.inputs):
                    new[node] = self._bound(node, lambda x: new.get(x) or self[x])
        return new.get(root) or self[root]

    def _operands(self, node: Node) -> Sequence[Node]:
        """The operands whose values decide the bound."""
        if node in self._averages:
            return [self._averages[node]]
        if node.dtype.kind == "b" or isinstance(node.op, p.BitCast):
            return ()
        if isinstance(node.op, p.Gather):
            return node.inputs[:1]
        return node.inputs[node.op == p.Map("select") :]

    def _bound(self, node: Node, bound: Callable[[Node], Bound]) -> Bound:
        if node.dtype.kind == "b":
            return Bound(0, 1)
        if node in self._averages:
            return Bound.within(bound(self._averages[node]).magnitude * ROUNDING)
        found = self._unrounded(node, bound)
        if node.dtype.kind in "iu":
            least, most = np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
            fits = least <= found.low <= found.high <= most
            return (
                Bound(math.floor(found.low), math.ceil(found.high)) if fits else Bound(least, most)
            )
        limit = float(ml_dtypes.finfo(node.dtype).max)
        if found.low < -limit or found.high > limit:
            ends = (math.copysign(math.inf, x) if abs(x) > limit else x for x in found[:2])
            return Bound(*ends)
        return found

    def _unrounded(self, node: Node, bound: Callable[[Node], Bound]) -> Bound:
        match op := node.op:
            case p.Input():
                return self._fed
            case p.Constant():
                return _of_constant(op)
            case p.Ramp():
                spans = (step * (size - 1) for size, step in zip(op.shape, op.steps, strict=True))
                return Bound.within(sum(max(map(abs, dims.bounds(x))) for x in (op.start, *spans)))
            case p.Cast() | p.Stored():
                return bound(node.inputs[0])
            case p.Reshape() | p.Broadcast() if node.shape[-1:] == node.inputs[0].shape[-1:]:
                return bound(node.inputs[0])
            case p.Reshape() | p.Broadcast() | p.Transpose() | p.Slice() | p.Gather():
                return Bound(*bound(node.inputs[0])[:2])
            case p.Concat() | p.Pad():
                return _union(list(map(bound, node.inputs)))
            case p.Reduce() | p.Scan() if op.name != "mul":
                x, axes = node.inputs[0], op.axes if isinstance(op, p.Reduce) else (op.axis,)
                terms = dims.bounds(dims.product(x.shape[axis] for axis in axes))[1]
                low, high, _ = bound(x)
                if op.name != "add":
                    return Bound(low, high)
                ends = np.array([low, high]) * [[1], [terms]]
                return Bound.around(ends) if low >= 0 or abs(ends).max() < 1e37 else _UNKNOWN
            case p.MatMul():
                return self._of_product(node.inputs[0], node.inputs[1], bound)
            case p.Conv() | p.Window():
                taps = math.prod(op.sliding.taps)
                depth = dims.bounds(node.inputs[-1].shape[-2])[1] if isinstance(op, p.Conv) else 1
                sizes = (max(bound(x).magnitude, abs(op.fill)) for x in node.inputs)
                return Bound.within(math.prod(sizes) * taps * depth * ROUNDING)
            case p.Map():
                operands = list(map(bound, self._operands(node)))
                if (norm := _normalized(node)) and bound(norm[0]).magnitude < math.inf:
                    return Bound.within(norm[1] * ROUNDING, norm[1] * ROUNDING)
                return _of_map(node, op.name, *operands)
        return _UNKNOWN

    def _of_product(self, a: Node, b: Node, bound: Callable[[Node], Bound]) -> Bound:
        depth = dims.bounds(b.shape[-2])[1]
        row = min(bound(a).length, math.sqrt(depth) * bound(a).magnitude)
        column = math.sqrt(depth) * bound(b).magnitude
        if self._is_tight and type(b.op) is p.Constant and column < 1e18:
            weights = b.op.borrowed().astype(F32, copy=False)
            column = math.sqrt(np.einsum("...kn,...kn->...n", weights, weights).max())
        most = row * column * ROUNDING
        return Bound.within(most) if most < 1e37 else _UNKNOWN


def _is_past(node: Node) -> bool:
    return isinstance(node.op, p.ANCHORS)


def _union(bounds: Sequence[Bound]) -> Bound:
    return Bound.around([end for x in bounds for end in x[:2]])


def _of_constant(op: p.Constant) -> Bound:
    if isinstance(op, p.BlockQuantizedConstant):
        how = op.scaling
        codes = 1 << how.bits, *how.levels, *([] if how.zeros is None else [abs(how.zeros).max()])
        return Bound.within(2 * max(map(abs, codes)) * Bound.around(how.scales).magnitude)
    if op.opaque or not (value := op.borrowed()).size:
        return _UNKNOWN
    if value.shape and value.size == value.shape[-1]:
        wide = value.astype(F64)
        return Bound.around(wide)._replace(length=math.sqrt(np.square(wide).sum()))
    # Each piece stays in cache for both its ends. NumPy is slow to compare 16-bit floats.
    dtype = np.promote_types(value.dtype, F32) if value.dtype.kind in "fV" else value.dtype
    flags: Any = ["external_loop", "buffered"]
    pieces = np.nditer(value, flags, op_dtypes=[dtype], buffersize=_PIECE)
    return _union([Bound.around(np.asarray(x)) for x in pieces])


def _of_map(node: Node, name: str, *operands: Bound) -> Bound:
    a, b = operands[0], operands[-1]
    if name in ("select", "bound"):
        return _union(operands[-2:])
    if name in ("sin", "cos"):
        return Bound.within(1 if a.magnitude < math.inf else math.inf)
    if name == "abs" or (name == "mul" and node.inputs[0] is node.inputs[1]):
        most = a.magnitude * (a.magnitude if name == "mul" else 1)
        return Bound(0, most) if a.low <= a.high else _UNKNOWN
    name = "exp" if name == "exp_nonpositive" else name
    if name == "mul":
        is_safe = all(
            x.magnitude < math.inf or y.low > 0 or y.high < 0 for x, y in ((a, b), (b, a))
        )
    elif name == "div":
        is_safe = node.dtype.kind == "f" and (b.low > 0 or b.high < 0)
    else:
        is_safe = name in _AT_CORNERS
    if not is_safe:
        return _UNKNOWN
    ends = np.array(list(itertools.product(*(x[:2] for x in operands))), F64).T
    found = Bound.around(SCALAR_OPS[name].compute(*ends))
    if name == "mul":
        return found._replace(length=min(a.length * b.magnitude, b.length * a.magnitude, math.inf))
    return found._replace(length=a.length + b.length) if name in ("add", "sub") else found


def _normalized(node: Node) -> tuple[Node, float] | None:
    """If the node divides rows by the root of their own mean square, those rows, and a bound on
    the length of the result."""
    is_quotient = node.op == p.Map("div")
    for x, spread in _either_way(node, "mul") or [*_either_way(node, "div")][:1]:
        root = spread.inputs[0] if isinstance(spread.op, p.Broadcast) else spread
        if not is_quotient:
            match operands_of(root, "div"):
                case one, root if scalar_value(one) == 1:
                    pass
                case _:
                    continue
        for total in operands_of(root, "sqrt"):
            for mean, epsilon in _either_way(total, "add"):
                if (scalar_value(epsilon) or 0) > 1e-30 and (terms := _mean_square(mean, x)):
                    return x, math.sqrt(terms)
    return None


def _either_way(node: Node, name: str) -> list[Sequence[Node]]:
    return [both, both[::-1]] if (both := operands_of(node, name)) else []


def _mean_square(mean: Node, x: Node) -> float | None:
    """The number that the sum of the squares in each row of `x` is divided by."""
    match (*operands_of(mean, "div"),), (*operands_of(mean, "mul"),):
        case (total, divisor), _:
            terms = scalar_value(divisor) or 0
        case _, (total, factor):
            terms = 1 / (scalar_value(factor) or math.inf)
        case _:
            return None
    is_sum = total.op == p.Reduce("add", (len(x.shape) - 1,))
    return terms if is_sum and terms > 0 and operands_of(total.inputs[0], "mul") == (x, x) else None
