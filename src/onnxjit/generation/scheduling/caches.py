"""What the scheduler needs of a model and its caches."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from onnxjit.generation.scheduling.request import Request
from onnxjit.plan.records import Array
from onnxjit.system import host

_KEPT_BYTES = 512 << 20


class Budget(NamedTuple):
    limit: int
    """The most bytes of all caches together."""
    kept: int
    """The caches stop growing for the sake of kept prefixes when those take so many bytes."""


def budget_of(cache_bytes: int | None) -> Budget:
    if cache_bytes is not None:
        return Budget(cache_bytes, cache_bytes)
    limit = host.memory() // 2
    return Budget(limit, min(limit // 4, _KEPT_BYTES))


Share = tuple[Request, int, list[int]]
"""A request's part in a step: it reads its tokens up to an end, and then the proposed ones. If that
is the end of its tokens, it gets logits for the last one and for each proposed one."""


class Caches(Protocol):
    """Only the thread that runs a step calls it. Lists of requests have the oldest first."""

    longest: int
    """The most tokens that one sequence can have read."""
    most_running: int

    def held_bytes(self) -> int:
        """The bytes that sequences hold, without the prefixes that are merely kept."""

    def awaits(self, request: Request, running: list[Request]) -> bool:
        """Whether a new request had better wait for another that is reading their common prefix."""

    def admit(self, request: Request, running: list[Request]) -> bool:
        """Sets the request's `hold` and `read`, if there is room for all its tokens."""

    def choose(self, running: list[Request]) -> list[Share]:
        """The shares of the next step."""

    def prepare(self, share: Share, others: int) -> bool:
        """Makes room for a share, if there is any. It may shorten the proposal, which leaves some
        room for so many other shares."""

    def run(self, shares: list[Share]) -> Array | None:
        """The rows of logits, or None if the step must be planned anew. An interrupted run may be
        planned anew too."""

    def advance(self, request: Request, read: int) -> None:
        """Records that so many tokens are now read. It may release the request."""

    def release(self, request: Request) -> None:
        """Ends the request's hold, and keeps what it has read for as long as there is room."""

    def clear(self) -> None:
        """Forgets all that is held or kept, whatever state an interruption has left it in."""
