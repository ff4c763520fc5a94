"""Hands out the numbers of pages or of slots, and evicts the least recently used."""

from __future__ import annotations

from collections import OrderedDict
from typing import Protocol


class Entry(Protocol):
    def detach(self) -> None:
        """Makes it so that no search finds this any more."""


class Pool:
    """A number is held by sequences, or free, or merely kept for an entry of the prefix tree."""

    def __init__(self, limit: int, most_kept: int, first: int = 0) -> None:
        """It has `limit` numbers from `first` on. It takes no new one while more than `most_kept`
        are kept, since memory that has once been written is never given back."""
        self._limit, self._most_kept, self._first = limit, most_kept, first
        self._holders: dict[int, int] = {}
        self._entries: dict[int, Entry] = {}
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        self._size = 0

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self._limit - len(self._holders)

    def end_after(self, count: int) -> int:
        """A bound on all numbers in use once so many more are taken."""
        return self._first + min(self._size + max(count - len(self._free), 0), self._limit)

    def is_held(self, number: int) -> bool:
        return number in self._holders

    def take(self) -> int:
        """Holds a number that nobody else has. One must be available."""
        if not self._free:
            if self._size == self._limit or len(self._kept) > self._most_kept:
                self.forget(next(iter(self._kept)))
            else:
                self._free.append(self._first + self._size)
                self._size += 1
        self._holders[number := self._free.pop()] = 1
        return number

    def hold(self, number: int) -> None:
        self._kept.pop(number, None)
        self._holders[number] = self._holders.get(number, 0) + 1

    def drop(self, number: int) -> None:
        if holders := self._holders.pop(number) - 1:
            self._holders[number] = holders
        elif number in self._entries:
            self._kept[number] = None
        else:
            self._free.append(number)

    def keep(self, number: int, entry: Entry) -> None:
        """Keeps a number that is held for after its last holder has dropped it."""
        self._entries[number] = entry

    def forget(self, number: int) -> None:
        """Frees a number that is merely kept."""
        del self._kept[number]
        self._entries.pop(number).detach()
        self._free.append(number)
