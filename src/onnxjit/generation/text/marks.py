"""Finds marks, such as stop strings and tags, in a text that comes in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class Watch:
    """Passes text on up to the first mark, and holds back an end that may begin one."""

    def __init__(self, marks: Sequence[str], trims: bool = False) -> None:
        """With `trims`, the white space before a mark counts as a part of it."""
        self._marks, self._trims, self._held, self._space = marks, trims, "", ""

    def add(self, piece: str) -> tuple[str, str | None]:
        """The text that is sure to lie before any mark, and once a mark is whole, the text from
        that mark on. The mark that ends first counts, so the cuts between pieces do not."""
        text, rest = self._held + piece, None
        if found := [(at + len(x), at) for x in self._marks if (at := text.find(x)) >= 0]:
            cut = min(found)[1]
            self._held, rest = "", text[cut:]
        else:
            cut = min((_beginning(text, mark) for mark in self._marks), default=len(text))
            self._held = text[cut:]
        sure = text[:cut]
        if self._trims:
            if words := sure.rstrip():
                sure, self._space = self._space + words, sure[len(words) :]
            else:
                sure, self._space = "", self._space + sure
        return sure, rest

    def end(self) -> str:
        """What was held back."""
        held, self._held, self._space = self._space + self._held, "", ""
        return held


def _beginning(text: str, mark: str) -> int:
    """Where the longest end of the text starts that begins the mark."""
    at = text.find(mark[0], max(len(text) - len(mark) + 1, 0))
    while at >= 0 and not mark.startswith(text[at:]):
        at = text.find(mark[0], at + 1)
    return len(text) if at < 0 else at
