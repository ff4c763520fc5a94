"""Writes the sequences of a step as the inputs of a packed model."""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.generation.packing import ports
from onnxjit.plan.paging import PAGE, TILE
from onnxjit.plan.records import Array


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


class Tables:
    """A step flushes the processor's caches, after which each call into NumPy takes many times as
    long. So all tables lie in one buffer, and their arrays stay while their sizes do."""

    def __init__(self, inputs: Collection[str], feeds: dict[str, Array]) -> None:
        """It keeps the tables that are among a model's inputs up to date in `feeds`."""
        self._inputs, self._feeds = inputs, feeds
        self._sizes: tuple[int, ...] = ()
        self._columns: list[list[int]] = [[] for _ in range(7)]
        self._format, self._memory = struct.Struct(""), bytearray()

    def fill(self, parts: Sequence[Part], floor: int) -> int:
        """Returns how many tokens get logits."""
        tokens, positions, saves, scored, tiles, spans, pages = columns = self._columns
        for column in columns:
            column.clear()
        width = 0
        for part in parts:
            width = max(width, (part.start + len(part.tokens) - 1) // PAGE + 1)
        for number, (own, start, used, wanted, source, kept) in enumerate(parts):
            row, count = len(tokens), len(own)
            tokens += own
            positions += range(start, start + count)
            saves += [0] * (count - len(kept))
            saves += kept
            scored += range(row + count - wanted, row + count)
            for first in range(0, count, TILE):
                tiles += row + first, min(count - first, TILE), start + first, number
            spans += row, count, source
            pages += used[:width]
            pages += [0] * (width - len(used))
        picked = scored or [0]  # a plan's sizes are never 0
        if (
            sizes := (len(tokens), len(picked), len(tiles), len(parts), width, floor)
        ) != self._sizes:
            self._lay_out(*sizes)
            self._sizes = sizes
        numbers = *tokens, *positions, *saves, *picked, *tiles, *spans, *pages
        self._format.pack_into(self._memory, 0, *numbers)
        return len(scored)

    def _lay_out(
        self, tokens: int, scored: int, tiles: int, parts: int, width: int, floor: int
    ) -> None:
        shapes = dict.fromkeys((ports.TOKENS, ports.POSITIONS, ports.SAVES), (1, tokens))
        shapes |= {ports.SCORED: (scored, 1), ports.TILES: (tiles // 4, 4)}
        shapes |= {ports.PARTS: (parts, 3), ports.PAGES: (parts, width)}
        self._sizes = ()
        self._format = struct.Struct(f"{sum(a * b for a, b in shapes.values())}q")
        self._memory, offset = bytearray(self._format.size), 0
        for name, shape in shapes.items():
            if name in self._inputs:
                self._feeds[name] = np.ndarray(shape, np.int64, self._memory, offset)
            offset += 8 * shape[0] * shape[1]
        if ports.FLOOR in self._inputs:
            self._feeds[ports.FLOOR] = np.empty(max(floor, 1), np.uint8)
