"""The tokens that a model has read, with its states after them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.api.binding import run_bound
from onnxjit.devices import Buffer, Device
from onnxjit.errors import Fail
from onnxjit.execution.variants import Variants
from onnxjit.generation.layout import BRANCH, POSITIONS, Layout, StatePort
from onnxjit.plan.records import Array
from onnxjit.runtime.run import Run, dense

_MOST_MARKS = 4


class Context:
    """One request uses a context at a time. After an error it still holds what it had read.

    A cache that has every position can be cut back to any length. A state of a fixed size, or a
    window that has slid, only goes back to where `mark` has kept it.
    """

    def __init__(self, variants: Variants, layout: Layout, device: Device | None) -> None:
        """The states lie on `device`, or without one on the host, as all copied caches do."""
        self._variants, self._layout, self._device = variants, layout, device
        self.tokens: list[int] = []
        self._capacity = 0
        self._states: dict[str, Any] = {x.state.input: _empty(x, 0) for x in layout.states}
        self._fed_back = [port for port in layout.states if not port.in_place]
        self._marks: dict[int, dict[str, Array]] = {}
        """By their length, the states that cannot be cut back. Nothing writes into their arrays."""
        self._spares: dict[str, Buffer] = {}
        """On a device, each state of a fixed size takes turns with another buffer."""

    def append(self, tokens: Sequence[int]) -> Array:
        """Reads tokens in one run, and returns the last one's logits."""
        had, (decoder, types) = len(self.tokens), (self._layout.decoder, self._layout.types)
        if (total := had + len(tokens)) > self._capacity:
            self.reserve(max(total, self._capacity * 3 // 2))
        feeds = self._states | {decoder.tokens: np.array([tokens], types[decoder.tokens])}
        if decoder.mask in types:
            feeds[decoder.mask] = np.ones((1, total), types[decoder.mask])
        if POSITIONS in types:
            shape = (*self._layout.position_rows, len(tokens))
            feeds[POSITIONS] = np.full(shape, np.arange(had, total), types[POSITIONS])
        if BRANCH in types:
            feeds[BRANCH] = np.array([had > 0])
        outputs = self._run(feeds)
        if had and (latest := self._variants.latest):
            self._layout.report_copies(latest.plan, self._variants.settings)
        self._states = {x.state.input: outputs[x.state.output] for x in self._layout.states}
        self.tokens += tokens
        logits: Array = outputs[self._layout.logits]
        return logits.reshape(-1)

    def _run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        layout, device = self._layout, self._device
        if not device:
            return self._variants.run(Run(feeds, shared=layout.shared))[0]
        targets: dict[str, Any] = dict.fromkeys(x.state.output for x in self._fed_back)
        targets |= {x.output: feeds[x.input] for x in layout.shared} | {layout.logits: None}
        fixed = [port for port in self._fed_back if port.axis is None]
        for port in fixed:
            if not isinstance(feeds[name := port.state.input], Buffer):
                feeds[name] = device.upload(feeds[name])
            spare = self._spares.pop(name, None)
            targets[port.state.output] = spare or device.zeros(port.shape, port.dtype)
        results = run_bound(self._variants, feeds, targets, layout.shared)
        self._spares = {port.state.input: feeds[port.state.input] for port in fixed}
        return dict(zip(targets, results, strict=True))

    def bytes_for(self, length: int) -> int:
        """The most that a context holds with room for so many tokens."""
        copies = _MOST_MARKS + 2
        return sum(
            math.prod(x.shape_for(length)) * x.dtype.itemsize * (copies if x.axis is None else 1)
            for x in self._layout.states
        )

    def reserve(self, length: int) -> None:
        """Makes room for so many tokens."""
        if length > self._capacity:
            self._take_caches(self, len(self.tokens), length)

    def _take_caches(self, source: Context, filled: int, capacity: int) -> None:
        """Makes new caches that are updated in place, with the first positions of a context's."""
        try:
            for port in (x for x in self._layout.states if x.in_place):
                new, name = _empty(port, capacity), port.state.input
                new[:, :, :filled] = _on_host(source._states[name])[:, :, :filled]
                self._states[name] = self._device.upload(new) if self._device else new
        except MemoryError as error:
            self.rewind(0)
            self._capacity = 0
            raise Fail(f"Out of memory for a KV cache of {capacity} tokens.") from error
        self._capacity = capacity

    def _forgetful(self) -> list[str]:
        """The states that do not have each position."""
        return [
            x.state.input
            for x in self._fed_back
            if x.axis is None or self._states[x.state.input].shape[x.axis] != len(self.tokens)
        ]

    def mark(self) -> None:
        """Lets the context come back to its present length. The oldest marks are dropped."""
        if self.tokens and self._forgetful():
            names = (port.state.input for port in self._fed_back)
            self._marks[len(self.tokens)] = {x: _on_host(self._states[x]) for x in names}
            self._marks = dict(sorted(self._marks.items())[-_MOST_MARKS:])

    def resumable(self, length: int) -> int:
        """The greatest length up to this one that the context can go back to."""
        if length >= len(self.tokens) or not self._forgetful():
            return min(length, len(self.tokens))
        return max((mark for mark in self._marks if mark <= length), default=0)

    def rewind(self, length: int) -> None:
        """Goes back to a length that is `resumable`."""
        if length < len(self.tokens):
            self._states |= self._fed_back_at(length)
            self._marks = {mark: x for mark, x in self._marks.items() if mark <= length}
            del self.tokens[length:]

    def _fed_back_at(self, length: int) -> dict[str, Array]:
        if not length:
            return {port.state.input: _empty(port, 0) for port in self._fed_back}
        if length < len(self.tokens) and self._forgetful():
            return self._marks[length]
        now = {port: _on_host(self._states[port.state.input]) for port in self._fed_back}
        return {
            port.state.input: dense(x[tuple(map(slice, port.shape_for(length)))])
            for port, x in now.items()
        }

    def branch(self, length: int) -> Context:
        """A new context with a copy of this one's first tokens. Their number is `resumable`."""
        other = Context(self._variants, self._layout, self._device)
        other._take_caches(self, length, length)
        other._states |= self._fed_back_at(length)
        other._marks = {mark: x for mark, x in self._marks.items() if mark <= length}
        other.tokens = self.tokens[:length]
        return other


def _empty(port: StatePort, positions: int) -> Array:
    return np.zeros(port.shape_for(positions), port.dtype)


def _on_host(state: Array | Buffer) -> Array:
    return state.numpy() if isinstance(state, Buffer) else state
