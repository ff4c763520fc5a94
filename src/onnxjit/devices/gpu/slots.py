"""The memory of one run on a GPU.

Each slot of the arena is an allocation of its own. OpenCL caps the size of one, and leaves it
undefined what happens when two queues change one at the same time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from onnxjit.devices import base
from onnxjit.plan.records import Region, Space

Key: TypeAlias = tuple[Space, int]

FAULTS: Key = (Space.FAULTS, 0)

_Memory = TypeVar("_Memory", bound=base.Memory)


def key_of(region: Region) -> Key:
    return FAULTS if region.space is Space.FAULTS else (region.space, region.index)


class Slots(base.Workspace, Generic[_Memory]):
    def __init__(self, allocate: Callable[[int], _Memory], largest: int) -> None:
        self.allocate, self._largest = allocate, largest
        self.memories: dict[Key, _Memory] = {}
        self._faults: base.Memory | None = None
        self._may_have_faults = False

    def allocate_faults(self, size: int) -> base.Memory:
        return self.allocate(size)

    def reserve(self, arena: Sequence[int], mirrors: Mapping[int, int]) -> None:
        for space, sizes in ((Space.ARENA, enumerate(arena)), (Space.EXTERNAL, mirrors.items())):
            for index, size in sizes:
                self._grow((space, index), size)

    def extend(self, cell: int, size: int, stream: base.Stream) -> None:
        old = self.memories.get(key := (Space.EXTERNAL, cell))
        if self._grow(key, size) and old and old.size:
            stream.copy(old, self.memories[key], old.size)
            stream.finish()

    def swap(self, one: int, other: int) -> None:
        first, second = (self._memory((Space.EXTERNAL, cell)) for cell in (one, other))
        self.memories.update({(Space.EXTERNAL, one): second, (Space.EXTERNAL, other): first})

    def _memory(self, key: Key) -> _Memory:
        """A cell that has only been empty so far has no memory yet."""
        if key not in self.memories:
            self._grow(key, 0)
        return self.memories[key]

    def _grow(self, key: Key, size: int) -> bool:
        """Grows a slot by at least half, so that ever longer inputs cause few allocations."""
        if key in self.memories:
            if (old := self.memories[key].size) >= size:
                return False
            del self.memories[key]
            size = max(size, min(old * 3 // 2, self._largest))
        self.memories[key] = self.allocate(size)
        return True

    def find(self, keys: Iterable[Key], frame: base.Frame, checks: int) -> dict[Key, base.Memory]:
        """The memory for kernels that are about to be launched.

        A clean run leaves the faults zeroed.
        """
        found: dict[Key, base.Memory] = {}
        for key in keys:
            if key == FAULTS:
                self._may_have_faults = True
                if not self._faults or self._faults.size < 16 * checks:
                    fresh = self.allocate_faults(16 * checks)
                    fresh.write(np.zeros(fresh.size, np.uint8))
                    self._faults = fresh
                found[key] = self._faults
                continue
            own = frame.resident.get(key[1]) if key[0] is Space.EXTERNAL else None
            found[key] = own or self._memory(key)
        return found

    def check(self) -> None:
        if self._may_have_faults and (faults := self._faults):
            words = np.empty(faults.size // 8, np.int64)
            faults.read(base.bytes_of(words))
            if words.any():
                faults.write(np.zeros(faults.size, np.uint8))
                raise base.KernelFault.of(words.tolist())
        self._may_have_faults = False
