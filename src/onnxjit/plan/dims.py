"""Symbolic sizes: integer polynomials over symbols, floor division, min, max and float operations.

A `Dim` is a plain `int` whenever it is constant, so static shapes cost nothing. Expressions are
kept in a normal form: `==` compares forms, and equal forms have equal values.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeAlias

from onnxjit.plan import floats
from onnxjit.plan.floats import LARGEST as LARGEST

_LONGEST_SUM = 24


class Atom:
    """A factor that polynomials treat as a variable: a symbol, or an operation on dims."""

    __slots__ = ("__weakref__", "args", "high", "hint", "key", "kind", "low", "name")

    def __init__(
        self, kind: str, name: str, args: tuple[Dim, ...], low: int, high: int, hint: int
    ) -> None:
        self.kind, self.name, self.args = kind, name, args
        self.low, self.high, self.hint = low, high, hint
        # Orders factors the same way in every process, which hashing a string would not.
        self.key = hash((zlib.crc32(f"{kind} {name}".encode()), args))

    def __hash__(self) -> int:
        return self.key

    def __reduce__(self) -> tuple[object, ...]:
        return _interned, (self.kind, self.name, self.args, self.low, self.high, self.hint)

    def __repr__(self) -> str:
        return _spell_atom(self, {})


Monomial: TypeAlias = tuple[Atom, ...]

# Atoms are interned, so that comparing deeply nested dims takes no recursion.
_atoms: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()
_atoms_lock = threading.Lock()


def _interned(*fields: Any) -> Atom:
    with _atoms_lock:
        return _atoms.setdefault(fields, Atom(*fields))


def _atom(kind: str, name: str, args: tuple[Dim, ...], low: int, high: int, hint: int) -> Expr:
    return Expr((((_interned(kind, name, args, low, high, hint),), 1),))


class Expr:
    """A polynomial that is not constant. Its terms are sorted, highest degree first."""

    __slots__ = ("_bounds", "_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._bounds: tuple[int, int] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def bounds(self) -> tuple[int, int]:
        if not self._bounds:
            low = high = 0
            for factors, scale in self.terms:
                least = most = scale
                for x in factors:
                    corners = (least * x.low, least * x.high, most * x.low, most * x.high)
                    least, most = min(corners), max(corners)
                low, high = low + least, high + most
            self._bounds = low, high
        return self._bounds

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _times(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return spell(self, {})


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, hint: int = 1, low: int = 1, high: int = LARGEST) -> Expr:
    """A number from `low` to `high`. The hint steers heuristics, never correctness."""
    return _atom("symbol", name, (), low, high, hint)


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def spell(dim: Dim, names: Mapping[str, str]) -> str:
    """The formula, with `names` in place of those symbols' own."""
    products = (
        "*".join(
            [str(scale)] * (scale != 1 or not factors) + [_spell_atom(f, names) for f in factors]
        )
        for factors, scale in terms(dim)
    )
    return " + ".join(products).replace("+ -", "- ") or "0"


def _spell_atom(atom: Atom, names: Mapping[str, str]) -> str:
    operands = [spell(operand, names) for operand in atom.args]
    if atom.kind == "symbol":
        return names.get(atom.name, atom.name)
    if atom.kind == "div":
        return "(({})//({}))".format(*operands)
    return f"{(atom.name or atom.kind).split()[0]}({', '.join(operands)})"


def _polynomial(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for factors, scale in parts:
        total[factors] = total.get(factors, 0) + scale
    kept = [term for term in total.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))
    if kept and kept[0][0]:
        return Expr(tuple(kept))
    return kept[0][1] if kept else 0


# Equal layers ask for the same sizes. Equal results are then one object, and quick to compare.
@functools.lru_cache(4096, typed=True)
def _sum(a: Expr, b: Dim) -> Dim:
    return a if b == 0 else _polynomial((*a.terms, *terms(b)))


@functools.lru_cache(4096, typed=True)
def _times(a: Expr, b: Dim) -> Dim:
    if b == 1:
        return a
    return _polynomial(
        (tuple(sorted(m + n, key=hash)), x * y) for m, x in a.terms for n, y in terms(b)
    )


def bounds(dim: Dim) -> tuple[int, int]:
    """Values that `dim` cannot go below and above."""
    if isinstance(dim, int):
        return dim, dim
    return dim.bounds()


def hint(dim: Dim) -> int:
    """A likely value."""
    if isinstance(dim, int):
        return dim
    return sum(scale * math.prod(atom.hint for atom in factors) for factors, scale in dim.terms)


def likely(size: Dim) -> int:
    """The hint of a size, but at least 1, so that a heuristic can divide by it.

    Where the hints leave nothing, as after the strides of a model of sound, they were too small.
    """
    guess = hint(size)
    return guess if guess > 0 else max(min(bounds(size)[1], 128), 1)


@functools.lru_cache(4096, typed=True)
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """`dividend / divisor` where polynomial long division leaves no remainder."""
    if divisor == 0:
        return None
    lead, lead_scale = terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        factors, scale = terms(dividend)[0]
        if scale % lead_scale or Counter(lead) - Counter(factors):
            return None
        rest = tuple((Counter(factors) - Counter(lead)).elements())
        step = _polynomial([(rest, scale // lead_scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


@functools.lru_cache(4096, typed=True)
def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        exact = exact_quotient(dividend, divisor)
        return _quotient(dividend, divisor) if exact is None else exact
    if divisor < 0:
        return -dividend // -divisor
    whole = _polynomial((m, c // divisor) for m, c in terms(dividend) if not m or c % divisor == 0)
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(scale for factors, scale in rest.terms if factors))
    if common > 1:
        return whole + _polynomial((m, c // common) for m, c in rest.terms) // (divisor // common)
    (inner, *others), scale = rest.terms[0]
    offset = rest - Expr(rest.terms[:1])
    if inner.kind == "div" and not others and scale == 1 and isinstance(offset, int):
        # (x // a + c) // b is (x + c*a) // (a*b), so strided layers stack to one division.
        numerator, first = inner.args
        if isinstance(first, int):
            return whole + (numerator + offset * first) // (first * divisor)
    return whole + _quotient(rest, divisor)


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    (least, most), (smallest, biggest) = bounds(dividend), bounds(divisor)
    if smallest > 0:
        corners = [a // b for a in (least, most) for b in (smallest, biggest)]
        low, high = min(corners), max(corners)
    else:
        high = max(abs(least), abs(most))
        low = 0 if least >= 0 and smallest >= 0 else -high
    if low == high:
        return low
    return _atom("div", "", (dividend, divisor), low, high, hint(dividend) // (hint(divisor) or 1))


@functools.lru_cache(4096, typed=True)
def _extreme(kind: str, a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (kind == "max") else b
    pick = max if kind == "max" else min
    low, high = map(pick, bounds(a), bounds(b))
    return _atom(kind, "", tuple(sorted((a, b), key=hash)), low, high, pick(hint(a), hint(b)))


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def float_op(name: str, *operands: Dim) -> Dim:
    """The result of `floats.apply`, which binding evaluates unless the operands are constant."""
    likely = floats.apply(name, *map(hint, operands))
    if all(isinstance(operand, int) for operand in operands):
        return likely
    return _atom("float", name, operands, *floats.result_range(name), likely)


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    """Divides and rounds up. The divisor must be positive."""
    return (dividend - 1) // divisor + 1


def round_up(dim: Dim, multiple: int) -> Dim:
    return (dim + (multiple - 1)) // multiple * multiple


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def running_sums(sizes: Iterable[Dim]) -> list[Dim]:
    """0, and the sum up to each size. Every run of many terms becomes one factor, so that the sums
    of thousands of open sizes stay short."""
    sums: list[Dim] = [0]
    sealed: Dim = 0
    recent: Dim = 0
    for size in sizes:
        recent += size
        if len(terms(recent)) > _LONGEST_SUM:
            low, high = bounds(recent)
            sealed, recent = sealed + _atom("max", "", (recent, low), low, high, hint(recent)), 0
        sums.append(sealed + recent)
    return sums


def atoms(dims: Iterable[Dim], known: Container[Atom] = ()) -> list[Atom]:
    """Every atom within `dims` that is not `known`, each after those that it is made of."""
    done: dict[Atom, None] = {}

    def factors(among: Iterable[Dim]) -> list[Atom]:
        every = (a for dim in among for m, _ in terms(dim) for a in m)
        return [a for a in every if a not in done and a not in known]

    stack = factors(dims)
    while stack:
        if missing := factors(stack[-1].args):
            stack += missing
        else:
            done[stack.pop()] = None
    return list(done)


def symbols(*dims: Dim) -> set[str]:
    return {atom.name for atom in atoms(dims) if atom.kind == "symbol"}


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the symbols named in `sizes` replaced."""
    if isinstance(dim, int):
        return dim
    values: dict[Atom, Dim] = {}

    def value(part: Dim) -> Dim:
        return sum(scale * product(values[a] for a in m) for m, scale in terms(part))

    for atom in atoms([dim]):
        if atom.kind == "symbol":
            values[atom] = sizes.get(atom.name, Expr((((atom,), 1),)))
        elif atom.kind == "float":
            values[atom] = float_op(atom.name, *map(value, atom.args))
        else:
            a, b = map(value, atom.args)
            values[atom] = a // b if atom.kind == "div" else _extreme(atom.kind, a, b)
    return value(dim)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim`, given one for each of its symbols."""
    return static(substitute(dim, sizes))


def static(dim: Dim) -> int:
    """A dim that the caller knows to be constant."""
    assert isinstance(dim, int), dim
    return dim
