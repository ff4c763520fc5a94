"""Cuts a prompt into the runs that a model can take."""

from __future__ import annotations

import functools

from onnxjit.generation.layout import BRANCH, Layout
from onnxjit.storage import digests
from onnxjit.storage.cache import Cache
from onnxjit.storage.source import Source

_CHUNK = 256
"""The most tokens of one run, where there is a choice. It bounds the memory of a long prompt."""

_STEP_COST = 8
"""About how many tokens of a prompt are read in the time of a run of one token."""


class Chunking:
    """Most models take any number of tokens after a past. Some take only one, since their causal
    mask is square, and nothing that they declare tells so. A refused run does, and the cache of
    plans remembers it, since finding out takes the compiler."""

    def __init__(self, layout: Layout, source: Source) -> None:
        self._layout, self._source, self._cache = layout, source, Cache.current()

    @functools.cached_property
    def takes_chunks(self) -> bool:
        if BRANCH in self._layout.types:  # its branch for a past may leave more tokens unmasked
            return False
        return not (self._cache and self._cache.read_note(self._note()))

    def remember_refusal(self) -> None:
        self.takes_chunks = False
        if self._cache:
            self._cache.write_note(self._note(), b"one token after a past")

    def _note(self) -> str:
        return digests.of_text("chunks", digests.of_code(), self._source.digest())

    def floor(self, length: int) -> int:
        """The fewest tokens that the model computes in the same way as a text of this length."""
        return max((n + 1 for n in self._layout.thresholds if n < length), default=0)

    def bounds(self, kept: int, length: int) -> list[int]:
        """Where the runs start and end that read a prompt, of which `kept` tokens are cached."""
        floor = self.floor(length)
        if (not kept and length <= _CHUNK) or self.takes_chunks:
            return [kept, *range(max(kept + _CHUNK, floor), length, _CHUNK), length]
        if kept + 1 >= floor and (length - kept) * _STEP_COST <= length:
            return list(range(kept, length + 1))
        return [0, length]
