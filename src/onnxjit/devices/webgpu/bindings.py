"""Fits a kernel's operands into the few bindings that an adapter allows.

Operands in the same memory share a binding. Where that is not enough, the smallest memories are
*spilled*: they are copied into one before each dispatch, and back if the kernel writes to them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxjit.devices.webgpu.adapters import Adapter
from onnxjit.devices.webgpu.memory import Memory
from onnxjit.devices.webgpu.shader import Array, Kernel
from onnxjit.errors import Fail


class Spill(NamedTuple):
    memory: int
    start: int
    size: int
    is_written: bool


class Bindings(NamedTuple):
    arrays: tuple[Array, ...]
    memories: list[int]
    """The worker's number for each array's memory."""
    scratch: Memory | None
    """The last array's memory, if others are spilled into it."""
    spills: list[Spill]
    starts: dict[int, int]
    """The bytes by which spilling has moved each operand."""


def fit(
    kernel: Kernel, operands: Sequence[Memory], adapter: Adapter, allocate: Callable[[int], Memory]
) -> Bindings:
    within: dict[Memory, tuple[int, ...]] = defaultdict(tuple)
    for position in sorted(kernel.uses):
        within[operands[position]] += (position,)
    spilled = _to_spill(list(within), adapter)
    scratch, spills, starts = None, [], {}
    if spilled:
        *offsets, size = itertools.accumulate((x.padded for x in spilled), initial=0)
        for memory, start in zip(spilled, offsets, strict=True):
            spills.append(Spill(memory.number, start, memory.padded, kernel.writes(within[memory])))
            starts.update(dict.fromkeys(within.pop(memory), start))
        within[scratch := allocate(size)] = tuple(sorted(starts))
    arrays = tuple(Array(positions, memory.pages) for memory, positions in within.items())
    return Bindings(arrays, [memory.number for memory in within], scratch, spills, starts)


def _to_spill(memories: list[Memory], adapter: Adapter) -> list[Memory]:
    most = adapter.limits["maxStorageBuffersPerShaderStage"]
    memories.sort(key=lambda memory: memory.size)
    pages, size = sum(memory.pages for memory in memories), 0
    for count, memory in enumerate([*memories, None]):
        if pages + -(-size // adapter.page_bytes) <= most:
            return memories[:count]
        if memory:
            pages, size = pages - memory.pages, size + memory.padded
    raise Fail(
        f"A kernel works on {size:,} bytes, and {adapter.description} lets one reach at most "
        f"{most * adapter.page_bytes:,}. Use a smaller batch, or the CPU."
    )
