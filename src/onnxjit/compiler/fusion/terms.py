"""Elementwise expressions over strided operands, as fusion grows them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from onnxjit.compiler.dtypes import I8, I64, U8
from onnxjit.compiler.fusion.views import strided
from onnxjit.compiler.problems import PARAMETER, Access, Formula, Step
from onnxjit.compiler.walk import postorder
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import DType

_ARITHMETIC = {"add", "sub", "mul", "neg", "min", "max"}
_CHEAP = frozenset(_ARITHMETIC | {"lt", "le", "eq", "and", "or", "not", "select", "cast"})
_MOST_CHEAP = 10


@frozen(eq=False)
class Term:
    """A `Step` that points at its arguments and its operand."""

    op: str
    dtype: DType
    args: tuple[Term, ...] = ()
    access: Access | None = None
    detail: bytes | str = b""


def load(access: Access) -> Term:
    return Term("load", access.memory.dtype, access=access)


def position(shape: Shape, start: Dim, steps: Shape | None = None) -> Term:
    """`start + sum(index * step)` over a domain, or with no steps, `start` everywhere."""
    if steps is None and start == 1:
        return Term("literal", I64, detail=np.int64(1).tobytes())
    return Term("position", I64, access=strided(None, start, shape, steps or [0] * len(shape)))


def _walk(roots: Iterable[Term]) -> list[Term]:
    return postorder(roots, lambda term: term.args)


def loads(roots: Iterable[Term]) -> list[Access]:
    return [term.access for term in _walk(roots) if term.op == "load" and term.access]


def gathers_by_lane(root: Term) -> list[Access]:
    """The loads whose loaded index changes along the last axis."""
    moved = (x for x in _walk([root]) if x.op == "load" and x.args)
    return [x.access for x in moved if x.access and any(y.strides[-1] != 0 for y in loads(x.args))]


def size(root: Term) -> int:
    return len(_walk([root]))


def is_cheap(root: Term) -> bool:
    """Whether the expression takes a few instructions, and reads memory by strides alone."""
    steps = _walk([root])
    operations = [step.op for step in steps if step.args]
    is_short = len(operations) <= _MOST_CHEAP and _CHEAP.issuperset(operations)
    return is_short and all(step.op != "result" for step in steps)


def bytes_under(root: Term) -> Term | None:
    """The byte that a wider value is made from, if a few steps with literals alone make it."""
    term = root
    for _ in range(_MOST_CHEAP):
        varying = [arg for arg in term.args if arg.op != "literal" and arg.detail != PARAMETER]
        if term.op not in _CHEAP or len(varying) != 1 or term.dtype.itemsize == 1:
            return None
        if (term := varying[0]).dtype in (U8, I8):
            return term
    return None


def substituted(root: Term, old: Term, new: Term, rank: int) -> Term:
    """The expression over `new` in place of `old`, in a domain of that rank. It loads no other."""
    if root is old:
        return new
    access = root.access and dataclasses.replace(root.access, strides=(0,) * rank)
    args = tuple(substituted(arg, old, new, rank) for arg in root.args)
    return dataclasses.replace(root, args=args, access=access)


def is_per_row(root: Term, reduced: Sequence[int]) -> bool:
    """Whether the expression has one value all along the reduced axes."""
    steps = postorder([root], lambda term: () if term.op == "reduce" else term.args)
    moves = (step.access.strides[axis] != 0 for step in steps if step.access for axis in reduced)
    return not any(moves) and all(step.op != "scan" for step in steps)


def remap(root: Term, move: Callable[[Access], Access | None]) -> Term | None:
    """The same expression with every access moved, if all of them can be."""
    new: dict[Term, Term] = {}
    for term in _walk([root]):
        access = term.access and move(term.access)
        if term.access and not access:
            return None
        args = tuple(new[arg] for arg in term.args)
        new[term] = dataclasses.replace(term, args=args, access=access)
    return new[root]


def uniform(root: Term, still: tuple[int, ...]) -> Term | None:
    """An expression that has one value all over its domain, with the strides of another domain."""
    return remap(
        root, lambda x: dataclasses.replace(x, strides=still) if set(x.strides) <= {0} else None
    )


def linearize(stores: Sequence[tuple[Term, Access]]) -> tuple[Formula, tuple[Access, ...]]:
    """Numbers the steps and operands, merging those that are the same."""
    operands: dict[Access, int] = {}
    steps: dict[Step, int] = {}
    number: dict[Term, int] = {}
    for term in _walk(term for term, _ in stores):
        operand = operands.setdefault(term.access, len(operands)) if term.access else None
        step = Step(term.op, term.dtype, tuple(number[a] for a in term.args), operand, term.detail)
        number[term] = steps.setdefault(step, len(steps))
    written = tuple((number[term], operands.setdefault(to, len(operands))) for term, to in stores)
    return Formula(tuple(steps), written), tuple(operands)
