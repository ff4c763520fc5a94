"""Joins the products of one input, the norm before them and the maps over their heads."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxjit.compiler.fusion import views
from onnxjit.compiler.fusion.heads import head_map, leaves_enough_items
from onnxjit.compiler.problems import (
    Buffer,
    Contraction,
    NativeCall,
    Problem,
    Projections,
    Rows,
    Work,
    buffers_read,
    buffers_written,
    overwrites_state,
)
from onnxjit.plan.dims import product


class Joining(NamedTuple):
    """What the device says about the parts."""

    allows: Callable[[Rows | Contraction], bool]
    family: Callable[[Contraction], str]
    """Products of one family can be joined. One that must stay alone has an empty string."""
    panel: Callable[[Contraction], int]
    """The columns that a product computes at once."""


_MOST_PRODUCTS = 4
_MOST_PASSED = 12
"""A product moves up past at most so many steps, which keeps the time linear."""


def join_projections(steps: Sequence[Work], joining: Joining) -> tuple[Work, ...]:
    reads = Counter(buffer for step in steps for buffer in buffers_read(step))
    taken: set[int] = set()
    work: list[Work] = []
    for index, step in enumerate(steps):
        if index in taken:
            continue
        if not (isinstance(step, Contraction) and joining.allows(step) and joining.family(step)):
            work.append(step)
            continue
        joined, passed = Projections(None, (step,)), list[Problem]()
        for at in range(index + 1, min(index + 1 + _MOST_PASSED, len(steps))):
            if at in taken:
                continue
            if not isinstance(later := steps[at], Problem) or isinstance(later, NativeCall):
                break
            if isinstance(later, Rows | Contraction) and (
                wider := _with(later, joined, passed, joining)
            ):
                joined = wider
                taken.add(at)
            else:
                passed.append(later)
        norm = work[-1] if work else None
        if isinstance(norm, Rows) and joining.allows(norm) and _feeds_only(norm, joined, reads):
            work[-1] = dataclasses.replace(joined, norm=norm)
        else:
            work.append(joined if joined.products[1:] or joined.maps else step)
    return tuple(work)


def _with(
    later: Rows | Contraction,
    joined: Projections,
    passed: Sequence[Problem],
    joining: Joining,
) -> Projections | None:
    """The projections with one more part, if that can move up to them."""
    products, maps = joined.products, [x.rows for x in joined.maps]
    if not (joining.allows(later) and _moves_past(later, passed) and _is_independent(later, maps)):
        return None
    if isinstance(later, Contraction):
        fits = _fits(later, products) and joining.family(later) == joining.family(products[0])
        return dataclasses.replace(joined, products=(*products, later)) if fits else None
    if not (found := head_map(later, products)):
        return None
    source, written = products[found.product], buffers_written(later)
    fits = leaves_enough_items(found, source, joining.panel(source))
    fits &= all(written.isdisjoint(buffers_read(x)) for x in products)
    fits &= not overwrites_state(later, joined)
    return dataclasses.replace(joined, maps=(*joined.maps, found)) if fits else None


def _is_private(work: Problem) -> bool:
    """Whether no other buffer can lie in the memory of those that the problem uses."""
    return all(
        x.temporary or x.constant is not None for x in (*buffers_read(work), *buffers_written(work))
    )


def _is_independent(later: Problem, others: Sequence[Problem]) -> bool:
    read, written = set(buffers_read(later)), buffers_written(later)
    return all(
        read.isdisjoint(buffers_written(step)) and written.isdisjoint(buffers_read(step))
        for step in others
    )


def _moves_past(later: Problem, passed: Sequence[Problem]) -> bool:
    overwrites = any(buffers_written(later) & buffers_written(step) for step in passed)
    return not passed or (_is_private(later) and _is_independent(later, passed) and not overwrites)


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


def _feeds_only(norm: Rows, joined: Projections, reads: Counter[Buffer]) -> bool:
    """Whether the rows of its only result are the products' input, and nothing else reads them."""
    body, first = norm.body, joined.products[0]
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
        and reads[result.memory] == len(joined.products)
        and all(access.strides[-1] in (0, 1) for access in body.operands)
        and buffers_written(joined).isdisjoint(buffers_read(norm))
        and not overwrites_state(joined, norm)
    )
