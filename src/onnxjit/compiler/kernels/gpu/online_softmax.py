"""Proves that a formula is a softmax which can be computed a block of columns at a time.

That holds if each weight is `exp(score - peak)` times factors that are the same along the row, and
the peak is the row's greatest score or more. The powers can then be taken from the greatest score
so far, and be corrected at the end by one factor for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxjit.compiler.dtypes import F32, HALVES
from onnxjit.compiler.kernels.formula import needed
from onnxjit.compiler.problems import Formula

_MAXIMA = ("max", "max_unordered")


class Softmax(NamedTuple):
    """The steps of a formula that make it a softmax."""

    score: int
    greatest: int
    power: int
    mass: int
    weight: int
    """The result, before it is rounded to the type in which it is stored."""
    others: tuple[int, ...]
    """Further reductions, which depend on no reduction."""


def recognize(formula: Formula, moving: Sequence[bool]) -> Softmax | None:
    """`moving` says which operands change along the row."""
    steps, ((weight, _),) = formula.steps, formula.stores
    if steps[weight].op == "cast" and steps[weight].dtype in HALVES:
        (weight,) = steps[weight].args
    varies: list[bool] = []
    for step in steps:
        own = step.op == "scan" or (step.operand is not None and moving[step.operand])
        varies.append(step.op != "reduce" and (own or any(varies[arg] for arg in step.args)))
    if (power := _power_in(formula, weight, varies)) is None or steps[power].dtype != F32:
        return None
    shifted = steps[steps[power].args[0]]
    if shifted.op != "sub" or varies[peak := shifted.args[1]]:
        return None
    score = shifted.args[0]
    reductions = [i for i, step in enumerate(steps) if step.op == "reduce"]
    candidates = (peak, *(steps[peak].args if steps[peak].op in _MAXIMA else ()))
    greatest = [i for i in candidates if i in reductions and steps[i].detail in _MAXIMA]
    greatest = [i for i in greatest if steps[i].args == (score,)]
    masses = [i for i in reductions if (steps[i].args, steps[i].detail) == ((power,), "add")]
    if len(greatest) != 1 or len(masses) != 1:
        return None
    others = tuple(i for i in reductions if i not in (*greatest, *masses))
    sources = needed(formula, [score, *(steps[i].args[0] for i in others)], ())
    if any(steps[source].op in ("reduce", "scan") for source in sources):
        return None
    return Softmax(score, greatest[0], power, masses[0], weight, others)


def _power_in(formula: Formula, index: int, varies: Sequence[bool]) -> int | None:
    """The exponential of which the step is a multiple, by one factor for each row."""
    steps = formula.steps

    def is_zero(arg: int) -> bool:
        return steps[arg].op == "literal" and not any(steps[arg].detail)

    def is_nan_test(test: int, tested: int) -> bool:
        """A row of a softmax has NaN everywhere or nowhere."""
        inner = steps[steps[test].args[0]] if steps[test].op == "not" else None
        return bool(inner and inner.op == "eq" and inner.args == (tested, tested))

    while (step := steps[index]).op not in ("exp", "exp_nonpositive"):
        match step.op, step.args:
            case "mul" | "div", (index, factor) if not varies[factor]:
                pass
            case "mul", (factor, index) if not varies[factor]:
                pass
            case "select", (test, zero, index) if is_zero(zero) and (
                not varies[test] or is_nan_test(test, index)
            ):
                pass
            case "select", (test, index, zero) if is_zero(zero) and not varies[test]:
                pass
            case _:
                return None
    return index
