"""Runs a plan's bytecode natively, and finds the memory and the threads that it asks for."""

from __future__ import annotations

import array

import numpy as np

from onnxjit import stopping
from onnxjit.devices.cpu import commands
from onnxjit.devices.cpu.abi import Register
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.cpu.pool import pool_for
from onnxjit.plan import floats
from onnxjit.plan.control import UNSET, Bytecode, Exit, ExitKind
from onnxjit.plan.records import Array


class Interpreter:
    """The registers that one workspace has for one plan."""

    def __init__(
        self, code: Bytecode, program: commands.Program, workspace: commands.Workspace, threads: int
    ) -> None:
        self._code, self._program, self._workspace = code, program, workspace
        self._instructions = np.frombuffer(code.instructions, np.uint8).copy()  # which aligns them
        self.registers = r = array.array("q", code.registers)
        self.table = np.frombuffer(r, np.int64)
        """The registers as an array."""
        self._address, self._exits, self._identity = r.buffer_info()[0], code.exits, object()
        self._first_symbol = next(iter(code.symbols.values()), 0)
        self._sizes: tuple[int, ...] | None = None
        self._pending: tuple[int, ...] | None = None
        r[Register.BASES : Register.BASES + len(program.bases)] = program.bases
        r[Register.BASES + program.slots.faults] = self._address + 8 * code.faults
        for register, name in code.kernels:
            r[register] = program.address(name)
        r[Register.CODE], r[Register.JOB] = (
            address_of(self._instructions),
            workspace.jobs[0].address,
        )
        r[Register.THREADS], r[Register.BUDGET] = threads, commands.EFFORT_PER_CALL

    def start(self, sizes: tuple[int, ...], timed: bool) -> None:
        """Begins a run on inputs of these sizes. A `timed` one leaves all its tasks to Python."""
        r, code, first = self.registers, self._code, self._first_symbol
        if self._workspace.user is not self._identity:  # another plan may have moved the memory
            self._workspace.user = self._identity
            r[Register.ARENA_LIMIT] = r[Register.SCRATCH_LIMIT] = 0
            for block, register in enumerate(code.cells.values()):
                r[register], r[register + 1] = 0, block
        if sizes == self._sizes:
            r[Register.NEXT] = code.bound
        else:
            r[Register.NEXT], self._sizes = 0, None
            self.table[first : first + len(sizes)] = sizes
        if len(code.symbols) > len(sizes):
            self.table[first + len(sizes) : first + len(code.symbols)] = UNSET
        r[Register.LONGEST] = -1 if timed else r[Register.BUDGET] * r[Register.THREADS]
        self._pending = sizes

    def resume(self) -> Exit:
        """Runs up to the next exit that the runtime has to serve."""
        r = self.registers
        while True:
            pool = pool_for(self._program.pool_code, 1)
            r[Register.POOL] = pool.address
            pool.interpret(self._address)
            exit = self._exits[r[Register.EXIT]]
            if exit.kind >= ExitKind.END:
                self._sizes = self._pending
                return exit
            self._serve(exit)

    def _serve(self, exit: Exit) -> None:
        r, workspace = self.registers, self._workspace
        match exit.kind, exit.operands:
            case ExitKind.WORKERS, _:
                pool = pool_for(self._program.pool_code, r[Register.THREADS])
                r[Register.STARTED_POOL] = pool.address
            case ExitKind.ARENA, (size,):
                r[Register.ARENA_LIMIT] = 0
                workspace.reserve([r[size]], {})
                r[Register.BASES] = workspace.arena_address
                r[Register.ARENA_LIMIT] = workspace.arena.limit
            case ExitKind.SCRATCH, (size,):
                r[Register.SCRATCH_LIMIT], scratch = 0, workspace.jobs[0].scratch
                r[Register.SCRATCH] = scratch.reserve(r[size])
                r[Register.SCRATCH_LIMIT] = scratch.limit
            case ExitKind.CELL, (index, size, extends):
                limit = self._code.cells[index]
                r[limit], cell = 0, workspace.cells[r[limit + 1]]
                r[Register.EXTERNALS + index] = cell.reserve(r[size], extends)
                r[limit] = cell.limit
            case ExitKind.FLOAT, (name, result, *operands):
                r[result] = floats.apply(name, *(r[x] for x in operands))
        # Each return to Python renews the budget, so a loop of such returns would never pause.
        stopping.check()

    def cell(self, index: int) -> Array:
        """The bytes that a cell has now."""
        return self._workspace.cells[self.registers[self._code.cells[index] + 1]].bytes

    def sizes(self, skip: int = 0) -> dict[str, int]:
        """The symbols that the run has defined, without the first few."""
        names, r = list(self._code.symbols.items())[skip:], self.registers
        return {name: r[register] for name, register in names if r[register] != UNSET}

    def take_faults(self) -> list[int]:
        """Returns the fault buffer, and clears it."""
        words = self.table[self._code.faults :][: len(self._program.no_faults)]
        found: list[int] = words.tolist()
        words[:] = 0
        return found
