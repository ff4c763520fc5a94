"""Sorts the positions of a row with a thread for each, in a few phases and with no barrier.

A thread counts the items that go before its own. In the first phase it does so within a short run.
Each later phase merges several runs, where a binary search of each gives the count.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_RUN_BITS, _MERGE_BITS = 5, 3
_WAYS = 1 << _MERGE_BITS


def phases_for(length: Dim) -> Dim:
    runs = (1 << bits for bits in range(_RUN_BITS, 31, _MERGE_BITS))
    return 1 + sum(dims.minimum(dims.maximum(length - 1, 0) // run, 1) for run in runs)


def rank(
    k: Code,
    phase: Value,
    position: Value,
    length: Value,
    wanted: Value,
    earlier: Value,
    precedes: Callable[[Value, Value], Value],
    place: Callable[[Value, Value], None],
) -> None:
    """One thread's share of a phase. Only the first `wanted` items of a run are kept.

    `earlier` points to the row as the last phase has left it. `place` takes a position and its
    item.
    """
    item, start, before = k.var(position), k.var(0), k.var(0)
    with k.when(phase.eq(0)):
        start.set(position >> _RUN_BITS << _RUN_BITS)
        for other in k.range(start.get(), (start.get() + (1 << _RUN_BITS)).min(length)):
            before.set(before.get() + precedes(other, position).to(k.index))
    with k.otherwise():
        bits = phase * _MERGE_BITS + (_RUN_BITS - _MERGE_BITS)
        own = position >> bits
        first = own // _WAYS * _WAYS
        start.set(first << bits)
        before.set(position - (own << bits))
        with k.when(before.get() < wanted):
            item.set((earlier + position).load())
            for run in k.range(first, (first + _WAYS).min(((length - 1) >> bits) + 1)):
                size = (length - (run << bits)).min(k.const(1) << bits).min(wanted)
                size = run.eq(own).select(0, size)
                found = _search(k, earlier + (run << bits), size, item.get(), precedes)
                before.set(before.get() + found)
    with k.when(before.get() < wanted):
        place(start.get() + before.get(), item.get())


def _search(
    k: Code, run: Value, size: Value, item: Value, precedes: Callable[[Value, Value], Value]
) -> Value:
    """How many items of a sorted run go before this one."""
    low, high = k.var(0), k.var(size)
    with k.loop():
        k.break_if(low.get() >= high.get())
        middle = low.get() + (high.get() - low.get()) // 2
        is_earlier = precedes((run + middle).load(), item)
        low.set(is_earlier.select(middle + 1, low.get()))
        high.set(is_earlier.select(high.get(), middle))
    return low.get()
