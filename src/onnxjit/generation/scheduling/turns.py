"""The caches of a model that reads one sequence in a run, so that requests take turns.

Its bits depend on how a text is cut into runs. So a prompt is always cut at the same places, what
is generated is read a token at a time, and only the whole chunks of a prompt are used again.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Hashable

from onnxjit.errors import InvalidArgument
from onnxjit.generation.chunking import Chunking
from onnxjit.generation.context import Context
from onnxjit.generation.scheduling.caches import Budget, Share
from onnxjit.generation.scheduling.request import Request, common_length
from onnxjit.plan.records import Array

_MOST_KEPT = 256
"""Each new prompt is compared with every kept context."""

_SPARE_TOKENS = 256
"""A cache starts with room for at most so many new tokens, and grows when it must."""


@dataclasses.dataclass(eq=False)
class _Hold:
    context: Context
    scope: Hashable
    floor: int
    capacity: int = 0
    reusable: int = 0
    """So many of its tokens were read in whole chunks."""
    last_turn: int = -1


class Turns:
    most_running = sys.maxsize

    def __init__(
        self, new_context: Callable[[], Context], chunking: Chunking, chunk: int, budget: Budget
    ) -> None:
        """A prompt is cut at the multiples of `chunk`."""
        self._new_context, self._chunking = new_context, chunking
        self._chunk, self._budget = chunk, budget
        self._bytes_for = functools.lru_cache(new_context().bytes_for)
        self.longest = bisect.bisect(range(1, 1 << 31), budget.limit, key=self._bytes_for)
        self._turns = itertools.count()
        self.clear()

    def clear(self) -> None:
        self._held: list[_Hold] = []
        self._kept: list[_Hold] = []
        """The least recently used is first."""

    def held_bytes(self) -> int:
        return self._bytes_of(self._held[:])

    def _bytes_of(self, holds: list[_Hold]) -> int:
        return sum(self._bytes_for(x.capacity) for x in holds)

    def awaits(self, request: Request, running: list[Request]) -> bool:
        floor = self._chunking.floor(len(request.tokens))
        return self._chunking.takes_chunks and any(
            (x.scope, x.hold.floor) == (request.scope, floor)
            and x.read < self._cut(request, min(x.prompt_length, common), floor)
            for x in running
            if (common := common_length(x.tokens, request.tokens))
        )

    def _cut(self, request: Request, most: int, floor: int) -> int:
        """The last place up to `most` where a run that reads this request's prompt starts. The
        last run has two tokens or more, so that a model which takes no chunks always refuses."""
        cut = min(most, max(request.prompt_length, floor) - 2) // self._chunk * self._chunk
        return cut if cut >= floor and self._chunking.takes_chunks else 0

    def _reusable(self, hold: _Hold, request: Request, floor: int) -> int:
        if (hold.scope, hold.floor) != (request.scope, floor):
            return 0
        common = min(hold.reusable, common_length(hold.context.tokens, request.tokens))
        return hold.context.resumable(self._cut(request, common, floor))

    def admit(self, request: Request, running: list[Request]) -> bool:
        length = len(request.tokens)
        floor = self._chunking.floor(length)
        capacity = min(length + min(request.writer.remaining - 1, _SPARE_TOKENS), self.longest)
        if self.held_bytes() + self._bytes_for(capacity) > self._budget.limit:
            return False
        found = {x: self._reusable(x, request, floor) for x in (*self._kept, *self._held)}
        read = max(found.values(), default=0)
        if read:
            hold = self._resumed(next(x for x in found if found[x] == read), read, capacity)
        else:
            hold = _Hold(self._new_context(), request.scope, floor)
        self._held.append(hold)
        request.hold, request.read = hold, read
        self._grow(hold, capacity)
        return True

    def _resumed(self, source: _Hold, read: int, capacity: int) -> _Hold:
        """Takes a kept context over if that loses little, or if there is no room for both."""
        if source in self._kept:
            room = self._budget.limit - self.held_bytes() - self._bytes_for(source.capacity)
            self._kept.remove(source)
            loses_little = source.reusable - read <= self._chunk
            if room >= 0 and (loses_little or room < self._bytes_for(capacity)):
                source.context.rewind(read)
                source.reusable, source.last_turn = read, -1
                return source
            self._kept.append(source)
        return _Hold(source.context.branch(read), source.scope, source.floor, read, read)

    def _grow(self, hold: _Hold, capacity: int) -> None:
        hold.capacity = max(hold.capacity, capacity)
        self._evict()
        hold.context.reserve(hold.capacity)

    def _evict(self) -> None:
        """The last context is kept whatever its size, if the limit allows it."""
        room, kept = self._budget.limit - self.held_bytes(), self._bytes_of(self._kept)
        while self._kept and (kept > room or (kept > self._budget.kept and len(self._kept) > 1)):
            kept -= self._bytes_for(self._kept.pop(0).capacity)

    def choose(self, running: list[Request]) -> list[Share]:
        """Running ahead of a reader gains nothing here, so those who wait go first."""
        request = min(running, key=lambda x: (x.unread() > 0, x.hold.last_turn))
        request.hold.last_turn = next(self._turns)
        read, floor = request.read, request.hold.floor
        end = max(request.prompt_length, floor, read + 1)
        cut = -(-max(read + 1, floor) // self._chunk) * self._chunk
        if cut <= self._cut(request, cut, floor):
            end = cut
        return [(request, end, [])]

    def prepare(self, share: Share, others: int) -> bool:
        request, end, _ = share
        if end <= (hold := request.hold).capacity:
            return True
        room = self._budget.limit - self.held_bytes() + self._bytes_for(hold.capacity)
        capacity = max(end, min(hold.capacity * 3 // 2, self.longest))
        if self._bytes_for(capacity) > room:
            return False
        self._grow(hold, capacity)
        return True

    def run(self, shares: list[Share]) -> Array | None:
        ((request, end, _),) = shares
        context, read = request.hold.context, request.read
        is_sound = len(context.tokens) == read  # unless the end of a run was interrupted
        if not is_sound or (0 < read < request.prompt_length and not self._chunking.takes_chunks):
            (context := self._new_context()).reserve(request.hold.capacity)
            request.hold.context, request.hold.reusable, request.read = context, 0, 0
            return None
        try:
            logits: Array = context.append(request.tokens[read:end])[None]
        except InvalidArgument:
            if not read or end - read == 1:
                raise
            self._chunking.remember_refusal()  # the model takes only one token after a past
            return None
        return logits

    def advance(self, request: Request, read: int) -> None:
        hold, request.read = request.hold, read
        if read <= max(request.prompt_length, hold.floor) and not read % self._chunk:
            hold.reusable = read
            hold.context.mark()
        if self._chunking.floor(len(request.tokens)) != hold.floor:
            self.release(request)

    def release(self, request: Request) -> None:
        hold, request.hold = request.hold, None
        self._held.remove(hold)
        if hold.reusable and self._chunking.takes_chunks:
            self._kept = [*(x for x in self._kept if not _covers(hold, x)), hold][-_MOST_KEPT:]
            self._evict()


def _covers(hold: _Hold, other: _Hold) -> bool:
    """Whether a context can serve the follow-ups to another."""
    length = other.reusable
    return (
        (hold.scope, hold.floor) == (other.scope, other.floor)
        and length <= hold.reusable
        and common_length(hold.context.tokens, other.context.tokens) >= length
        and hold.context.resumable(length) == length
    )
