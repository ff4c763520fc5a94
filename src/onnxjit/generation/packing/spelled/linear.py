"""Linear formulas, and whether some inequalities between them can hold together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeAlias

from onnxjit.frozen import frozen


@frozen()
class Linear:
    """A constant plus multiples of variables. Integers stay exact, and a boolean is 0 or 1."""

    constant: float = 0
    terms: frozenset[tuple[Hashable, float]] = frozenset()

    @staticmethod
    def variable(name: Hashable) -> Linear:
        return Linear(0, frozenset([(name, 1)]))

    def factor(self, variable: Linear) -> float:
        ((name, _),) = variable.terms
        return dict(self.terms).get(name, 0)

    def __add__(self, other: Linear | float) -> Linear:
        if not isinstance(other, Linear):
            return Linear(self.constant + other, self.terms)
        sums = dict(self.terms)
        for name, factor in other.terms:
            sums[name] = sums.get(name, 0) + factor
        return _linear(self.constant + other.constant, sums.items())

    def __mul__(self, scale: float) -> Linear:
        return _linear(self.constant * scale, ((name, x * scale) for name, x in self.terms))

    def __sub__(self, other: Linear | float) -> Linear:
        return self + other * -1


def _linear(constant: float, terms: Iterable[tuple[Hashable, float]]) -> Linear:
    return Linear(constant, frozenset(term for term in terms if term[1]))


Region: TypeAlias = frozenset[Linear]
"""The points at which none of these formulas, whose numbers are integers, is negative."""


@functools.lru_cache(4096)
def is_empty(region: Region) -> bool:
    """Eliminates one variable after another, as Fourier and Motzkin do. A region whose only points
    lie between the integers passes for not empty, which can only fail a proof."""
    if any(x.constant < 0 for x in region if not x.terms):
        return True
    if not (names := [name for x in region for name, _ in x.terms]):
        return False
    variable = Linear.variable(min(names, key=names.count))
    floors = [x for x in region if x.factor(variable) > 0]
    ceilings = [x for x in region if x.factor(variable) < 0]
    pairs = itertools.product(floors, ceilings)
    joined = (a * -b.factor(variable) + b * a.factor(variable) for a, b in pairs)
    return is_empty(region.difference(floors, ceilings).union(joined))


def holds(region: Region, bound: Linear) -> bool:
    """Whether the formula is nowhere negative in the region."""
    return is_empty(region | {bound * -1 - 1}) if bound.terms else bound.constant >= 0


def is_zero(region: Region, formula: Linear) -> bool:
    return holds(region, formula) and holds(region, formula * -1)


def split(region: Region, bound: Linear) -> Iterator[tuple[Region, bool]]:
    """The parts of the region in which the formula is not negative, and in which it is."""
    if holds(region, bound):
        yield region, True
    elif holds(region, opposite := bound * -1 - 1):
        yield region, False
    else:
        yield region | {bound}, True
        yield region | {opposite}, False
