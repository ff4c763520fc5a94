"""One sequence on its way through the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from onnxjit.generation.writing.writer import Piece
from onnxjit.plan.records import Array

AHEAD = 32
"""A sequence pauses when so many of its pieces wait for their reader."""


class Writes(Protocol):
    """What the scheduler uses of a `Writer`."""

    @property
    def remaining(self) -> int: ...

    def write(self, logits: Array) -> Piece: ...

    def anew(self) -> Writes: ...


class Request:
    """Its reader and whoever runs a step share it without a lock."""

    def __init__(self, prompt: Sequence[int], writer: Writes, scope: Hashable) -> None:
        self.prompt_length, self.scope = len(prompt), scope
        self.has_ended = not writer.remaining
        """Either side may set it, and nobody clears it."""
        # The reader's fields
        self.taken = 0
        self.is_wanted = self.is_closed = self.is_muted = False
        self.watcher: Callable[[], object] | None = None
        # The steps' fields
        self.tokens = list(prompt)
        self.read = 0
        """How many of the tokens lie in the cache. The last one is always still to be read."""
        self.hold: Any = None
        """Its share of the cache, if it has one."""
        self.cached_tokens: int | None = None
        self.runs_alone = False
        """A step that it shared has failed, and it may be the cause."""
        self.pieces: list[Piece] = []
        self.error: Exception | None = None
        self.writer, self._is_writing = writer, False

    def wants_a_step(self) -> bool:
        """One that must first be read again waits until its reader has nothing left. Otherwise
        two readers that take turns could evict each other for every token."""
        return self.is_wanted and self.unread() < (AHEAD if self.hold else 1)

    def unread(self) -> int:
        """How far it is ahead of its reader. The reader of a muted one waits for its end."""
        return 0 if self.is_muted else len(self.pieces) - self.taken

    def write(self, logits: Array, row: int, proposal: Sequence[int]) -> int:
        """Picks tokens from `row` on while they are the proposed ones, and counts those."""
        self._is_writing, tokens, accepted = True, self.tokens, 0
        try:
            while True:
                piece = self.writer.write(logits[row + accepted])
                if len(tokens) - self.prompt_length == len(self.pieces):  # else it is a replay
                    self.pieces.append(piece)
                if piece.finish or piece.token is None:
                    self.has_ended = True
                    break
                tokens.append(piece.token)
                if accepted == len(proposal) or piece.token != proposal[accepted]:
                    break
                accepted += 1
        except Exception as error:
            self.fail(error)
        self._is_writing = False
        return accepted

    def fail(self, error: Exception) -> None:
        self.error, self.has_ended = error, True

    def recover(self) -> None:
        """Gives up the cache after an interrupted step. A writer that was interrupted cannot be
        trusted, so a new one writes the same pieces again, unseen."""
        self.hold = None
        if self._is_writing and not self.has_ended:
            self.writer = self.writer.anew()
            del self.tokens[self.prompt_length :]
            self._is_writing = False
        self.notify()

    def notify(self) -> None:
        if self.watcher and (not self.is_muted or self.has_ended):
            try:
                self.watcher()
            except Exception as error:
                self.fail(error)


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of the common prefix of two lists or two tuples. It compares slices, in C."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = min((low + high + 1) // 2, 2 * low + 64)
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
