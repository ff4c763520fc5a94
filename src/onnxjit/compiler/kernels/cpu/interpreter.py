"""The code of `onnxjit_interpret`, which runs a plan's bytecode from its start to its end.

It knows its host only by the table of services in `devices/cpu/abi.py`. So that a run can be
stopped, it asks whether to proceed at each jump back and before each piece of work. A piece is
about 50 ms of tasks. A far longer task is cut by its items, and one with phases into those.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping

from onnxjit.compiler.dtypes import F64, I32, I64, U64
from onnxjit.compiler.kernels.cpu.thread_pool import ask, mark, pool_functions, run_items
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.devices.cpu.abi import LEAST_EFFORT, Exit, Job, Op, Pool, Register, Service, TaskHeader
from onnxjit.plan import floats

_INSTRUCTION_EFFORT, _CALL_EFFORT = 200, 2000
"""What an instruction and the call of a kernel cost, in the flops that would take as long."""

_LONG_TASK = 4
"""A task with the effort of this many pieces is cut."""

_LEAST_ITEMS = 8
"""A cut task has this many items for each thread, since each piece ends in a wait for the last."""

_SATURATED = 1 << 62
"""An effort or a count beyond this comes from a product that did not fit."""

_FLOATS: dict[str, Callable[[Value, Value], Value]] = {
    "from_int": lambda a, _: a.bits(I64).to(F64),
    "to_int": lambda a, _: a.like(floats.LARGEST).min(a).max(-floats.LARGEST).to(I64),
    "positive": lambda a, _: a,
    "negative": lambda a, _: -a,
    "minimum": lambda a, b: b.ne(b).select(b, a.min(b)),
    "maximum": lambda a, b: b.ne(b).select(b, a.max(b)),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less": lambda a, b: (a < b).to(I64),
    "less_equal": lambda a, b: (a <= b).to(I64),
    "equal": lambda a, b: a.eq(b).to(I64),
}


def interpreter() -> list[Code]:
    k = Code("onnxjit_interpret", arity=2)
    _Interpreter(k).write()
    return [*pool_functions(), k]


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


def _narrowed(x: Value, least: Value, most: Value, epsilon: Value) -> Value:
    """Adding a number whose last bit is the narrow type's step rounds to that step."""
    power = (x.bits(I64) & floats.encode(math.inf)).bits(F64).max(least).min(most)
    shifter = power * epsilon * 2.0**52
    size = (x.apply("abs") + shifter) - shifter
    return (size > most).select(math.inf, size).apply("copysign", x)


class _Interpreter:
    def __init__(self, k: Code) -> None:
        self.k, self.job = k, k.argument(0).pointer(I64)
        self.registers = (self.job + Job.REGISTERS).load().pointer(I64)

    def __getitem__(self, register: Index) -> Value:
        return (self.registers + register).load()

    def _float(self, register: Index) -> Value:
        return self[register].bits(F64)

    def write(self) -> None:
        k, r, f = self.k, self, self._float
        code, following = r[Register.CODE].pointer(I32), k.var(k.argument(1))
        with k.loop():
            place = code + (here := following.get()) * Op.WORDS
            op, to, a, b, c = ((place + word).load().to(I64) for word in range(Op.WORDS))
            following.set(here + 1)

            def jump(taken: Value) -> None:
                with k.when(taken):
                    following.set(to)
                    with k.when(to <= here):
                        self._ask(Service.PROCEED, (here - to) * _INSTRUCTION_EFFORT)

            def assign(value: Value) -> None:
                (self.registers + to).store(value.bits(I64))

            def applying(name: str) -> Callable[[], None]:
                return lambda: assign(_FLOATS[name](f(a), f(b)))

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
                Op.RUN: lambda: self._run(self.registers + to, a, r[b], r[c]),
                Op.ASK: lambda: self._ask(to, a),
                Op.MARK: lambda: mark(k, self.job, to),
                Op.EXIT: lambda: k.leave(to),
                Op.FLOAT: lambda: self._switch(c, dict(enumerate(map(applying, floats.BUILT_IN)))),
                Op.LIBRARY: lambda: assign(k.call(r[c], f(a), f(b), result=F64)),
                Op.NARROW: lambda: assign(_narrowed(f(a), f(b), f(b + 1), f(b + 2))),
            }
            self._switch(op, cases)

    def _switch(self, op: Value, cases: Mapping[int, Callable[[], None]]) -> None:
        if cases:
            (number, case), *others = cases.items()
            with self.k.when(op.eq(number)):
                case()
            with self.k.otherwise():
                self._switch(op, dict(others))

    def _ask(self, service: Index, argument: Index) -> None:
        with self.k.when(ask(self.k, self.job, service, argument).ne(0)):
            self.k.leave(Exit.STOPPED)

    def _run(self, table: Value, count: Value, scratch_stride: Value, scratch: Value) -> None:
        """Runs a table of tasks, a piece at a time."""
        k, first = self.k, self.k.var(0)
        (self.job + Job.SCRATCH).store(scratch)
        (self.job + Job.SCRATCH_STRIDE).store(scratch_stride)
        threads = self[Register.THREADS]
        budget = self[Register.EFFORT_PER_PIECE] * threads
        with k.loop():
            start, tasks, effort, parts = first.get(), k.var(0), k.var(0), k.var(0)
            k.break_if(start >= count)
            for index in k.range(start, count):
                own, items, phases = _extent(table + index * TaskHeader.WORDS)
                k.break_if((own > _LONG_TASK * budget) | (phases > 1) | (effort.get() > budget))
                tasks.set(tasks.get() + 1)
                effort.set(effort.get() + own + _CALL_EFFORT)
                parts.set(parts.get().max(items.min((own + (LEAST_EFFORT - 1)) // LEAST_EFFORT)))
            task = table + start * TaskHeader.WORDS
            with k.when(tasks.get() > 0):
                self._launch(task, tasks.get(), effort.get(), parts.get())
            with k.otherwise():
                self._run_in_pieces(task, _LONG_TASK * budget)
            first.set(start + tasks.get().max(1))

    def _run_in_pieces(self, task: Value, budget: Value) -> None:
        k, piece, (effort, items, phases) = self.k, self.job + Job.PIECE, _extent(task)
        with k.when(effort.max(items) > _SATURATED):
            k.leave(Exit.TOO_LARGE)
        most = items // (_LEAST_ITEMS * self[Register.THREADS])
        pieces = (phases > 1).select(phases, (effort // budget).min(most).max(1))
        each, spare, effort = items // pieces, items % pieces, effort // pieces
        for word in (TaskHeader.FUNCTION, TaskHeader.POSITION):
            (piece + word).store((task + word).load())
        arguments = task + (task + TaskHeader.ARGUMENTS).load()
        (piece + TaskHeader.ARGUMENTS).store((arguments.address() - piece.address()) >> 3)
        (piece + TaskHeader.EFFORT).store(effort)
        for number in k.range(0, pieces):
            (piece + TaskHeader.FIRST_ITEM).store(number * each + number.min(spare))
            (piece + TaskHeader.ITEMS).store(each + (number < spare).to(I64))
            self._launch(piece, k.const(1), effort, each)

    def _launch(self, table: Value, count: Value, effort: Value, parts: Value) -> None:
        """Runs tasks, none of which is worth cutting into more than so many `parts`. Further
        threads would only make each wait longer."""
        k, job = self.k, self.job
        threads = parts.min(self[Register.THREADS])
        with k.when(threads > 1):
            with k.when(((job + Job.POOL).load().pointer(I64) + Pool.WANTED).load() < threads):
                self._ask(Service.START_WORKERS, threads)
            self._ask(Service.PROCEED, effort // threads)
            (job + Job.TABLE).store(table.address())
            (job + Job.TASKS).store(count)
            (job + Job.THREADS).store(threads)
            k.call("onnxjit_replay", job.address())
        with k.otherwise():
            self._ask(Service.PROCEED, effort)
            for index in k.range(0, count):
                task = table + index * TaskHeader.WORDS
                with k.when((items := (task + TaskHeader.ITEMS).load()) > 0):
                    run_items(k, job, task, 0, items, (job + Job.SCRATCH).load(), 0)
                mark(k, job, (task + TaskHeader.POSITION).load())


def _extent(task: Value) -> list[Value]:
    return [(task + x).load() for x in (TaskHeader.EFFORT, TaskHeader.ITEMS, TaskHeader.PHASES)]
