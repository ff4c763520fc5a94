"""The records that lead from one segment of a plan to another, and the bytecode made of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim

UNSET = -0x7EAD_BEEF_7EAD_BEEF
"""What a symbol's register holds until the run defines the symbol."""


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


class Exit(NamedTuple):
    """A reason for which the bytecode returns to Python, and the registers that say more."""

    kind: int
    segment: int = 0
    operands: tuple[Any, ...] = ()


class ExitKind:
    """The interpreter itself serves the kinds before `END`, and the runtime serves the others."""

    PAUSE, WORKERS, ARENA, SCRATCH, CELL, FLOAT = range(6)
    END, ALLOCATE, HOST, TASKS, SWAP, GUARD, FAULT, REJECT = range(6, 14)


@frozen(eq=False)
class Bytecode:
    """A plan's dims, guards and jumps, as instructions that the CPU interprets natively."""

    instructions: bytes
    registers: bytes
    """The registers at the start, with the constants and the CPU's task tables."""
    kernels: tuple[tuple[int, str], ...]
    """The registers that take the address of a kernel, each with the kernel's name."""
    symbols: Mapping[str, int]
    """The register of each symbol. Those of the inputs come first, in order."""
    cells: Mapping[int, int]
    """For each cell on the host, the first of its two registers: its limit, and its block."""
    faults: int
    """The first register of the fault buffer."""
    bound: int
    """The instruction at which a run starts if its inputs have the shapes of the last one."""
    rows: tuple[Mapping[Dim, int], ...]
    """For each segment, the register of each symbolic dim of its tasks."""
    exits: tuple[Exit, ...]
