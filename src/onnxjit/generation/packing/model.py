"""Runs a packed model, and holds the pool of its states."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from onnxjit.devices.cpu.memory import allocate
from onnxjit.execution.variants import Variants
from onnxjit.generation.packing import ports
from onnxjit.generation.packing.tables import Part as Part
from onnxjit.generation.packing.tables import Tables
from onnxjit.plan.paging import PAGE as PAGE
from onnxjit.plan.records import Array, State
from onnxjit.runtime.run import Run
from onnxjit.storage.source import Change


def packed_or(otherwise: Change, about: ports.About) -> Change:
    """The change that packs a model, or makes the other change where that is not possible."""

    def edit(model: Any) -> None:
        from onnxjit.generation.packing.rewrite import pack

        if not pack(model, about):
            otherwise.edit(model)

    key = "packed", tuple(about.decoder), about.head_size, about.limit, otherwise.about
    return Change(key, edit=edit)


def refusal_of(variants: Variants) -> str:
    """Why a model is not packed, or nothing if it is."""
    if any(port.name == ports.LOGITS for port in variants.interface.outputs):
        return ""
    return variants.interface.metadata.custom_metadata_map.get(ports.REFUSAL, "it runs on a GPU")


class PackedModel:
    """One plan serves every step, and a token's logits have the same bits in any of them.

    One thread at a time may use it. A step that fails or is interrupted can be run again.
    """

    def __init__(self, variants: Variants) -> None:
        self._variants, interface = variants, variants.interface
        self.thresholds = set(json.loads(interface.metadata.custom_metadata_map[ports.THRESHOLDS]))
        """The lengths past which the model computes every position in another way."""
        *_, width = interface.outputs[0].shape or (None,)
        self.vocabulary = width if isinstance(width, int) else None
        self._feeds: dict[str, Array] = {
            port.name: np.zeros((0, *cast(tuple[int, ...], port.shape[1:])), port.dtype)
            for port in interface.inputs
            if port.shape and port.name.startswith((ports.CACHE, ports.SLOTS))
        }
        self._shared = tuple(State(name, f"{name}, updated") for name in self._feeds)
        self._tables = Tables({port.name for port in interface.inputs}, self._feeds)
        self.page_bytes, self.slot_bytes = (
            sum(x.itemsize * math.prod(x.shape[1:]) for x in self._states(kind).values())
            for kind in (ports.CACHE, ports.SLOTS)
        )

    def _states(self, kind: str) -> dict[str, Array]:
        return {name: x for name, x in self._feeds.items() if name.startswith(kind)}

    def reserve(self, pages: int, slots: int) -> None:
        """Grows the pool, which keeps its content. Memory that is never touched costs nothing."""
        for kind, count in ((ports.CACHE, pages), (ports.SLOTS, slots)):
            for name in [name for name, x in self._states(kind).items() if len(x) < count]:
                old = self._feeds[name]
                shape = count, *old.shape[1:]
                new = np.ndarray(shape, old.dtype, allocate(math.prod(shape) * old.itemsize))
                new[: len(old)] = old
                self._feeds[name] = new

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._states(ports.CACHE).values():
            cache[target] = cache[source]

    def step(self, parts: Sequence[Part], floor: int = 0) -> Array:
        """The logits of the parts' scored tokens, in order. All parts have the same `floor`."""
        count, variants = self._tables.fill(parts, floor), self._variants
        found = variants.run_unchecked(self._feeds, self._shared)
        (logits,) = found or variants.run(Run(self._feeds, shared=self._shared))[0].values()
        return cast(Array, logits[0, :count])
