"""Runs a packed model, and holds the pool of its states."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxjit.errors import Fail
from onnxjit.execution.variants import Variants
from onnxjit.generation.layout import Decoder
from onnxjit.generation.packing import ports
from onnxjit.plan.paging import PAGE as PAGE
from onnxjit.plan.paging import TILE
from onnxjit.plan.records import Array, State
from onnxjit.runtime.run import Run
from onnxjit.storage.source import Change


class Part(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int
    """The position of the first of them."""
    pages: Sequence[int]
    """The pages of all positions up to the last token's. Those from `start` on are written."""
    scored: int
    """How many of the last tokens get logits. It may be 0."""
    source: int = 0
    """The slot with the fixed-size states before the tokens. Slot 0 has those of an empty text."""
    saves: Sequence[int] = ()
    """The slots that get the states after each of the last tokens. None is a source of the step."""


def packed_or(otherwise: Change, decoder: Decoder, head_size: int | None) -> Change:
    """The change that packs a model, or makes the other change where that is not possible."""

    def edit(model: Any) -> None:
        from onnxjit.generation.packing.rewrite import pack

        if not pack(model, decoder, head_size):
            otherwise.edit(model)

    return Change(("packed", tuple(decoder), head_size, otherwise.about), edit=edit)


def refusal_of(variants: Variants) -> str:
    """Why a model is not packed, or nothing if it is."""
    if any(port.name == ports.LOGITS for port in variants.interface.outputs):
        return ""
    return variants.interface.metadata.custom_metadata_map.get(ports.REFUSAL, "it runs on a GPU")


class PackedModel:
    """One plan serves every step, and a token's logits have the same bits in any of them.

    One thread at a time may use it. A step that fails or is interrupted can be run again.
    """

    def __init__(self, variants: Variants, decoder: Decoder) -> None:
        self._variants, self._tokens = variants, decoder.tokens
        interface = variants.interface
        self._types = {port.name: np.dtype(port.dtype) for port in interface.inputs}
        self.thresholds = set(json.loads(interface.metadata.custom_metadata_map[ports.THRESHOLDS]))
        """The lengths past which the model computes every position in another way."""
        *_, width = interface.outputs[0].shape or (None,)
        self.vocabulary = width if isinstance(width, int) else None
        self._pool: dict[str, Array] = {
            port.name: np.zeros((0, *map(int, port.shape[1:])), port.dtype)  # type: ignore[arg-type]
            for port in interface.inputs
            if port.shape and port.name.startswith((ports.CACHE, ports.SLOTS))
        }
        self._shared = tuple(State(name, f"{name}, updated") for name in self._pool)
        self.page_bytes, self.slot_bytes = (
            sum(x.itemsize * int(np.prod(x.shape[1:])) for x in self._states(kind).values())
            for kind in (ports.CACHE, ports.SLOTS)
        )

    def _states(self, kind: str) -> dict[str, Array]:
        return {name: x for name, x in self._pool.items() if name.startswith(kind)}

    def reserve(self, pages: int, slots: int) -> None:
        """Grows the pool, which keeps its content. Memory that is never touched costs nothing."""
        for kind, count in ((ports.CACHE, pages), (ports.SLOTS, slots)):
            for name in [name for name, x in self._states(kind).items() if len(x) < count]:
                old = self._pool[name]
                try:
                    new = _aligned_zeros((count, *old.shape[1:]), old.dtype)
                except MemoryError as error:
                    size = pages * self.page_bytes + slots * self.slot_bytes
                    raise Fail(f"Out of memory for {size:,} bytes of KV cache.") from error
                new[: len(old)] = old
                self._pool[name] = new

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._states(ports.CACHE).values():
            cache[target] = cache[source]

    def step(self, parts: Sequence[Part], floor: int = 0) -> Array:
        """The logits of the parts' scored tokens, in order. All parts have the same `floor`."""
        tokens, positions, scored, tiles = list[int](), list[int](), list[int](), list[int]()
        counts = [(part.start + len(part.tokens) - 1) // PAGE + 1 for part in parts]
        pages = np.zeros((len(parts), max(counts)), np.int64)
        for number, part in enumerate(parts):
            row, count = len(tokens), len(part.tokens)
            tokens += part.tokens
            positions += range(part.start, part.start + count)
            scored += range(row + count - part.scored, row + count)
            for first in range(0, count, TILE):
                tiles += row + first, min(count - first, TILE), part.start + first, number
            pages[number, : counts[number]] = part.pages[: counts[number]]
        feeds = self._pool | {
            self._tokens: np.array([tokens], self._types[self._tokens]),
            ports.SCORED: np.array(scored or [0], np.int64).reshape(-1, 1),
        }
        if self.page_bytes:
            feeds[ports.TILES] = np.array(tiles, np.int64).reshape(-1, 4)
            feeds[ports.PAGES] = pages
        if ports.PARTS in self._types:
            feeds |= _slot_tables(parts)
        if ports.POSITIONS in self._types:
            feeds[ports.POSITIONS] = np.array([positions], np.int64)
        if ports.FLOOR in self._types:
            feeds[ports.FLOOR] = np.empty(max(floor, 1), np.uint8)
        logits: Array = self._variants.run(Run(feeds, shared=self._shared))[0][ports.LOGITS]
        return logits.reshape(-1, logits.shape[-1])[: len(scored)]


def _slot_tables(parts: Sequence[Part]) -> dict[str, Array]:
    rows, saves = [], list[int]()
    for part in parts:
        rows.append((len(saves), len(part.tokens), part.source))
        saves += [0] * (len(part.tokens) - len(part.saves)) + [*part.saves]
    return {ports.PARTS: np.array(rows, np.int64), ports.SAVES: np.array([saves], np.int64)}


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros that start at a cache line, so that no vector of them lies in two."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)
