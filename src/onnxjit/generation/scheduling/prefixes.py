"""The tree of prefixes whose KV cache lies in pages, with snapshots of fixed-size states."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from onnxjit.generation.packing.model import PAGE
from onnxjit.generation.scheduling.request import common_length

Tokens = tuple[int, ...]


class Node:
    """A page with the tokens in it. Only a full page has children, and a root has no page."""

    def __init__(self, parent: Node | None = None, tokens: Tokens = (), page: int = -1) -> None:
        self.parent, self.tokens, self.page = parent, tokens, page
        self._children: list[Node] = []
        """They are sorted, so those that share the most with a text lie beside its place."""
        self.snapshots: dict[Tokens, int] = {}
        """The slots with the states after this page and then these tokens, fewer than a page."""
        if parent:
            bisect.insort(parent._children, self, key=_tokens_of)

    def detach(self) -> None:
        assert self.parent
        siblings = self.parent._children
        del siblings[bisect.bisect_left(siblings, self.tokens, key=_tokens_of)]

    def closest(self, tokens: Tokens) -> tuple[Node, int]:
        """The child that starts with the most of these tokens, and their count, which may be 0."""
        place, best = bisect.bisect_left(self._children, tokens, key=_tokens_of), (self, 0)
        for child in self._children[max(place - 1, 0) : place + 1]:
            if child.tokens == tokens:
                return child, len(tokens)
            if (common := common_length(child.tokens, tokens)) > best[1]:
                best = child, common
        return best

    def outdone_by(self, tokens: Tokens) -> Node | None:
        """The child whose tokens are a shorter start of these."""
        place = bisect.bisect_left(self._children, tokens, key=_tokens_of)
        before = self._children[place - 1] if place else None
        return before if before and tokens[: len(before.tokens)] == before.tokens else None


def _tokens_of(node: Node) -> Tokens:
    return node.tokens


class Snapshot(NamedTuple):
    node: Node
    tokens: Tokens

    def detach(self) -> None:
        del self.node.snapshots[self.tokens]


class Match(NamedTuple):
    """Where the reading of a text can start."""

    path: list[Node]
    """The root, and the whole pages before that place."""
    length: int
    slot: int
    """The snapshot at that place, or 0."""
    common: int
    """How many of the text's tokens the tree has. Without fixed-size states that is `length`."""


def match(root: Node, tokens: list[int], needs_snapshot: bool) -> Match:
    """The last token is left out, since it must be read for its logits."""
    path, common, most = [root], 0, len(tokens) - 1
    while True:
        child, length = path[-1].closest(tuple(tokens[common : min(common + PAGE, most)]))
        common += length
        if length < PAGE:
            break
        path.append(child)
    if not needs_snapshot:
        return Match(path, common, 0, common)
    for depth in reversed(range(len(path))):
        if snapshots := path[depth].snapshots:
            start = depth * PAGE
            for end in range(min(common, start + PAGE - 1), start - 1, -1):
                if slot := snapshots.get(tuple(tokens[start:end])):
                    return Match(path[: depth + 1], end, slot, common)
    return Match([root], 0, 0, common)
