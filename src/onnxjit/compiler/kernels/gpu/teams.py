"""Combines a value from each thread of a team: by shuffles in a subgroup, else in local memory."""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.compiler.dtypes import BOOL, I32, I64, U32, U64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.intrinsics import call
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.frozen import frozen

_RADIX = 16
"""The most values that a thread reads from local memory between two barriers."""


@frozen()
class Team:
    """Some threads of a work-group. All teams of the group have to combine at the same time."""

    size: int
    group: int
    subgroup: int
    """The neighbouring threads that can exchange values by shuffles."""
    spacing: int = 1
    """The threads from one member to the next. Where it is over 1, teams are interleaved."""

    def member(self, k: Code) -> Value:
        return k.member() // self.spacing % self.size

    def reduce(self, k: Code, own: Value, fold: Callable[..., Value]) -> Value:
        """The fold of all members' values, which each of them gets."""
        return self._combine(k, own, fold, None)[0]

    def scan(
        self, k: Code, own: Value, fold: Callable[..., Value], identity: Value
    ) -> tuple[Value, Value]:
        """The fold of all members' values, and that of the members before this one."""
        total, before = self._combine(k, own, fold, identity)
        assert before
        return total, before

    def _combine(
        self, k: Code, total: Value, fold: Callable[..., Value], before: Value | None
    ) -> tuple[Value, Value | None]:
        """Each round joins blocks of members, all of whom have their own block's total."""
        member, block = self.member(k), 1
        while block < self.size:
            distance = block * self.spacing
            if self.group % self.subgroup == 0 and distance < self.subgroup:
                other, radix = _shuffled(k, total, distance), 2
                if before:
                    before = (member & block).ne(0).select(fold(other, before), before)
                total = fold(total, other)
            else:
                radix = min(self.size // block, _RADIX)
                digit = member // block % radix
                total, *others = self._exchanged(k, total, digit, distance, radix)
                earlier = before
                for position, other in enumerate(others, 1):
                    if before and earlier:
                        earlier = digit.eq(position).select(fold(total, before), earlier)
                    total = fold(total, other)
                before = earlier
            block *= radix
        return total, before

    def _exchanged(
        self, k: Code, own: Value, digit: Value, distance: int, count: int
    ) -> list[Value]:
        """The values of `count` threads that lie `distance` apart, of which this is one."""
        words = -(-own.lanes * own.dtype.itemsize // 8)
        mine = k.shared("team", self.group * words, I64).pointer(own.dtype) + k.member() * own.lanes
        mine.store(own)
        k.barrier()
        first = mine + digit * -(distance * own.lanes)
        found = [(first + n * distance * own.lanes).load(Span(own.lanes)) for n in range(count)]
        k.barrier()
        return found


def _shuffled(k: Code, x: Value, distance: int) -> Value:
    """The value of the thread whose number differs from this one's in that bit."""

    def word(bits: Value) -> Value:
        return call(k, "shuffle_xor", bits, k.const(distance, I32))

    if x.dtype.itemsize == 8:
        low, high = (word(half.to(U32)).to(U64) for half in (x.bits(U64), x.bits(U64) >> 32))
        return (low | (high << 32)).bits(x.dtype)
    if x.dtype.itemsize == 4:
        return word(x.bits(U32)).bits(x.dtype)
    return word(x.to(U32)).ne(0) if x.dtype == BOOL else word(x.to(U32)).to(x.dtype)
