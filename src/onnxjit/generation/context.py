"""The tokens that a model has read, with their KV cache."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.api.binding import run_bound
from onnxjit.devices import Buffer, Device
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.execution.variants import Variants
from onnxjit.generation.chunking import Chunking
from onnxjit.generation.layout import BRANCH, POSITIONS, CachePort, Layout
from onnxjit.plan.records import Array
from onnxjit.runtime.run import Run, dense


class Context:
    """One call uses a context at a time. After an error it still holds what it had read."""

    def __init__(
        self, variants: Variants, layout: Layout, chunking: Chunking, device: Device | None
    ) -> None:
        """The caches that are updated in place lie on `device`, or without one on the host."""
        self._variants, self._layout, self._device = variants, layout, device
        self.tokens: list[int] = []
        self._chunking = chunking
        self._floor = 0
        """The cache serves only the lengths that have this floor."""
        self._capacity = 0
        self._caches: dict[str, Any] = {x.state.input: _empty(x, 0) for x in layout.caches}
        self._copied = [cache.state for cache in layout.caches if not cache.in_place]

    def shared_prefix(self, prompt: Sequence[int]) -> int:
        pairs = enumerate(zip(self.tokens, prompt, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(prompt)))

    def start(self, prompt: Sequence[int], spare: int) -> Array:
        """Reads the part of a prompt that is new, and returns the last token's logits. It makes
        room for `spare` more tokens."""
        if (floor := self._chunking.floor(len(prompt))) != self._floor:
            self._rewind(0)
            self._floor = floor
        kept = min(self.shared_prefix(prompt), len(prompt) - 1)
        bounds = self._chunking.bounds(kept, len(prompt))
        self._rewind(bounds[0])
        self._reserve(len(prompt) + spare)
        for first, end in itertools.pairwise(bounds):
            try:
                logits = self._append(prompt[first:end])
            except InvalidArgument:
                if not first or end - first == 1:
                    raise
                self._rewind(0)  # the model may take only one token after a past
                logits = self._append(prompt)
                self._chunking.remember_refusal()
                break
        return logits

    def read(self, token: int) -> Array:
        """Appends a token, and returns its logits."""
        if self._chunking.floor(len(self.tokens) + 1) != self._floor:
            return self.start([*self.tokens, token], 0)
        return self._append([token])

    def _rewind(self, kept: int) -> None:
        del self.tokens[kept:]
        for name in (state.input for state in self._copied):
            self._caches[name] = dense(self._caches[name][:, :, :kept])

    def _append(self, tokens: Sequence[int]) -> Array:
        had, (decoder, types) = len(self.tokens), (self._layout.decoder, self._layout.types)
        self._reserve(total := had + len(tokens))
        feeds = self._caches | {
            decoder.tokens: np.array([tokens], types[decoder.tokens]),
            decoder.mask: np.ones((1, total), types[decoder.mask]),
        }
        if POSITIONS in types:
            shape = (*self._layout.position_rows, len(tokens))
            feeds[POSITIONS] = np.full(shape, np.arange(had, total), types[POSITIONS])
        if BRANCH in types:
            feeds[BRANCH] = np.array([had > 0])
        outputs = self._run(feeds)
        self._caches = {x.state.input: outputs[x.state.output] for x in self._layout.caches}
        self.tokens += tokens
        logits: Array = outputs[self._layout.logits]
        return logits.reshape(-1)

    def _run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        layout = self._layout
        if not self._device:
            return self._variants.run(Run(feeds, shared=layout.shared))[0]
        targets = dict.fromkeys([layout.logits, *(x.output for x in self._copied)])
        targets |= {state.output: feeds[state.input] for state in layout.shared}
        results = run_bound(self._variants, feeds, targets, layout.shared)
        return dict(zip(targets, results, strict=True))

    def _reserve(self, length: int) -> None:
        if length <= self._capacity:
            return
        capacity, had = max(length, self._capacity * 3 // 2), len(self.tokens)
        try:
            for port in (cache for cache in self._layout.caches if cache.in_place):
                old, new = self._caches[port.state.input], _empty(port, capacity)
                new[:, :, :had] = (old.numpy() if isinstance(old, Buffer) else old)[:, :, :had]
                self._caches[port.state.input] = self._device.upload(new) if self._device else new
        except MemoryError as error:
            self.tokens, self._capacity = [], 0
            raise Fail(f"Out of memory for a KV cache of {capacity} tokens.") from error
        self._capacity = capacity


def _empty(port: CachePort, positions: int) -> Array:
    return np.zeros((1, port.heads, positions, port.size), port.dtype)
