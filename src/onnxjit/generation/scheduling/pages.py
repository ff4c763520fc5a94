"""Which pages and slots each sequence holds, and which of them are shared or kept."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable

from onnxjit.generation.packing.model import PAGE, PackedModel
from onnxjit.generation.scheduling.caches import Budget
from onnxjit.generation.scheduling.pool import Pool
from onnxjit.generation.scheduling.prefixes import Node, Snapshot, match

_PAGES_AHEAD = 4
"""Growing the pool copies it, which is better done before an answer than in the middle of it."""

_RECORD_BYTES = 4096
"""About what the records of a page take, which is all that a model with no attention has."""


@dataclasses.dataclass(eq=False)
class Lease:
    """The pages and slots of one sequence."""

    pages: list[int]
    node: Node
    """The last of its pages that are in the tree, or the root."""
    depth: int
    """How many of its pages are in the tree. They are full, and others may hold them too."""
    slot: int
    saves: list[int] = dataclasses.field(default_factory=list)
    """The slots that the coming step writes."""


class Pages:
    """Pages and slots each have a fixed part of the budget, since neither pool ever shrinks."""

    def __init__(self, model: PackedModel, budget: Budget) -> None:
        self._model, self._page_bytes = model, max(model.page_bytes, _RECORD_BYTES)
        self._limits, self._most_kept = self._counts(budget.limit, 2), self._counts(budget.kept, 4)
        self.most_pages, self.most_slots = self._limits
        self._reserved = 0, 0
        self.clear()

    def _counts(self, size: int, fewest_slots: int) -> tuple[int, int]:
        """Slots get up to half, but are not many more than the pages."""
        slots, slot_bytes = 0, self._model.slot_bytes
        if slot_bytes:
            slots = min(size // 2 // slot_bytes, 64 + size // self._page_bytes // 2)
            slots = max(slots, fewest_slots)
        return max(size - slots * slot_bytes, 0) // self._page_bytes, slots

    def clear(self) -> None:
        self._pages = Pool(self.most_pages, self._most_kept[0])
        self._slots = Pool(self.most_slots, self._most_kept[1], first=1)
        self._roots: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()

    def held_bytes(self) -> int:
        return self._pages.held * self._model.page_bytes + self._slots.held * self._model.slot_bytes

    def lease(self, key: Hashable, tokens: list[int], spare: int) -> tuple[Lease, int, int] | None:
        """Pages for all the tokens, if `spare` more are left then. With them come the count of
        tokens that are read already, and of those that an earlier text of this key shares."""
        root = self._roots.setdefault(key, Node())
        path, read, slot, common = match(root, tokens, bool(self.most_slots))
        pages = [node.page for node in path[1:]]
        new = -(-len(tokens) // PAGE) - len(pages)
        if new + spare + sum(not self._pages.is_held(x) for x in pages) > self._pages.available:
            return None
        self._reserve(new + _PAGES_AHEAD, 0)
        lease = Lease(pages, path[-1], len(pages), slot)
        for page in pages:
            self._pages.hold(page)
        if slot:
            self._slots.hold(slot)
        if rest := tuple(tokens[lease.depth * PAGE : read]):
            source = lease.node.closest(rest)[0].page
            pages.append(self._pages.take())  # which may evict the source, but changes no memory
            if pages[-1] != source:
                self._model.copy_page(source, pages[-1])
        pages += [self._pages.take() for _ in range(lease.depth + new - len(pages))]
        return lease, read, common

    def extend(self, lease: Lease, end: int, wished: int, spare: int) -> int | None:
        """Makes room for a step that reads up to `end`, and for as many of `wished` more tokens
        as leave `spare` pages and slots. It returns how many those are."""
        pages, slots = self._pages, self._slots
        while lease.saves:  # from a step that did not finish
            slots.drop(lease.saves.pop())
        if self.most_slots:
            if not slots.available:
                return None
            wished = min(wished, max(slots.available - 1 - spare, 0) // 2)
        while (room := len(lease.pages) * PAGE - end) < wished:
            if room >= 0 and pages.available <= spare:
                wished = room
            elif pages.available:
                self._reserve(1, 0)
                lease.pages.append(pages.take())
            else:
                return None
        if self.most_slots:
            self._reserve(0, 1 + wished)
            lease.saves = [slots.take() for _ in range(1 + wished)]
        return wished

    def _reserve(self, pages: int, slots: int) -> None:
        ends = self._pages.end_after(pages), self._slots.end_after(slots)
        if ends[0] > self._reserved[0] or ends[1] > self._reserved[1]:
            limits = self.most_pages, self.most_slots + 1
            pages, slots = (
                had if end <= had else min(2 * end, limit)
                for end, had, limit in zip(ends, self._reserved, limits, strict=True)
            )
            self._model.reserve(pages, slots)
            self._reserved = pages, slots

    def share(self, lease: Lease, tokens: list[int], read: int) -> None:
        """Puts the pages that a step has filled into the tree."""
        while read >= (lease.depth + 1) * PAGE:
            start, own = lease.depth * PAGE, lease.pages[lease.depth]
            node = self._insert(lease, tuple(tokens[start : start + PAGE]))
            if node.page != own:  # another sequence has written the same bits
                self._pages.hold(node.page)
                self._pages.drop(own)
                lease.pages[lease.depth] = node.page
            lease.node, lease.depth = node, lease.depth + 1

    def go_on_from(self, lease: Lease, save: int) -> None:
        """Takes one of the states that a step has saved, and so rolls back the tokens after it."""
        old, lease.slot = lease.slot, lease.saves.pop(save)
        for slot in filter(None, (old, *lease.saves)):
            self._slots.drop(slot)
        lease.saves = []

    def _insert(self, lease: Lease, tokens: tuple[int, ...]) -> Node:
        """The node with these tokens after the lease's last one. If new, it gets the next page."""
        node, common = lease.node.closest(tokens)
        if common < len(tokens):
            if shorter := lease.node.outdone_by(tokens):
                self._pages.forget(shorter.page)
            node = Node(lease.node, tokens, lease.pages[lease.depth])
            self._pages.keep(node.page, node)
        return node

    def snapshot(self, lease: Lease, tokens: list[int], read: int) -> None:
        """Keeps the present fixed-size states, so that another sequence can start from here."""
        rest = tuple(tokens[lease.depth * PAGE : read])
        if lease.slot and rest not in lease.node.snapshots:
            lease.node.snapshots[rest] = lease.slot
            self._slots.keep(lease.slot, Snapshot(lease.node, rest))

    def release(self, lease: Lease, tokens: list[int], read: int) -> None:
        """Pages are dropped from the last to the first, so only a leaf is ever evicted."""
        if rest := tuple(tokens[lease.depth * PAGE : read]):
            self._insert(lease, rest)
        self.snapshot(lease, tokens, read)
        for page in reversed(lease.pages):
            self._pages.drop(page)
        for slot in filter(None, (lease.slot, *lease.saves)):
            self._slots.drop(slot)
