"""Decides which temporaries share a slot of the arena. That choice holds for every shape."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.problems import Buffer
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Lifetime

_WORTH_PACKING = 0.9
_MOST_TRIED = 64
"""The most slots that are tried for one temporary, which keeps the time linear."""


class _Lifetime(NamedTuple):
    first: int
    last: int
    branch: int
    size: Dim


@dataclass(eq=False)
class _Slot:
    size: Dim
    stays: list[tuple[int, int]] = field(default_factory=list)


@frozen()
class Arena:
    """The slots that one device's temporaries share."""

    places: dict[Buffer, tuple[int, Dim]]
    """Each buffer's slot, and its byte offset in the slot's allocation."""
    sizes: tuple[Dim, ...]
    """The bytes of each allocation."""
    lifetimes: tuple[Lifetime, ...]


def place(
    uses: Sequence[tuple[int, Sequence[Buffer]]],
    overwrites: Sequence[Mapping[Buffer, Buffer]],
    contiguous: bool,
) -> Arena:
    """Assigns temporaries to slots, given the branch and the temporaries of each task.

    A slot serves one branch, since reusing it on another would make that one wait.
    """
    lives: dict[Buffer, _Lifetime] = {}
    for index, (branch, buffers) in enumerate(uses):
        for x in buffers:
            life = lives.get(x) or _Lifetime(index, index, branch, x.size * x.dtype.itemsize)
            lives[x] = life._replace(last=index)
    origins = _origins(lives, overwrites)
    joined = {origins[x]: lives[origins[x]]._replace(last=life.last) for x, life in lives.items()}
    homes = _in_order(joined)
    if _total(tighter := _by_size(joined)) < _WORTH_PACKING * _total(homes):
        homes = tighter
    homes = {buffer: homes[origin] for buffer, origin in origins.items()}
    places: dict[_Slot, tuple[int, Dim]] = {}
    end: Dim = 0
    for slot in dict.fromkeys(homes.values()):
        places[slot] = len(places), end
        if contiguous:
            end += dims.round_up(slot.size, CACHE_LINE)
    sizes = (end,) if contiguous else tuple(slot.size for slot in places)
    lifetimes = tuple(
        (places[slot][0], lives[x].first, lives[x].last, x.size, x.dtype.itemsize)
        for x, slot in homes.items()
    )
    return Arena({buffer: places[slot] for buffer, slot in homes.items()}, sizes, lifetimes)


def _origins(
    lives: Mapping[Buffer, _Lifetime], overwrites: Sequence[Mapping[Buffer, Buffer]]
) -> dict[Buffer, Buffer]:
    """For each temporary, the first of those that overwrite each other in turn.

    A core has just read the lines that it then writes. Those of any other slot may be in another
    core's cache, and writing them takes up to ten times as long.
    """
    origins: dict[Buffer, Buffer] = {}
    for buffer, life in lives.items():
        source = overwrites[life.first].get(buffer, buffer)
        ends = source in origins and lives[source].last == life.first
        origins[buffer] = (
            origins[source] if ends and lives[source].branch == life.branch else buffer
        )
    return origins


def _total(homes: Mapping[Buffer, _Slot]) -> int:
    return sum(dims.hint(slot.size) for slot in set(homes.values()))


def _in_order(lives: Mapping[Buffer, _Lifetime]) -> dict[Buffer, _Slot]:
    """Assigns slots in the order of first use, which favours memory that is still in cache."""
    homes: dict[Buffer, _Slot] = {}
    free: dict[int, list[_Slot]] = defaultdict(list)
    ending = deque(sorted(lives, key=lambda buffer: lives[buffer].last))
    for buffer, life in lives.items():
        while lives[ending[0]].last < life.first:
            free[lives[ending[0]].branch].append(homes[ending.popleft()])
        homes[buffer] = _take(free[life.branch], life.size)
    return homes


def _by_size(lives: Mapping[Buffer, _Lifetime]) -> dict[Buffer, _Slot]:
    """Assigns the largest first, so that no small, long-lived temporary holds on to a large
    slot."""
    homes: dict[Buffer, _Slot] = {}
    slots: dict[int, list[_Slot]] = defaultdict(list)
    for buffer, life in sorted(lives.items(), key=lambda item: -dims.hint(item[1].size)):
        for slot in slots[life.branch][-_MOST_TRIED:]:
            at = bisect.bisect_left(slot.stays, (life.last + 1,))
            if not at or slot.stays[at - 1][1] < life.first:
                slot.size = dims.maximum(slot.size, life.size)
                break
        else:
            slots[life.branch].append(slot := _Slot(life.size))
        bisect.insort(slot.stays, (life.first, life.last))
        homes[buffer] = slot
    return homes


def _take(free: list[_Slot], size: Dim) -> _Slot:
    """The tightest slot that likely fits, or else the largest, grown. Among equals, the one freed
    last, which is likeliest to be in cache."""
    if not free:
        return _Slot(size)

    def misfit(slot: _Slot) -> tuple[bool, int]:
        spare = dims.hint(slot.size) - dims.hint(size)
        return spare < 0, abs(spare)

    slot = min(reversed(free), key=misfit)
    free.remove(slot)
    slot.size = dims.maximum(slot.size, size)
    return slot
