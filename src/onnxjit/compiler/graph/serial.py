"""The primitives whose work along some axes is a sequence of steps, each with its meaning."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxjit.compiler.dtypes import I32, I64
from onnxjit.compiler.graph.node import Node, Primitive, Size
from onnxjit.compiler.graph.scalars import SCALAR_OPS
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import Array, DType

NONZERO_BLOCK = 256
"""The elements that are counted together, and then searched by one thread."""


class Serial(Primitive):
    """A primitive whose steps must run in order. It fuses with nothing."""

    @property
    def kind(self) -> str:
        """The word for it in the keys of tuning results, whose format this is part of."""
        return type(self).__name__.lower()

    def contiguous_operand(self) -> int | None:
        """The operand whose last axis must have neighbours side by side in memory, if any."""
        return None

    def changed_operand(self) -> int | None:
        """The operand that it also writes into, if any. That is an input that the run shares."""
        return None


@frozen()
class Scatter(Serial):
    """The first operand, with the second written into it at checked int64 indices.

    The indices have the second operand's shape, and `follows` is as for `Gather`. With `fold`,
    what is there is combined with what arrives. Without, the last to arrive wins.
    """

    follows: tuple[int | None, ...]
    fold: str = ""
    consecutive: bool = False
    """Whether the indices are known to lie inside, and to count up along their own axis."""

    def compute(self, size: Size, *inputs: Array) -> Array:
        data, updates, *rest = inputs
        grids, indices, result = np.indices(updates.shape), iter(rest), np.array(data)
        where = tuple(next(indices) if axis is None else grids[axis] for axis in self.follows)
        if self.fold:
            fold: Any = SCALAR_OPS[self.fold].compute
            fold.at(result, where, updates)
        else:
            result[tuple(np.ravel(axis) for axis in where)] = updates.ravel()
        return result


@frozen()
class CountNonZero(Serial):
    """How many elements of each block of a vector of bytes are not 0."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (dims.ceil_div(inputs[0].shape[0], NONZERO_BLOCK),), I64

    def compute(self, size: Size, *inputs: Array) -> Array:
        (x,) = inputs
        return np.add.reduceat(x != 0, range(0, len(x), NONZERO_BLOCK), dtype=I64)


@frozen()
class NonZero(Serial):
    """Where a vector of bytes is not 0. It also takes its blocks' counts and their running sums."""

    count: Dim

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (self.count,), I64

    def compute(self, size: Size, *inputs: Array) -> Array:
        return np.flatnonzero(inputs[0])


@frozen()
class Sort(Serial):
    """Where the `count` least or greatest elements of each last axis are, the most extreme first.

    Equal elements keep their order, and NaN is greater than any number. Positions must fit int32.
    """

    count: Dim
    largest: bool

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:-1], self.count), I64

    def compute(self, size: Size, *inputs: Array) -> Array:
        (x,) = inputs
        if self.largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return np.asarray(order[..., : size(self.count)])


@frozen()
class Suppress(Serial):
    """Greedy non-maximum suppression, for each image and class.

    Takes boxes as `[batch, count, 4]` and scores as `[batch, classes, count]`. Then scalars: how
    many may stay, the overlap above which the worse of two goes, and perhaps the threshold that a
    score must pass. Gives how many stay, and then their positions, best first. The rest of a row is
    undefined.
    """

    room: Dim
    """No more can stay."""
    centered: bool
    """Whether a box is a center and a size. Otherwise it is two opposite corners."""

    def contiguous_operand(self) -> int | None:
        return 1

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (*inputs[1].shape[:2], 1 + self.room), I32

    def compute(self, size: Size, *inputs: Array) -> Array:
        boxes, scores, most, limit, *threshold = inputs
        a, b = boxes[..., :2], boxes[..., 2:]
        ends = (a - b / 2, a + b / 2) if self.centered else (np.minimum(a, b), np.maximum(a, b))
        passes = scores > threshold[0] if threshold else ~np.isnan(scores)
        result = np.zeros((*scores.shape[:2], 1 + size(self.room)), I32)
        for row in np.ndindex(scores.shape[:2]):
            (low, high), kept = (x[row[0]] for x in ends), list[int]()
            areas, order = (high - low).prod(1), np.argsort(-scores[row], kind="stable")
            for i in order[passes[row][order]]:
                sides = np.minimum(high[kept], high[i]) - np.maximum(low[kept], low[i])
                common = np.maximum(sides, 0).prod(1)
                overlaps = common / (areas[kept] + areas[i] - common)
                kept += [i] * (len(kept) < int(most) and not (overlaps > limit).any())
            result[row][: 1 + len(kept)] = len(kept), *kept
        return result


@frozen()
class Survivors(Serial):
    """The image, class and position of each box in the result of `Suppress`. It also takes the
    running sums of that result's counts."""

    count: Dim

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (self.count, 3), I64

    def compute(self, size: Size, *inputs: Array) -> Array:
        counts, positions = inputs[0][..., :1], inputs[0][..., 1:]
        found = np.argwhere(stays := np.arange(positions.shape[-1]) < counts)
        found[:, 2] = positions[stays]
        return found


@frozen()
class Eliminate(Serial):
    """The determinants or the inverses of `[count, n, n]`, by elimination with row pivots."""

    inverts: bool

    def contiguous_operand(self) -> int | None:
        return 0

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return inputs[0].shape if self.inverts else inputs[0].shape[:1], inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Array:
        (x,), (count, n, _) = inputs, inputs[0].shape
        both = np.concatenate([x, np.broadcast_to(np.eye(n, dtype=x.dtype), x.shape)], 2)
        product, each = np.ones(count, x.dtype), np.arange(count)
        for column in range(n):
            best = column + abs(both[:, column:, column]).argmax(1)
            top, pivot = both[each, best], both[each, best, column, None]
            both[each, best] = both[:, column]
            both -= (both[..., column] / np.where(pivot == 0, 1, pivot))[..., None] * top[:, None]
            both[:, column] = top / pivot
            product *= np.where(best == column, pivot[:, 0], -pivot[:, 0])
        return both[..., n:] if self.inverts else product
