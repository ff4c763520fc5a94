"""The engine `recurrence`. An item takes one strip of a head's state through the tokens of a part.

The columns of a state never meet, and a strip stays in the first cache. Each token makes one pass
over it, which updates it, reads it with the queries, and reads it with the next token's key.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.graph.slotted import Recurrence
from onnxjit.compiler.kernels.cpu.slotted.slots import BYTE_EFFORT, Slots, either
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import CACHE_LINE, Arguments, Launch, Local, Strided
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.paging import STRIP

_LINE = CACHE_LINE // F32.itemsize


@frozen()
class _Heads:
    """An operand as `[token, head, size]`. An axis of size 1 is broadcast."""

    operand: Strided
    heads: int
    size: int

    def at(self, k: Code, token: Value, head: Value, of: int, index: Value | int = 0) -> Value:
        """An element for one of so many heads, of which neighbours may share it."""
        place = k.const(index if self.size > 1 else 0)
        return self.operand.at(k, [token, head // (of // self.heads), place])


class _Place(NamedTuple):
    token: Value
    head: Value
    left: Value
    """The strip's first column."""


@frozen()
class RecurrenceKernel:
    slots: Slots
    values: _Heads
    queries: _Heads
    keys: _Heads
    decays: _Heads | None
    betas: _Heads | None
    result: Strided
    running: Local
    """The state after a token that no slot saves."""
    lanes: int

    @property
    def _readers(self) -> int:
        """The queries of each head."""
        return -(-self.queries.heads // self.values.heads)

    def write(self, k: Code) -> None:
        sizes = [0, self.values.heads, -(-self.values.size // STRIP)]
        for item in k.range(*k.items()):
            part, head, strip = k.unravel(item, sizes)
            first, end, source = self.slots.part(k, part)
            state = k.var(self.slots.pool.at(k, [source, head, strip]).address())
            recalled = self._zeros(k)
            for row in k.range(0, self.keys.size) if self.betas else ():
                line = state.get().pointer(F32) + row * STRIP
                (line + self.keys.size * STRIP).prefetch()
                (line + (self.keys.size * STRIP + _LINE)).prefetch()
                self._recall(k, _Place(first, head, strip), row, self._load(line), recalled)
            for token in k.range(first, end):
                slot, following = self.slots.saved(k, token), (token + 1).min(end - 1)
                saved = self.slots.pool.at(k, [slot, head, strip])
                target = either(slot.ne(0), saved, self.running.pointer(k))
                place = _Place(token, head, strip * STRIP)
                self._prefetch(k, place._replace(token=(token + 2).min(end - 1)))
                self._step(k, place, following, (state.get().pointer(F32), target), recalled)
                state.set(target.address())

    def _step(
        self,
        k: Code,
        place: _Place,
        following: Value,
        states: tuple[Value, Value],
        recalled: Sequence[Var],
    ) -> None:
        (token, head, left), heads = place, self.values.heads
        added = self._added(k, place, recalled)
        readers = [head * self._readers + i for i in range(self._readers)]
        results = [self._zeros(k) for _ in readers]
        for total in recalled:
            total.set(0)
        shared = self._decay(k, place)
        for row in k.range(0, self.keys.size):
            old, new = (x + row * STRIP for x in states)
            key, decay = self.keys.at(k, token, head, heads, row).load(), self._decay(k, place, row)
            decay, now = decay or shared, self._load(old)
            now = [x.fma(key, y * decay if decay else y) for x, y in zip(added, now, strict=True)]
            for vector, x in enumerate(now):
                (new + vector * self.lanes).store(x)
            for reader, totals in zip(readers, results, strict=True):
                query = self.queries.at(k, token, reader, heads * self._readers, row).load()
                _accumulate(totals, now, query)
            if self.betas:
                self._recall(k, place._replace(token=following), row, now, recalled)
        for reader, totals in zip(readers, results, strict=True):
            for (column, span), total in zip(self._columns(left), totals, strict=True):
                (self.result.at(k, [token, reader]) + column).store(total.get(), span)

    def _added(self, k: Code, place: _Place, recalled: Sequence[Var]) -> list[Value]:
        """What each row of the state gains, for a key of 1."""
        (token, head, left), heads = place, self.values.heads
        own = self.values.at(k, token, head, heads)
        values = [(own + column).load(span) for column, span in self._columns(left)]
        if not self.betas:
            return values
        beta, decay = self.betas.at(k, token, head, heads).load(), self._decay(k, place)
        known = (x.get() * decay if decay else x.get() for x in recalled)
        return [(x - y) * beta for x, y in zip(values, known, strict=True)]

    def _recall(
        self, k: Code, place: _Place, row: Value, state: Sequence[Value], totals: Sequence[Var]
    ) -> None:
        """Adds a row's share of the value that the state has for a token's key."""
        key = self.keys.at(k, place.token, place.head, self.values.heads, row).load()
        _accumulate(totals, state, key * decay if (decay := self._decay(k, place, row)) else key)

    def _decay(self, k: Code, place: _Place, row: Value | None = None) -> Value | None:
        """The factor of a row, or without one that of the whole state, if it is of that kind."""
        if not self.decays or (self.decays.size > 1) != bool(row):
            return None
        return self.decays.at(k, place.token, place.head, self.values.heads, row or 0).load()

    def _prefetch(self, k: Code, place: _Place) -> None:
        """Tokens lie too far apart for the processor to fetch the next by itself."""
        (token, head, left), heads = place, self.values.heads
        for index in k.range(0, self.keys.size, _LINE):
            self.keys.at(k, token, head, heads, index).prefetch()
            self.queries.at(k, token, head * self._readers, heads * self._readers, index).prefetch()
        for column in range(0, STRIP, _LINE):
            self.values.at(k, token, head, heads, left + column).prefetch()

    def _zeros(self, k: Code) -> list[Var]:
        return [k.var(k.const(0, F32, self.lanes)) for _ in range(0, STRIP, self.lanes)]

    def _load(self, row: Value) -> list[Value]:
        return [(row + column).load(Span(self.lanes)) for column in range(0, STRIP, self.lanes)]

    def _columns(self, left: Value) -> Iterator[tuple[Value, Span]]:
        """The strip's vectors in a value, of which the last may be cut short."""
        width = self.values.size
        for column in (left + x for x in range(0, STRIP, self.lanes)):
            active = (width - column).min(self.lanes).max(0) if width % STRIP else None
            yield column, Span(self.lanes, active)


def _accumulate(totals: Sequence[Var], row: Sequence[Value], factor: Value) -> None:
    for total, x in zip(totals, row, strict=True):
        total.set(x.fma(factor, total.get()))


def _launch(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    op, (v, pool, parts, _, *others), args = problem.op, problem.inputs, Arguments()
    assert isinstance(op, Recurrence)
    values, queries, keys, *gates = (
        _Heads(args.strided(x.access), *map(dims.static, x.shape[1:])) for x in (v, *others)
    )
    kernel = RecurrenceKernel(
        Slots.of(args, problem),
        values,
        queries,
        keys,
        gates[0] if op.decays else None,
        gates[-1] if op.corrects else None,
        args.strided(problem.output.access),
        args.local(keys.size * STRIP, F32),
        target.lanes(F32),
    )
    (tokens, sequences), slot = (v.shape[0], parts.shape[0]), dims.product(pool.shape[1:])
    items, effort = sequences * dims.product(pool.shape[1:3]), sequences * slot * 8 * BYTE_EFFORT
    shape = f"{values.heads} heads of {keys.size}×{values.size}"
    detail = tokens, " tokens of ", sequences, " sequences, ", shape
    return Launch(ENGINE.name, kernel, args, items, 8 * tokens * slot, detail, effort=effort)


ENGINE = Engine("recurrence", _launch)
