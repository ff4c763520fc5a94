"""How a kernel finds the parts of a step and their slots."""

from __future__ import annotations

from onnxjit.compiler.kernels.launch import Arguments, Size, Strided, value
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.frozen import frozen

BYTE_EFFORT = 8
"""About as many flops take as long as a byte that comes from memory."""


@frozen()
class Slots:
    """No entry of a table leads outside of an operand."""

    pool: Strided
    parts: Strided
    saves: Strided
    tokens: Size
    count: Size

    @staticmethod
    def of(args: Arguments, problem: SerialWork) -> Slots:
        x, pool, parts, saves, *_ = problem.inputs
        a, b, c = (args.strided(each.access) for each in (pool, parts, saves))
        return Slots(a, b, c, args.size(x.shape[0]), args.size(pool.shape[0]))

    def part(self, k: Code, number: Value) -> tuple[Value, Value, Value]:
        """A part's first token, the end of its tokens, and the slot with the state before them."""
        first, count, source = (self.parts.at(k, [number, k.const(n)]).load() for n in range(3))
        tokens = value(k, self.tokens)
        first = first.min(tokens - 1).max(0)
        return first, first + count.min(tokens - first), self._inside(k, source)

    def saved(self, k: Code, token: Value) -> Value:
        """The slot that gets the state after a token, or 0."""
        return self._inside(k, self.saves.at(k, [token]).load())

    def _inside(self, k: Code, slot: Value) -> Value:
        return slot.min(value(k, self.count) - 1).max(0)


def either(condition: Value, yes: Value, no: Value) -> Value:
    """One of two pointers."""
    return condition.select(yes.address(), no.address()).pointer(yes.dtype)
