"""The records that lead from one segment of a plan to another, and the bytecode made of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim

UNSET = -0x7EAD_BEEF_7EAD_BEEF
"""What a symbol's register holds until the run defines the symbol."""

ALLOCATIONS = -1
"""Stands among the positions of a segment's tasks for making its arrays on the host."""


class Jump(NamedTuple):
    """A way out of a segment, which is taken if `condition` is positive."""

    target: int
    condition: Dim = 1
    sizes: tuple[Dim, ...] = ()
    """The values of the target's symbols."""
    swaps: tuple[tuple[int, int, int], ...] = ()
    """Pairs of cells that trade their memory. Each has its device first."""


class Reservation(NamedTuple):
    """The room that a segment needs in a cell."""

    device: int
    cell: int
    size: Dim
    extends: bool
    """Whether the segment appends to the cell, whose bytes must therefore stay."""


class Junction(NamedTuple):
    """The place where an If or a loop decides, or where a body rejects the run's sizes."""

    engine: str
    node: str
    detail: str
    rejection: tuple[str | Dim, ...] = ()
    """The error of a run that gets here, if there is one."""


class Step(NamedTuple):
    """Work that the bytecode leaves to its host.

    The operands of a `call` are its task's position and its bindings' registers. Those of `queues`
    are the register of each dim, the registers of those dims' symbols, and the first instruction of
    each task of the CPU. A `swap` has pairs of cells on GPUs, and `host` is the segment's own step.
    """

    kind: Literal["host", "call", "queues", "swap"]
    segment: int
    operands: tuple[Any, ...] = ()


@frozen(eq=False)
class Bytecode:
    """A plan's dims, guards and jumps, as instructions that the CPU interprets natively."""

    instructions: bytes
    registers: bytes
    """The registers at the start, with the constants and the CPU's task tables."""
    kernels: tuple[tuple[int, str], ...]
    """The registers that take the address of a kernel, each with the kernel's name."""
    library: Mapping[str, int]
    """The registers that take the address of a function of C's math library, by its name."""
    symbols: Mapping[str, int]
    """The register of each symbol. Those of the inputs come first, in order."""
    blocks: Mapping[int, int]
    """The first register of each block of memory, by its number. A cell has its external's."""
    faults: int
    """The first register of the fault buffer."""
    steps: tuple[Step, ...]
