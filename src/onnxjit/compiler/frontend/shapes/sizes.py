"""Symbolic sizes as a user's shape rule sees them: as integers that are right whatever it does.

Sums, products and quotients stay symbolic. A comparison records a guard. Anything else needs the
number itself, and so compiles a variant for each value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.compiler.frontend.shapes.assumptions import Assumptions
from onnxjit.plan.dims import Dim, Expr, Shape


def for_user(assume: Assumptions, shape: Shape) -> tuple[Any, ...]:
    return tuple(OpenSize(assume, size) if isinstance(size, Expr) else size for size in shape)


def dim_of(size: Any) -> Dim:
    return size._dim if isinstance(size, OpenSize) else operator.index(size)


def _binary(op: Callable[..., Any], symbolic: Callable[..., Any] | None, swap: bool = False) -> Any:
    def method(self: OpenSize, other: Any) -> Any:
        if symbolic and isinstance(other, OpenSize | int | np.integer):
            a, b = (dim_of(other), self._dim) if swap else (self._dim, dim_of(other))
            return for_user(self._assume, (symbolic(self._assume, a, b),))[0]
        if op in (operator.eq, operator.ne) and isinstance(other, str | None):
            return op is operator.ne
        return op(other, int(self)) if swap else op(int(self), other)

    return method


def _pair(op: Callable[..., Any], symbolic: Callable[..., Any] | None) -> tuple[Any, Any]:
    return _binary(op, symbolic), _binary(op, symbolic, swap=True)


def _quotient(assume: Assumptions, a: Dim, b: Dim) -> Dim:
    return a // (b if assume.non_negative(b - 1) else assume.fix(b))


def _equal(assume: Assumptions, a: Dim, b: Dim) -> bool:
    return assume.equal(a, b, likely=isinstance(b, Expr))


class OpenSize:
    """A symbolic size that behaves like an integer in a user's shape rule."""

    __array_ufunc__ = None

    def __init__(self, assume: Assumptions, dim: Expr) -> None:
        self._assume, self._dim = assume, dim

    __add__, __radd__ = _pair(operator.add, lambda _, a, b: a + b)
    __sub__, __rsub__ = _pair(operator.sub, lambda _, a, b: a - b)
    __mul__, __rmul__ = _pair(operator.mul, lambda _, a, b: a * b)
    __floordiv__, __rfloordiv__ = _pair(operator.floordiv, _quotient)
    __mod__, __rmod__ = _pair(operator.mod, lambda assume, a, b: a - _quotient(assume, a, b) * b)
    __truediv__, __rtruediv__ = _pair(operator.truediv, None)
    __pow__, __rpow__ = _pair(operator.pow, None)
    __lshift__, __rlshift__ = _pair(operator.lshift, None)
    __rshift__, __rrshift__ = _pair(operator.rshift, None)
    __and__, __rand__ = _pair(operator.and_, None)
    __or__, __ror__ = _pair(operator.or_, None)
    __divmod__, __rdivmod__ = _pair(divmod, None)
    __ge__, __le__ = _pair(operator.ge, lambda assume, a, b: assume.non_negative(a - b))
    __gt__, __lt__ = _pair(operator.gt, lambda assume, a, b: assume.non_negative(a - b - 1))
    __eq__ = _binary(operator.eq, _equal)
    __ne__ = _binary(operator.ne, lambda *args: not _equal(*args))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return self._assume.fix(self._dim)

    def __hash__(self) -> int:
        return hash(int(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __repr__(self) -> str:
        return self._assume.show(self._dim)
