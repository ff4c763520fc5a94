"""Uploads weights, and lets the variants of a model share those that they have in common."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

from onnxjit.devices.base import Buffer, Device
from onnxjit.plan.records import Array


class WeightStore:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._uploaded: dict[Hashable, weakref.WeakSet[Buffer]] = {}

    def upload(self, arrays: Sequence[Array]) -> list[Buffer]:
        """The caller keeps the buffers alive for as long as they should be shared."""
        keys = [_fingerprint(array) for array in arrays]
        found = [
            next((b for b in self._uploaded.get(key, ()) if b.holds(array)), None)
            for key, array in zip(keys, arrays, strict=True)
        ]
        missing = [array for array, buffer in zip(arrays, found, strict=True) if buffer is None]
        fresh = iter(self._device.upload(missing))
        buffers = [buffer or next(fresh) for buffer in found]
        self._uploaded = {key: alive for key, alive in self._uploaded.items() if alive}
        for key, buffer in zip(keys, buffers, strict=True):
            self._uploaded.setdefault(key, weakref.WeakSet()).add(buffer)
        return buffers


def _fingerprint(array: Array) -> Hashable:
    return array.dtype, array.shape, array.flat[:4].tobytes()
