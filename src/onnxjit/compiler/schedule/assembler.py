"""Writes bytecode: it hands out registers and labels, and evaluates each distinct dim once.

A dim's instructions go where the last of its symbols is defined. What a loop does not change is
therefore evaluated before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxjit.devices.cpu.abi import Op, Register
from onnxjit.errors import RejectedInput
from onnxjit.plan import dims, floats
from onnxjit.plan.dims import Atom, Dim
from onnxjit.plan.records import THREADS

_MOST = (1 << 63) - 1
_OPS = {"div": Op.DIVIDE, "min": Op.MIN, "max": Op.MAX}


@dataclass(eq=False)
class Label:
    position: int = -1


class Operand(NamedTuple):
    """A register, and the block whose instructions fill it."""

    register: int
    block: int = 0


class Assembler:
    """Collects the instructions and the registers of one plan."""

    def __init__(self, reserved: int, symbols: Iterable[str]) -> None:
        """The first registers are `reserved`, and each of the `symbols` gets one of the next."""
        self.registers = [0] * reserved
        self.symbols = {name: self.fresh() for name in dict.fromkeys(symbols)}
        self.library: dict[str, int] = {}
        self._blocks: list[list[tuple[int | Label, ...] | Label]] = [[]]
        self._defined = {str(THREADS): Operand(Register.THREADS)}
        self._constants: dict[int, Operand] = {}
        self._atoms: dict[Atom, Operand] = {}
        self._dims: dict[Dim, Operand] = {}
        self._computed: dict[tuple[object, ...], Operand] = {}

    def fresh(self, count: int = 1) -> int:
        """The first of so many new registers."""
        self.registers += [0] * count
        return len(self.registers) - count

    def define(self, symbols: Sequence[str]) -> None:
        """Says that these symbols have new values here, and leaves room for the dims on them."""
        if not self._defined.keys().isdisjoint(symbols):
            self._atoms, self._dims = {}, {}
        self._defined.update({x: Operand(self.symbols[x], len(self._blocks)) for x in symbols})
        self._blocks += [[], []]

    def emit(self, op: int, to: int | Label, *operands: int) -> None:
        self._blocks[-1].append((op, to, *operands))

    def place(self, label: Label) -> None:
        self._blocks[-1].append(label)

    def jump(self, label: Label) -> None:
        self.emit(Op.IF_EQUAL, label)

    def assign(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies registers as if all at once. Each pair has its target first."""
        moves = [(to, source) for to, source in moves if to != source]
        held = {to for to, _ in moves}.intersection(source for _, source in moves)
        copies = {source: self.fresh() for source in sorted(held)}
        for source, copy in copies.items():
            self.emit(Op.MOVE, copy, source)
        for to, source in moves:
            self.emit(Op.MOVE, to, copies.get(source, source))

    def table(self, words: Sequence[Dim]) -> int:
        """The first of consecutive registers that hold these dims."""
        first = self.fresh(len(words))
        for register, word in enumerate(words, first):
            if isinstance(word, int):
                self.registers[register] = _checked(word)
            else:
                source = self.value(word)
                self._blocks[source.block].append((Op.MOVE, register, source.register))
        return first

    def compute(self, op: int, *operands: Operand) -> Operand:
        if (key := (op, *operands)) not in self._computed:
            result = self._computed[key] = Operand(self.fresh(), max(x.block for x in operands))
            self._blocks[result.block].append((op, result.register, *(x[0] for x in operands)))
        return self._computed[key]

    def greatest(self, values: Iterable[Dim]) -> Operand:
        """The greatest of some dims and 0."""
        values = list(dict.fromkeys(values))
        most = self.value(max((x for x in values if isinstance(x, int)), default=0))
        others = [self.value(x) for x in values if not isinstance(x, int)]
        for x in sorted(others, key=lambda x: x.block):
            most = self.compute(Op.MAX, x, most)
        return most

    def __getitem__(self, dim: Dim) -> int:
        """The register that holds a dim."""
        return self.value(dim).register

    def value(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            if dim not in self._constants:
                self._constants[dim] = Operand(self.table([dim]))
            return self._constants[dim]
        if dim not in self._dims:
            for atom in dims.atoms([dim], self._atoms):
                self._atoms[atom] = self._atom(atom)
            self._dims[dim] = self._polynomial(dim)
        return self._dims[dim]

    def _atom(self, atom: Atom) -> Operand:
        if atom.kind == "symbol":
            return self._defined[atom.name]
        operands = list(map(self.value, atom.args))
        if atom.kind == "float":
            return self._float(atom.name, operands)
        return self.compute(_OPS[atom.kind], *operands)

    def _float(self, name: str, operands: Sequence[Operand]) -> Operand:
        """Does what `floats.apply` does."""
        function, dtype = name.split()

        def narrowed(x: Operand) -> Operand:
            if dtype == "float64":
                return x
            limits = ml_dtypes.finfo(dtype)
            numbers = (limits.smallest_normal, limits.max, limits.eps)
            table = self.table([floats.encode(float(number)) for number in numbers])
            return self.compute(Op.NARROW, x, Operand(table))

        if function != "from_int":
            operands = list(map(narrowed, operands))
        if function in floats.BUILT_IN:
            op, which = Op.FLOAT, floats.BUILT_IN.index(function)
        else:
            op, which = Op.LIBRARY, self.library.setdefault(floats.c_name(function), self.fresh())
        result = self.compute(op, operands[0], operands[-1], Operand(which))
        return result if function in ("to_int", *floats.COMPARISONS) else narrowed(result)

    def _polynomial(self, dim: Dim) -> Operand:
        zero, one = self.value(0), self.value(1)
        constant = sum(scale for factors, scale in dims.terms(dim) if not factors)
        total = self.value(first := _clamped(constant))
        for factors, scale in reversed(dims.terms(dim)):
            if not factors:
                continue
            *others, last = (self._atoms[atom] for atom in factors)
            product = self.value(_clamped(scale))
            for factor in others:
                fits = product == one
                product = factor if fits else self.compute(Op.MULTIPLY_ADD, product, factor, zero)
            bare = product == one and total == zero
            total = last if bare else self.compute(Op.MULTIPLY_ADD, product, last, total)
        if rest := _clamped(constant - first):  # a guard may compare with the least int64
            total = self.compute(Op.MULTIPLY_ADD, total, one, self.value(rest))
        return total

    def finish(self) -> bytes:
        """The instructions. The labels have their positions from here on."""
        instructions: list[tuple[int | Label, ...]] = []
        for entry in (entry for block in self._blocks for entry in block):
            if isinstance(entry, Label):
                entry.position = len(instructions)
            else:
                instructions.append((*entry, *[0] * (Op.WORDS - len(entry))))
        words = [x.position if isinstance(x, Label) else x for one in instructions for x in one]
        return np.array(words, np.int32).tobytes()


def _clamped(number: int) -> int:
    return max(-_MOST - 1, min(number, _MOST))


def _checked(number: int) -> int:
    if number != _clamped(number):
        raise RejectedInput(
            "The model needs more work or memory than the limit of 64 bits can count."
        )
    return number
