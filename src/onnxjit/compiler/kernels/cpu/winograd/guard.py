"""Finds the outputs of a patch that Winograd's transforms would get visibly wrong.

A transform mixes all inputs of a patch, so each output's error follows the L2 norm of the patch,
while that of a direct sum follows the L1 norm of the output's own window. The two are alike in
dense data. They are not beside a huge value, an infinity or a NaN, at the edge of a mask, or where
a window has only a few terms. The guard compares them, with each channel scaled by its weights.

It takes the outputs in *cells* of neighbours, and for a cell's windows the inputs that they share.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.kernels.cpu.winograd.toom_cook import Transform
from onnxjit.compiler.kernels.weights import are_ordinary, once_per_object, sizes_of
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.language.shuffles import folded_across
from onnxjit.plan.records import Array, DType

_OWN_SHARES, _PATCH_SHARE = {1: 8.0, 2: 5.0}, 0.5
"""A cell passes if the square of its L1 norm is above these multiples of its own sum of squares,
in one and in two dimensions, and of its patch's. The first asks for so many terms that their
weights are not all small by chance. Both are fitted to keep an output's error under 1e-5 of its own
sum of |x·w|."""

_FLOOR = 2.0**-100
"""Sums of squares start here, so a patch whose squares underflow fails."""

_FAINT = 2.0**-30
"""A fainter channel counts for nothing in the L1 norm, and for this much in the L2 norm."""

_SPREAD = 16
"""How far one filter's weights for a channel, or for a tap, may lie from the usual ones."""

_NEGLIGIBLE, _MOST_NEGLIGIBLE = 2.0**-8, 1 / 12


@once_per_object
def channel_scales(weights: Array) -> Array:
    """For `[groups, ..., channels, filters]`, what each channel of any group counts for in the L1
    norm, and in the square of the L2 norm. The first row is 0 if the weights are not fit."""
    weights = np.moveaxis(weights, 0, -2).reshape(*weights.shape[1:-1], -1)
    unfit = np.repeat(np.array([[0], [1]], weights.dtype), weights.shape[-2], 1)
    if not are_ordinary(sizes := sizes_of(weights)):
        return unfit
    pairs = sizes.mean(0)
    lives = pairs.any(0)
    negligible = (sizes < pairs * _NEGLIGIBLE).sum(0, np.uint8).sum(0, np.int32)
    if (negligible > _MOST_NEGLIGIBLE * math.prod(sizes.shape[:2])).any():
        return unfit
    shares = pairs[:, lives] / pairs[:, lives].mean(0, np.float64)
    usual = np.maximum(shares.mean(1), np.finfo(np.float32).eps ** 4)
    taps = np.einsum("tcf,c->tf", sizes, (1 / usual).astype(sizes.dtype))[:, lives]
    if not (taps * _SPREAD >= taps.mean(0)).all():
        return unfit
    shares /= (shares / usual[:, None]).mean(0)
    low = np.minimum(usual, shares.min(1) * _SPREAD) / usual.max()
    high = np.maximum(usual, shares.max(1) / _SPREAD) / usual.max()
    scales = np.where(low < _FAINT, 0, low), np.clip(high, _FAINT, 1 / _FAINT) ** 2
    return np.array(scales, weights.dtype)


def suits(weights: Array, transforms: Sequence[Transform]) -> bool:
    """Whether inputs of one size throughout would pass, with room to spare."""
    low, high = channel_scales(weights)
    shared = math.prod(len(cell_inputs(x, 0)) for x in transforms)
    points = math.prod(x.points for x in transforms)
    bound = (_own_share(transforms) * shared + _PATCH_SHARE * points) * high.sum()
    return bool((shared * low.sum()) ** 2 > 2 * bound)


def _own_share(transforms: Sequence[Transform]) -> float:
    return _OWN_SHARES[sum(not x.is_direct for x in transforms)]


def cell_size(transform: Transform) -> int:
    """The outputs of a cell along one axis. Their windows share two inputs or more."""
    return -(-transform.outputs // cell_count(transform))


def cell_count(transform: Transform) -> int:
    return -(-transform.outputs // (max(transform.taps - 2, 0) // transform.step + 1))


def cell_inputs(transform: Transform, cell: int) -> range:
    """The inputs that a cell's windows share. The last cell may overlap the one before."""
    first = min(cell * cell_size(transform), transform.outputs - cell_size(transform))
    last = first + cell_size(transform) - 1
    return range(last * transform.step, first * transform.step + transform.taps)


class Guard:
    """The norms of one patch, while its inputs are loaded a vector of channels at a time."""

    def __init__(self, k: Code, transforms: Sequence[Transform], dtype: DType, lanes: int) -> None:
        along = ([cell_inputs(x, n) for n in range(cell_count(x))] for x in transforms)
        self._cells = list(itertools.product(*along))
        self._places = list(itertools.product(*(range(x.points) for x in transforms)))
        self._k = k
        self._own_share, self._floor = _own_share(transforms), k.const(_FLOOR, dtype, lanes)
        self._sums = [k.var(k.const(0, dtype, lanes)) for _ in self._cells]
        self._squares = [k.var(self._floor) for _ in range(len(self._cells) + 1)]
        """Those of each cell, and last those of the other inputs."""
        self._new_sums: dict[int, Value] = {}
        self._new_squares: dict[int, Value] = {}

    def add(self, index: int, x: Value) -> None:
        """Counts the input with this number, row by row."""
        place, sums, squares = self._places[index], self._new_sums, self._new_squares
        cells = [n for n, cell in enumerate(self._cells) if all(map(range.count, cell, place))]
        size = x.apply("abs") if cells else x
        for cell in cells:
            sums[cell] = sums[cell] + size if cell in sums else size
        for cell in cells or [len(self._cells)]:
            squares[cell] = x.fma(x, squares.get(cell, self._floor))

    def weigh(self, low: Value, high: Value) -> None:
        """Ends a vector of channels, whose `channel_scales` are given."""
        for totals, new, scale in (
            (self._sums, self._new_sums, low),
            (self._squares, self._new_squares, high),
        ):
            for cell, x in new.items():
                totals[cell].set(x.fma(scale, totals[cell].get()))

    def failed_cells(self) -> Value:
        """A bit for each cell, row by row. Infinity and NaN fail them all."""
        *squares, others = (total.get() for total in self._squares)
        shared = sum(squares, others) * _PATCH_SHARE
        # The cells are filled up to a power of two with repeats, which get no bit.
        count = 1 << (len(squares) - 1).bit_length()
        bounds = [x.fma(self._own_share, shared) for x in squares]
        sums = [total.get() for total in self._sums]
        totals = folded_across([*(bounds * 2)[:count], *(sums * 2)[:count]])
        bound, norm = (totals.shuffle(range(first, first + count)) for first in (0, count))
        bits = [(cell < len(squares)) << cell for cell in range(count)]
        failed = self._k.vector(bits) if count > 1 else self._k.const(1)
        return (bound < norm * norm).select(0, failed).fold(Value.__or__)
