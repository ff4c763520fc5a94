"""Decides which temporaries share bytes of the arena. That choice holds for every shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.kernels.problems import Buffer
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim


@dataclass(eq=False)
class _Slot:
    size: Dim


def place(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, Dim], Dim]:
    """Given the temporaries of each task, returns their byte offsets and the arena's size."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    homes: dict[Buffer, _Slot] = {}
    free: list[_Slot] = []
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in homes:
                homes[buffer] = _take(free, buffer.size * buffer.dtype.itemsize)
        free += [homes[buffer] for buffer in dict.fromkeys(buffers) if last_use[buffer] == index]
    offsets: dict[_Slot, Dim] = {}
    end: Dim = 0
    for slot in dict.fromkeys(homes.values()):
        offsets[slot], end = end, end + dims.round_up(slot.size, CACHE_LINE)
    return {buffer: offsets[slot] for buffer, slot in homes.items()}, end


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
