"""Joins the products of one input, and the norm that makes that input, into one problem."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxjit.compiler.fusion import views
from onnxjit.compiler.problems import (
    Buffer,
    Contraction,
    Problem,
    Projections,
    Rows,
    SerialWork,
    Work,
    buffers_read,
    buffers_written,
)
from onnxjit.plan.dims import product

Family: TypeAlias = Callable[[Rows | Contraction], str]
"""A function that gives products the same name if they can be joined. A part that must stay
alone gets an empty string."""

_MOST_PRODUCTS = 4
_MOST_PASSED = 12
"""A product moves up past at most so many steps, which keeps the time linear."""


def join_projections(steps: Sequence[Work], family: Family) -> tuple[Work, ...]:
    reads = Counter(buffer for step in steps for buffer in buffers_read(step))
    taken: set[int] = set()
    work: list[Work] = []
    for index, step in enumerate(steps):
        if index in taken:
            continue
        if not (isinstance(step, Contraction) and (own := family(step))):
            work.append(step)
            continue
        products, passed = [step], list[Problem | SerialWork]()
        for at in range(index + 1, min(index + 1 + _MOST_PASSED, len(steps))):
            if at in taken:
                continue
            if not isinstance(later := steps[at], Problem | SerialWork):
                break
            if (
                isinstance(later, Contraction)
                and _fits(later, products)
                and family(later) == own
                and _moves_past(later, passed)
            ):
                products.append(later)
                taken.add(at)
            else:
                passed.append(later)
        norm = work[-1] if work else None
        if isinstance(norm, Rows) and family(norm) and _feeds_only(norm, products, reads):
            work[-1] = Projections(norm, tuple(products))
        else:
            work.append(Projections(None, tuple(products)) if products[1:] else step)
    return tuple(work)


def _is_private(work: Problem) -> bool:
    """Whether no other buffer can lie in the memory of those that the problem uses."""
    return all(
        x.temporary or x.constant is not None for x in (*buffers_read(work), *buffers_written(work))
    )


def _moves_past(later: Contraction, passed: Sequence[Problem | SerialWork]) -> bool:
    read, written = set(buffers_read(later)), buffers_written(later)
    return not passed or (
        _is_private(later)
        and all(
            read.isdisjoint(buffers_written(step)) and written.isdisjoint(buffers_read(step))
            for step in passed
        )
    )


def _fits(later: Contraction, products: Sequence[Contraction]) -> bool:
    """Whether it has the others' input, and needs of their results only its own element."""
    first, body, written = products[0], later.body, buffers_written(later)
    if (later.a, later.depth, body.shape[:-1]) != (first.a, first.depth, first.body.shape[:-1]):
        return False
    loads = [(s, body.operands[s.operand or 0]) for s in body.formula.steps if s.op == "load"]
    for earlier in products:
        results = buffers_written(earlier)
        if later.a.buffer in results or not written.isdisjoint(buffers_read(earlier)):
            return False
        if any(
            step.args or earlier.body.shape != body.shape or access not in earlier.body.written()
            for step, access in loads
            if access.buffer in results
        ):
            return False
    return len(products) < _MOST_PRODUCTS


def _feeds_only(norm: Rows, products: Sequence[Contraction], reads: Counter[Buffer]) -> bool:
    """Whether the rows of its only result are the products' input, and nothing else reads them."""
    body, first = norm.body, products[0]
    result, *others = body.written()
    rows = (*first.body.shape[:-1], first.depth)
    return (
        not others
        and norm.reduced == (len(body.shape) - 1,)
        and result.memory.temporary
        and result == views.dense(result.buffer, body.shape)
        and first.a == views.dense(result.buffer, rows)
        and (body.shape[-1], product(body.shape)) == (first.depth, product(rows))
        and result.memory.size == product(rows)
        and reads[result.memory] == len(products)
        and all(access.strides[-1] in (0, 1) for access in body.operands)
        and all(buffers_written(x).isdisjoint(buffers_read(norm)) for x in products)
    )
