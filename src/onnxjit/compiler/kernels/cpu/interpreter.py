"""The code of `onnxjit_interpret`, which runs a plan's bytecode until that needs Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxjit.compiler.dtypes import F64, I32, I64, U64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu.abi import LEAST_EFFORT, Job, Op, Register, TaskHeader
from onnxjit.plan.control import ExitKind

_INSTRUCTION_EFFORT, _CALL_EFFORT = 200, 2000
"""What an instruction and the call of a kernel cost, in the flops that would take as long."""


def interpreter() -> Code:
    k = Code("onnxjit_interpret", arity=1)
    _Interpreter(k).write()
    return k


def _saturating(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, or the nearest int64. The sum in float64 shows whether it has wrapped."""
    wrapped = (a.bits(U64) * b.bits(U64) + c.bits(U64)).bits(I64)
    rough = a.to(F64) * b.to(F64) + c.to(F64)
    extreme = (rough < 0).select(-(1 << 63), (1 << 63) - 1)
    return ((rough - wrapped.to(F64)).apply("abs") > 2.0**62).select(extreme, wrapped)


def _floor_divide(a: Value, b: Value) -> Value:
    """Dims are evaluated before their guards, so no divisor may trap."""
    a, b = a.max(1 - (1 << 63)), b.eq(0).select(1, b)
    quotient = a / b
    return quotient - ((quotient * b).ne(a) & (a.apply("xor", b) < 0)).to(I64)


class _Interpreter:
    def __init__(self, k: Code) -> None:
        self.k, self.registers = k, k.argument(0).pointer(I64)
        self.next, self.budget = k.var(self[Register.NEXT]), k.var(self[Register.BUDGET])

    def __getitem__(self, register: Value | int) -> Value:
        return (self.registers + register).load()

    def __setitem__(self, register: Value | int, value: Value | int) -> None:
        (self.registers + register).store(value)

    def write(self) -> None:
        k, r = self.k, self
        code = r[Register.CODE].pointer(I32)
        r[Register.EXIT] = ExitKind.PAUSE
        with k.loop():
            k.break_if(self.budget.get() < 0)
            self.budget.set(self.budget.get() - _INSTRUCTION_EFFORT)
            place = code + self.next.get() * Op.WORDS
            op, to, a, b, c = ((place + word).load().to(I64) for word in range(Op.WORDS))
            self.next.set(self.next.get() + 1)

            def jump(taken: Value) -> None:
                with k.when(taken):
                    self.next.set(to)

            def assign(value: Value) -> None:
                r[to] = value

            cases: dict[int, Callable[[], None]] = {
                Op.MOVE: lambda: assign(r[a]),
                Op.MULTIPLY_ADD: lambda: assign(_saturating(r[a], r[b], r[c])),
                Op.IF_LESS: lambda: jump(r[a] < r[b]),
                Op.IF_EQUAL: lambda: jump(r[a].eq(r[b])),
                Op.IF_UNEQUAL: lambda: jump(r[a].ne(r[b])),
                Op.DIVIDE: lambda: assign(_floor_divide(r[a], r[b])),
                Op.MIN: lambda: assign(r[a].min(r[b])),
                Op.MAX: lambda: assign(r[a].max(r[b])),
                Op.LOAD: lambda: assign((r[a] + r[b]).pointer(I64).load()),
                Op.RUN: lambda: self._run(self.registers + to, a, r[b]),
                Op.EXIT: lambda: self._leave(to),
            }
            self._switch(op, list(cases.items()))
        r[Register.NEXT] = self.next.get()

    def _switch(self, op: Value, cases: Sequence[tuple[int, Callable[[], None]]]) -> None:
        if cases:
            with self.k.when(op.eq(cases[0][0])):
                cases[0][1]()
            with self.k.otherwise():
                self._switch(op, cases[1:])

    def _leave(self, exit: Value | int) -> None:
        self[Register.EXIT] = exit
        self.budget.set(-1)

    def _run(self, table: Value, count: Value, scratch_stride: Value) -> None:
        """Runs a table of tasks: on this thread if all are small, and otherwise on the pool."""
        k, r = self.k, self
        effort, shared = k.var(0), k.var(0)
        for index in k.range(0, count):
            task = table + index * TaskHeader.WORDS
            own, items = (task + TaskHeader.EFFORT).load(), (task + TaskHeader.ITEMS).load()
            effort.set(effort.get() + own + _CALL_EFFORT)
            shared.set(shared.get() | ((own > LEAST_EFFORT) & (items > 1)).to(I64))
        bases, threads = (self.registers + Register.BASES).address(), r[Register.THREADS]
        with k.when(shared.get().eq(0) | threads.eq(1)):
            for index in k.range(0, count):
                task = table + index * TaskHeader.WORDS
                arguments = (table + (task + TaskHeader.ARGUMENTS).load()).address()
                with k.when((items := (task + TaskHeader.ITEMS).load()) > 0):
                    function = (task + TaskHeader.FUNCTION).load()
                    k.call(function, arguments, bases, 0, items, r[Register.SCRATCH], 0)
            self.budget.set(self.budget.get() - effort.get())
        with k.otherwise():
            with k.when(r[Register.POOL].ne(r[Register.STARTED_POOL])):
                self.next.set(self.next.get() - 1)
                self._leave(ExitKind.WORKERS)
            with k.otherwise():
                job = r[Register.JOB].pointer(I64)
                words: dict[int, Value | int] = {
                    Job.TABLE: table.address(),
                    Job.FIRST: 0,
                    Job.END: count,
                    Job.BASES: bases,
                    Job.SCRATCH: r[Register.SCRATCH],
                    Job.SCRATCH_STRIDE: scratch_stride,
                    Job.THREADS: threads,
                }
                for word, value in words.items():
                    (job + word).store(value)
                k.call("onnxjit_replay", r[Register.POOL], job.address())
                self.budget.set(self.budget.get() - effort.get() // threads)
