"""The three matrices by which `outputs + taps - 1` products give `outputs` results of a filter.

The filter is evaluated as a polynomial at a few points and at infinity. Points come in pairs of
opposite sign, whose rows share their even and their odd terms.

A window with a stride is a sum of windows without one, its *phases*. Each takes every so many taps
and inputs, and has a transform of its own.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.polynomial import polynomial

from onnxjit.compiler.language.ir import Value
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, DType

_PAIRS = ((), (1.0,), (0.625, 1.5), (0.5, 1.0, 2.0), (0.375, 0.75, 1.25, 2.5))
"""The interpolation points.

They are short in binary, so that the kernels' matrices are exact, and lie near 1, which keeps
rounding errors small.
"""

MOST_POINTS = 2 * len(_PAIRS)


@functools.cache
def _with_roots(*roots: float) -> Array:
    return np.asarray(polynomial.polyfromroots(roots))


@frozen()
class Transform:
    """The Winograd transform F(outputs, taps) along one axis."""

    outputs: int
    taps: int
    is_whole: bool = False
    """Whether its matrices hold whole numbers. The results are then `scale` times too large."""
    step: int = 1
    """The window's stride. With one above 1, only the `phases` have matrices."""

    @property
    def points(self) -> int:
        """The number of inputs, and of products."""
        return (self.outputs - 1) * self.step + self.taps

    @property
    def phases(self) -> list[Transform]:
        counts = (len(range(first, self.taps, self.step)) for first in range(self.step))
        return [Transform(self.outputs, taps, self.is_whole) for taps in counts if taps]

    @property
    def is_direct(self) -> bool:
        """Whether its products are those of the direct sums, and so it mixes no inputs."""
        return self.outputs == 1 or self.taps <= self.step

    @property
    def factors(self) -> int:
        """The size of a transformed filter. All points of a phase of one tap share their factor."""
        return sum(x.taps if x.is_direct else x.points for x in self.phases)

    @functools.cached_property
    def _finite(self) -> list[float]:
        pairs, odd = divmod(self.points - 1, 2)
        sizes = map(float, range(1, pairs + 1)) if self.is_whole else _PAIRS[pairs]
        return [sign * x for x in sizes for sign in (1, -1)] + [0.0] * odd

    @functools.cached_property
    def scale(self) -> int:
        points = self._finite if self.is_whole else ()
        return math.lcm(*(round(polynomial.polyval(x, self._others(x))) for x in points))

    def _others(self, point: float) -> Array:
        """The coefficients of the polynomial that is 0 at all other finite points."""
        return _with_roots(*(x for x in self._finite if x != point))

    def for_weights(self) -> Array:
        """The matrix that transforms a filter, of shape `[factors, taps]`."""
        if self.is_direct:
            return np.eye(self.taps)
        rows = [
            self.scale * x ** np.arange(self.taps) / polynomial.polyval(x, self._others(x))
            for x in self._finite
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    @functools.cached_property
    def growth(self) -> float:
        """How many times the products' rounding shows in the worst output, beside a direct sum."""
        variances = np.zeros(self.outputs)
        for phase in self.phases:
            if phase.is_direct:
                variances += phase.taps
                continue
            points = np.array(phase._finite)
            inputs = [np.square(phase._others(x)).sum() for x in (*points, np.inf)]
            products = inputs * np.square(phase.for_weights()).sum(1)
            variances += (products[:-1] * points ** (2 * np.arange(self.outputs)[:, None])).sum(1)
            variances[-1] += products[-1]
        return math.sqrt(variances.max() / self.taps)

    def forward(self, inputs: Sequence[Value]) -> list[Value]:
        if self.is_direct:
            return list(inputs)
        results = []
        for x in self._finite:
            row = self._others(x)
            if x == 0:
                results.append(_combined(row, inputs))
            elif x > 0:  # for -x, the terms of the leading one's parity stay and the others turn
                same, transposing = ((len(row) - offset) % 2 for offset in (1, 2))
                a, b = (_combined(row[first::2], inputs[first::2]) for first in (same, transposing))
                results += [a + b, a - b]
        return [*results, _combined(self._others(np.inf), inputs)]

    def backward(self, products: Sequence[Value]) -> list[Value]:
        if self.is_direct:
            return list(products) if self.taps == 1 else [sum(products[1:], products[0])]
        pairs = len(self._finite) // 2
        points = np.array(self._finite[: 2 * pairs : 2])
        sides = list(zip(products[: 2 * pairs : 2], products[1 : 2 * pairs : 2], strict=True))
        by_parity = [a + b for a, b in sides], [a - b for a, b in sides]
        results = []
        for power in range(self.outputs):
            ends = [power == 0] * (len(self._finite) % 2) + [
                self.scale * (power == self.outputs - 1)
            ]
            terms = [*by_parity[power % 2], *products[2 * pairs :]]
            results.append(_combined(np.array([*points**power, *ends]), terms))
        return results


def growth(transforms: Sequence[Transform]) -> float:
    return math.prod(transform.growth for transform in transforms)


def _combined(factors: Array, values: Sequence[Value]) -> Value:
    terms = [(float(f), x) for f, x in zip(factors, values, strict=False) if f]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else x.fma(factor, total)
    return total


def divided(x: Value, divisor: int) -> Value:
    """The quotient of a multiple of `divisor` that has wrapped around in int32.

    The odd factor has an inverse there. Each factor of 2 costs a bit of the quotient's range.
    """
    twos = divisor & -divisor
    inverse = pow(divisor // twos, -1, 1 << 32)
    return (x if inverse == 1 else x * inverse) >> twos.bit_length() - 1


def _phases(transforms: Sequence[Transform]) -> Iterator[tuple[list[slice], list[Transform]]]:
    """For each phase of a patch, the taps or inputs that it takes, and its transforms."""
    for phase in itertools.product(*(enumerate(x.phases) for x in transforms)):
        pairs = zip(phase, transforms, strict=True)
        yield [slice(first, None, x.step) for (first, _), x in pairs], [x for _, x in phase]


def transformed_weights(b: Array, transforms: Sequence[Transform], dtype: DType) -> Array:
    """Transforms `[*taps, depth, filters]` to `[factors, depth, filters]`, with one rounding."""
    result = np.empty((math.prod(x.factors for x in transforms), *b.shape[-2:]), dtype)
    step, done = max((1 << 17) // (len(result) * b.shape[-1]), 1), 0  # a part that stays in cache
    for taps, phase in _phases(transforms):
        matrices, count = [x.for_weights() for x in phase], math.prod(x.factors for x in phase)
        for first in range(0, b.shape[-2], step):
            part = b[tuple(taps)][..., first : first + step, :].astype(np.float64, order="C")
            with np.errstate(all="ignore"):
                for axis, matrix in enumerate(matrices):
                    part = np.einsum("pt,at...->ap..." if axis else "pt,t...->p...", matrix, part)
                result[done : done + count, first : first + step] = part.reshape(
                    count, *part.shape[-2:]
                )
        done += count
    return result


def factors_of_points(transforms: Sequence[Transform]) -> list[int]:
    """For each point of a patch, which of the transformed weights it is multiplied by."""
    result = list[int]()
    for _, phase in _phases(transforms):
        factors, first = [x.factors for x in phase], max(result, default=-1) + 1
        own = np.arange(first, first + math.prod(factors)).reshape(factors)
        result += np.broadcast_to(own, [x.points for x in phase]).ravel().tolist()
    return result


def transform_inputs(
    transforms: Sequence[Transform], load: Callable[[int], Value], store: Callable[[Value], None]
) -> None:
    """Loads a patch's inputs by their numbers, row by row, and stores its points in order."""
    sizes = [x.points for x in transforms]
    numbers = np.arange(math.prod(sizes)).reshape(sizes)
    for inputs, phase in _phases(transforms):
        own = numbers[tuple(inputs)]
        loads = map(load, own.T.ravel().tolist())
        for x in _nested([x.forward for x in phase], own.shape, loads):
            store(x)


def transform_products(
    transforms: Sequence[Transform], load: Callable[[int], Value]
) -> Iterator[Value]:
    """A patch's outputs, row by row, from the products that it loads by their points."""
    parts, done = [], 0
    for _, phase in _phases(transforms):
        sizes = [x.points for x in phase]
        own = np.arange(done, done := done + math.prod(sizes)).reshape(sizes)
        parts.append(_nested([x.backward for x in phase], sizes, map(load, own.T.ravel().tolist())))
    *earlier, last = parts
    totals = list[Value]()
    for part in earlier:
        totals = list(map(Value.__add__, totals, part) if totals else part)
    return map(Value.__add__, totals, last) if totals else last


def _nested(
    steps: Sequence[Callable[[Sequence[Value]], list[Value]]],
    sizes: Sequence[int],
    elements: Iterator[Value],
) -> Iterator[Value]:
    """Applies one step along each of one or two axes. It takes the elements column by column as
    late as it can, and gives the results row by row, which keeps the fewest registers alive."""
    if len(steps) == 1:
        yield from steps[0](list(elements))
        return
    (down, across), (height, width) = steps, sizes
    columns = [down(list(itertools.islice(elements, height))) for _ in range(width)]
    for row in zip(*columns, strict=True):
        yield from across(row)
