"""Where a model lets a text be cut into runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from onnxjit.generation.layout import BRANCH, Layout
from onnxjit.storage import digests
from onnxjit.storage.cache import Cache
from onnxjit.storage.source import Source


def floor_of(thresholds: Iterable[int], length: int) -> int:
    """The fewest tokens that a model computes in the same way as a text of this length."""
    floor = 0
    for threshold in thresholds:
        if floor <= threshold < length:
            floor = threshold + 1
    return floor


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
        return floor_of(self._layout.thresholds, length)
