"""Stand-ins for language models, whose logits are checksums of what really lies in their caches.

So a page that is lost, stale or another's changes every later piece.
"""

import functools
import random

import numpy as np

from onnxjit.errors import Fail, InvalidArgument
from onnxjit.generation.chunking import floor_of
from onnxjit.generation.packing.model import PAGE
from onnxjit.generation.scheduling.caches import Budget
from onnxjit.generation.scheduling.packed import Packed
from onnxjit.generation.scheduling.scheduler import Scheduler
from onnxjit.generation.scheduling.turns import Turns
from onnxjit.generation.writing.writer import Piece

PAGE_BYTES = 1 << 16
POISON = 666
"""A token that makes a run fail."""


def mixed(*numbers):
    return hash(numbers) % (1 << 31)


class ToyWriter:
    """It counts round a circle, so that n-grams guess well, and now and then jumps by the checksum.
    Its own state changes in two steps, as a real writer's does."""

    def __init__(self, most, jumps=0.15, fails_at=None):
        self.anew = functools.partial(ToyWriter, most, jumps, fails_at)
        self.remaining, self._jumps, self._fails_at = most, jumps, fails_at
        self._random = random.Random(most)

    def write(self, logits):
        last, *checksums = logits.tolist()
        token = (sum(checksums) if self._random.random() < self._jumps else last + 1) % 11
        if self.remaining == self._fails_at:
            raise ArithmeticError("The writer has failed.")
        self.remaining -= 1
        return Piece(token, str(checksums), finish=None if self.remaining else "length")


class ToyPacked:
    def __init__(self, has_slots=False, thresholds=()):
        self.page_bytes, self.slot_bytes = PAGE_BYTES, PAGE_BYTES * has_slots
        self.thresholds = thresholds
        self.pages, self.slots = np.zeros((0, PAGE), np.int64), [0]
        self.steps, self.written = [], (set(), set())
        self.on_step = lambda: None

    def scheduler(self, pages=1000, kept=None, speculate=False, most=64):
        """With slots, they come on top of the pages, and are as many."""
        sizes = (x * (self.page_bytes + self.slot_bytes) for x in (pages, kept or pages))
        return Scheduler(Packed(self, self.thresholds, Budget(*sizes), speculate), most)

    def reserve(self, pages, slots):
        stale = np.full((max(pages - len(self.pages), 0), PAGE), -1)
        self.pages = np.concatenate([self.pages, stale])
        self.slots += [-1] * (slots - len(self.slots))

    def copy_page(self, source, target):
        self.pages[target] = self.pages[source]

    def step(self, parts, floor=0):
        self.on_step()
        self.steps.append([len(part.tokens) for part in parts])
        saves = [slot for part in parts for slot in part.saves]
        assert len(set(saves)) == len(saves) and not {0, *(x.source for x in parts)} & set(saves)
        self.written[1].update(saves)
        rows = [row for part in parts for row in self._read(part, floor)]
        return np.array(rows).reshape(-1, 3)

    def _read(self, part, floor):
        if POISON in part.tokens:
            raise Fail("The run has failed.")
        total = int(self.pages[list(part.pages)].ravel()[: part.start].sum())
        state, rows = self.slots[part.source], []
        for position, token in enumerate(part.tokens, part.start):
            page = part.pages[position // PAGE]
            self.pages[page, position % PAGE] = value = mixed(total, token, floor)
            self.written[0].add(page)
            total, state = total + value, mixed(state, token) if self.slot_bytes else 0
            rows.append((token, total, state))
        for slot, row in zip(reversed(part.saves), reversed(rows), strict=False):
            self.slots[slot] = row[2]
        return rows[len(rows) - part.scored :]

    def expected(self, prompt, writer):
        """The pieces, from no cache at all."""
        tokens, pieces, floor = list(prompt), [], None
        while writer.remaining:
            unread = tokens[-1:]
            if floor != (floor := floor_of(self.thresholds, len(tokens))):
                unread, total, state = tokens, 0, 0
            for token in unread:
                total += mixed(total, token, floor)
                state = mixed(state, token) if self.slot_bytes else 0
            pieces.append(writer.write(np.array([tokens[-1], total, state])))
            tokens.append(pieces[-1].token)
        return pieces


class ToyTurns:
    """A model with one sequence in a run, and its `Chunking`. Its bits depend on each cut."""

    def __init__(self, has_marks=False, thresholds=(), is_square=False):
        self.has_marks, self.thresholds, self.is_square = has_marks, thresholds, is_square
        self.floor, self.takes_chunks = functools.partial(floor_of, thresholds), True
        self.steps, self.on_step = [], lambda: None

    def remember_refusal(self):
        self.takes_chunks = False

    def scheduler(self, pages=1000, kept=None, speculate=False, most=64):
        budget = Budget(pages * PAGE, (kept or pages) * PAGE)
        return Scheduler(Turns(lambda: _ToyContext(self), self, PAGE, budget), most)

    def expected(self, prompt, writer):
        """The pieces from a fresh model."""
        fresh = ToyTurns(self.has_marks, self.thresholds, self.is_square)
        return list(fresh.scheduler().submit(prompt, writer))


class _ToyContext:
    def __init__(self, model):
        self._model, self.tokens, self._values, self._marks, self._capacity = model, [], [], [], 0

    def bytes_for(self, length):
        return length

    def reserve(self, length):
        self._capacity = max(self._capacity, length)

    def append(self, tokens):
        model, end = self._model, len(self.tokens) + len(tokens)
        model.on_step()
        if POISON in tokens:
            raise Fail("The run has failed.")
        if model.is_square and self.tokens and len(tokens) > 1:
            raise InvalidArgument("The mask is square.")
        assert end <= self._capacity
        model.steps.append([len(tokens)])
        value = mixed(sum(self._values), model.floor(end), *tokens)
        self._values, self.tokens = self._values + [value] * len(tokens), self.tokens + tokens
        return np.array([tokens[-1], value, 0])

    def mark(self):
        self._marks = [*self._marks[-1:], len(self.tokens)]

    def resumable(self, length):
        marks = self._marks if self._model.has_marks else [length]
        return max((x for x in marks if x <= length), default=0)

    def rewind(self, length):
        assert self.resumable(length) == length
        self.tokens, self._values = self.tokens[:length], self._values[:length]
        self._marks = [x for x in self._marks if x <= length]

    def branch(self, length):
        other = _ToyContext(self._model)
        vars(other).update(vars(self), _capacity=length)
        other.rewind(length)
        return other
