"""Uploads weights, and lets the variants of a model share those that they have in common."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.devices.base import Backend, Memory
from onnxjit.devices.cpu.cores import threads_to_copy
from onnxjit.devices.cpu.memory import Memory as HostMemory
from onnxjit.devices.cpu.memory import address_of
from onnxjit.parallel import parallel_map
from onnxjit.plan.records import Array, Deferred, DType, Packed
from onnxjit.system import host

_BATCH_BYTES = 48 << 20
"""The bytes that are packed at a time, and so are in memory twice. They share huge pages."""


class Uploaded(NamedTuple):
    """A weight in a device's memory, with its type and shape."""

    memory: Memory
    dtype: DType
    shape: tuple[int, ...]

    def content(self) -> Array:
        return _content_of(self.memory, math.prod(self.shape) * self.dtype.itemsize)


class WeightStore:
    """The weights on one device. Equal weights are uploaded once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._uploaded: dict[Hashable, weakref.WeakSet[Memory]] = {}

    def upload(self, weights: list[Array | Deferred]) -> list[Uploaded]:
        """Empties the list. The caller keeps the results alive for as long as they should be
        shared."""
        uploaded: list[Uploaded] = []
        weights.reverse()
        while weights:
            batch = list(_next_batch(weights))
            if (weights or uploaded) and not isinstance(batch[0], Packed):
                host.trim_heap()
            uploaded += self._upload(_all_made(batch))
        return uploaded

    @staticmethod
    def move(places: Mapping[Hashable, memoryview]) -> None:
        """Points weights on the host to copies of them. A run keeps those it began with."""
        for memory, place in places.items():
            if isinstance(memory, HostMemory):
                memory.bytes = np.frombuffer(place, np.uint8)

    def _upload(self, arrays: Sequence[Array]) -> list[Uploaded]:
        keys = [_fingerprint(array) for array in arrays]
        found = [
            next((m for m in self._uploaded.get(key, ()) if _holds(m, array)), None)
            for key, array in zip(keys, arrays, strict=True)
        ]
        firsts: dict[Hashable, int] = {}
        origins = {}
        for index in (index for index, memory in enumerate(found) if memory is None):
            first = firsts.setdefault(keys[index], index)
            origins[index] = first if _same(arrays[first], arrays[index]) else index
        missing = list(dict.fromkeys(origins.values()))
        fresh = dict(zip(missing, self._backend.pack([arrays[i] for i in missing]), strict=True))
        memories = [memory or fresh[origins[index]] for index, memory in enumerate(found)]
        self._uploaded = {key: alive for key, alive in self._uploaded.items() if alive}
        for key, memory in zip(keys, memories, strict=True):
            self._uploaded.setdefault(key, weakref.WeakSet()).add(memory)
        return [Uploaded(m, x.dtype, x.shape) for m, x in zip(memories, arrays, strict=True)]


def _next_batch(stack: list[Array | Deferred]) -> Iterator[Array | Deferred]:
    size = 0
    while stack and size < _BATCH_BYTES:
        yield (weight := stack.pop())
        size += 0 if isinstance(weight, Packed) else weight.size * weight.dtype.itemsize


def _all_made(weights: Sequence[Array | Deferred]) -> list[Array]:
    size = sum(x.size * x.dtype.itemsize for x in weights if isinstance(x, Deferred))
    return parallel_map(
        lambda x: x.make() if isinstance(x, Deferred) else x, weights, threads_to_copy(size)
    )


def _fingerprint(array: Array) -> Hashable:
    """Packed weights begin with scales, which many layers have in common."""
    return array.dtype, array.shape, array.flat[:1024].tobytes()


def _holds(memory: Memory, array: Array) -> bool:
    if isinstance(memory, HostMemory) and memory.handle == address_of(array):
        return True
    return _same(_content_of(memory, array.nbytes).view(array.dtype).reshape(array.shape), array)


def _same(a: Array, b: Array) -> bool:
    """Stored weights that are equal were stored once, so they need not be read."""
    if a is b or (isinstance(a, Packed) and isinstance(b, Packed)):
        return a is b or address_of(a) == address_of(b)
    bits = f"u{a.itemsize}"
    return np.array_equal(a.view(bits), b.view(bits))


def _content_of(memory: Memory, size: int) -> Array:
    if isinstance(memory, HostMemory):
        return memory.bytes[:size]
    memory.read(content := np.empty(size, np.uint8))
    return content
