"""The caches of a model that reads many sequences in one run, and what each step holds."""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Collection

from onnxjit.generation.chunking import floor_of
from onnxjit.generation.packing.model import PAGE, PackedModel, Part
from onnxjit.generation.scheduling.caches import Budget, Share
from onnxjit.generation.scheduling.pages import Lease, Pages
from onnxjit.generation.scheduling.proposals import Proposer
from onnxjit.generation.scheduling.request import Request, common_length
from onnxjit.generation.scheduling.speculation import MOST_PROPOSED, Speculation
from onnxjit.plan.records import Array

_CHUNK, _SMALL_CHUNK = 256, 32
"""The most tokens of prompts in a step: when nobody is decoding, and when somebody is."""

_OPENING = 8
"""A chat template ends a prompt by opening the answer, in fewer tokens than this. In the next
turn's prompt it may spell that opening differently."""


@dataclasses.dataclass(eq=False)
class _Hold:
    lease: Lease
    floor: int
    ceiling: int
    """The cache serves only the lengths from `floor` to this."""
    marks: set[int]
    """The lengths at which a chunk ends and the fixed-size states are kept."""
    proposer: Proposer | None = None


class Packed:
    def __init__(
        self, model: PackedModel, thresholds: Collection[int], budget: Budget, speculate: bool
    ) -> None:
        """Past each of the `thresholds` the model computes all positions in another way."""
        self._model, self._thresholds, self._pages = model, thresholds, Pages(model, budget)
        self._speculation = Speculation() if speculate else None
        self.longest = self._pages.most_pages * PAGE
        self.most_running = self._pages.most_slots // 2 or sys.maxsize
        self._spacing = PAGE * min(max(model.slot_bytes // (model.page_bytes or 1), 4), 16)
        """Snapshots lie so far apart in a prompt that they take about as much as its pages."""
        self._last_floor = 0
        self._serving_oldest: set[int] = set()
        """The floors whose last chunk went to the oldest prompt."""

    def clear(self) -> None:
        self._pages.clear()

    def held_bytes(self) -> int:
        return self._pages.held_bytes()

    def awaits(self, request: Request, running: list[Request]) -> bool:
        key = request.scope, floor_of(self._thresholds, len(request.tokens))
        for other in running:
            if len(other.tokens) - other.read > 1 and (other.scope, other.hold.floor) == key:
                common = min(common_length(other.tokens, request.tokens), len(request.tokens) - 1)
                if other.read < (shared := common // PAGE * PAGE):
                    if self._model.slot_bytes:
                        other.hold.marks.add(shared)
                    return True
        return False

    def admit(self, request: Request, running: list[Request]) -> bool:
        """It leaves a page for each who is running, or they would soon take this one's back."""
        floor = floor_of(self._thresholds, len(request.tokens))
        found = self._pages.lease((request.scope, floor), request.tokens, len(running))
        if not found:
            return False
        lease, request.read, common = found
        ceiling = min((x for x in self._thresholds if x >= floor), default=sys.maxsize)
        request.hold = _Hold(lease, floor, ceiling, self._marks(request, common))
        return True

    def _marks(self, request: Request, common: int) -> set[int]:
        """Where a later text is likely to leave this one: where this one left an earlier one, as
        after a system prompt, and before the answer. The end of a sequence is always kept."""
        if not self._model.slot_bytes:
            return set()
        length = request.prompt_length
        places = common, length - _OPENING, *range(0, length - PAGE, self._spacing)
        return {x for x in places if request.read + 2 * _OPENING <= x < length}

    def choose(self, running: list[Request]) -> list[Share]:
        if len(running) > 1:
            running = self._of_one_floor(running)
        shares: list[Share] = []
        for request in running:
            if request.read + 1 == len(request.tokens):
                shares.append((request, request.read + 1, []))
        if len(shares) < len(running):
            ends = self._chunks(running, _SMALL_CHUNK if shares else _CHUNK)
            ends |= {request: end for request, end, _ in shares}
            return [(x, ends[x], []) for x in running if x in ends]
        if self._speculation:
            self._propose(shares, self._speculation)
        return shares

    def _propose(self, shares: list[Share], speculation: Speculation) -> None:
        offers, least = [], speculation.least_chance(len(shares))
        for request, end, proposal in shares:
            hold: _Hold = request.hold
            proposer = hold.proposer = hold.proposer or Proposer(request.tokens)
            if proposer.update() > least:
                most = min(request.writer.remaining - 1, hold.ceiling - end, MOST_PROPOSED)
                offers.append((proposer, most, proposal))
        if offers:
            speculation.propose(len(shares), offers)

    def _of_one_floor(self, running: list[Request]) -> list[Request]:
        floors = {x.hold.floor for x in running}
        floor = min((x for x in floors if x > self._last_floor), default=min(floors))
        self._last_floor = floor
        return [x for x in running if x.hold.floor == floor]

    def _chunks(self, running: list[Request], budget: int) -> dict[Request, int]:
        """The oldest prompt and the shortest go first in turn. So a short one need not wait for a
        long one, and many short ones cannot hold a long one up."""
        reading = [x for x in running if x.read + 1 < len(x.tokens)]
        self._serving_oldest ^= {floor := reading[0].hold.floor}
        if floor not in self._serving_oldest:
            reading.sort(key=lambda x: len(x.tokens) - x.read)
        ends = {}
        for request in reading:
            marks = (x for x in request.hold.marks if x > request.read)
            ends[request] = min(len(request.tokens), request.read + budget, *marks)
            if not (budget := budget - (ends[request] - request.read)):
                break
        return ends

    def prepare(self, share: Share, others: int) -> bool:
        request, end, proposal = share
        lease = request.hold.lease
        if end + len(proposal) <= len(lease.pages) * PAGE and not self._model.slot_bytes:
            return True
        granted = self._pages.extend(lease, end, len(proposal), others)
        if granted is not None:
            del proposal[granted:]
        return granted is not None

    def run(self, shares: list[Share]) -> Array:
        parts, rows, unscored = [], 0, 0
        for request, end, proposal in shares:
            lease, tokens = request.hold.lease, request.tokens[request.read : end] + proposal
            scored = 1 + len(proposal) if end == len(request.tokens) else 0
            parts.append(Part(tokens, request.read, lease.pages, scored, lease.slot, lease.saves))
            rows, unscored = rows + len(tokens), unscored + len(tokens) - scored
        start = time.perf_counter()
        logits = self._model.step(parts, request.hold.floor)
        if self._speculation and not unscored:
            self._speculation.observe(rows, time.perf_counter() - start)
        return logits

    def advance(self, request: Request, read: int) -> None:
        hold: _Hold = request.hold
        lease, start, request.read = hold.lease, request.read, read
        if read >= (lease.depth + 1) * PAGE:
            self._pages.share(lease, request.tokens, read)
        if lease.saves:  # one for each scored token, or one for a chunk
            self._pages.go_on_from(lease, min(read - start, len(lease.saves)) - 1)
        if read in hold.marks:
            self._pages.snapshot(lease, request.tokens, read)
        if len(request.tokens) > hold.ceiling:
            self.release(request)

    def release(self, request: Request) -> None:
        self._pages.release(request.hold.lease, request.tokens, request.read)
        request.hold = None
