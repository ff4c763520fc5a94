"""The thread pool's code: `onnxjit_replay` runs a list of tasks, and `onnxjit_worker` helps.

Idle workers join a run, up to its thread count, and each gets a slot. Every thread walks the same
list of tasks. It drains its own share of a task's items, steals from the others, and then waits
until a shared counter says that the task is done. Nobody waits for a worker that has not claimed
any items, so a late or missing worker is harmless.

The caller works too, and small tasks stay with it. Workers take the caller's floating-point mode,
yield every 0.25 ms of waiting, and sleep after three yields.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.compiler.dtypes import F64, I64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.devices.cpu.abi import (
    LEAST_EFFORT,
    LINE,
    MOST_THREADS,
    Job,
    Mailbox,
    Pool,
    Register,
    Service,
    Slot,
    TaskHeader,
)

_YIELDS_BEFORE_SLEEP = 3

_COUNT_BITS = 40
"""A cursor holds a task's number above this many bits of claimed items, so it needs no reset."""


def pool_functions() -> list[Code]:
    return [_take_part(), _replay(), _worker(), _spin_once()]


def ask(k: Code, job: Value, service: Index, argument: Index) -> Value:
    """Calls a function of the host's table."""
    function = ((job + Job.SERVICES).load().pointer(I64) + service).load()
    return k.call(function, job.address(), argument)


def run_items(k: Code, job: Value, task: Value, begin: Index, end: Value, *state: Index) -> None:
    """Calls a task's kernel. The thread's `state` is its scratch memory and its finished items."""
    function, arguments, first = (
        (task + word).load()
        for word in (TaskHeader.FUNCTION, TaskHeader.ARGUMENTS, TaskHeader.FIRST_ITEM)
    )
    bases = _registers(job) + Register.BASES
    k.call(function, task + arguments, bases, first + begin, first + end, *state)


def mark(k: Code, job: Value, position: Value) -> None:
    """Lets the host of a timed job read its clock. If that fails, the next request stops."""
    with k.when((job + Job.TIMED).load().ne(0) & (position >= 0)):
        ask(k, job, Service.MARK, position)


def _registers(job: Value) -> Value:
    return (job + Job.REGISTERS).load().pointer(I64)


def _spin(k: Code, pool: Value, until: Callable[[Value], Value]) -> None:
    """Spins until a condition holds. `until` is given how often the thread has yielded so far."""
    spins, yields = k.var(0), k.var(0)
    with k.loop():
        k.break_if(until(yields.get()))
        k.machine("pause")
        spins.set(spins.get() + 1)
        with k.when(spins.get() >= (pool + Pool.SPINS_PER_YIELD).load()):
            k.call((pool + Pool.YIELD).load())
            spins.set(0)
            yields.set(yields.get() + 1)


def _spin_once() -> Code:
    """Spins up to the first yield, so that Python can time it."""
    k = Code("onnxjit_spin", arity=1)
    pool = k.argument(0).pointer(I64)
    _spin(k, pool, lambda yields: yields > (pool + Pool.WORKERS).atomic("load"))
    return k


def _take_part() -> Code:
    k = Code("onnxjit_take_part", arity=2)
    job, slot = k.argument(0).pointer(I64), k.argument(1)
    pool, table = ((job + word).load().pointer(I64) for word in (Job.POOL, Job.TABLE))
    threads, tasks = (job + Job.THREADS).load(), (job + Job.TASKS).load()
    scratch = (job + Job.SCRATCH).load() + slot * (job + Job.SCRATCH_STRIDE).load()
    done, target = job + Job.DONE, k.var(0)
    for index in k.range(0, tasks):
        task = table + index * TaskHeader.WORDS
        items, effort = (task + TaskHeader.ITEMS).load(), (task + TaskHeader.EFFORT).load()
        share = LEAST_EFFORT / effort.max(LEAST_EFFORT).to(F64)
        grain = (items.to(F64) * share + 0.999).to(I64).max(1)
        finished = k.var(0)
        target.set(target.get() + items)
        with k.when(items <= grain), k.when(slot.eq(0) & (items > 0)):
            run_items(k, job, task, 0, items, scratch, 0)
            finished.set(items)
        with k.otherwise():
            for distance in k.range(0, threads):
                owner = (slot + distance) % threads
                low, high = items * owner // threads, items * (owner + 1) // threads
                cursor = job + (owner * LINE + (Job.SLOTS + Slot.CURSOR))
                with k.loop():
                    seen = cursor.atomic("load")
                    claimed = (seen - (index << _COUNT_BITS)).max(0)
                    rest = high - low - claimed
                    k.break_if(rest <= 0)
                    count = (rest // 4).max(grain).min(rest)
                    claim = (index << _COUNT_BITS) + claimed + count
                    with k.when(cursor.atomic("compare", seen, claim).eq(seen)):
                        begin = low + claimed
                        run_items(k, job, task, begin, begin + count, scratch, finished.get())
                        finished.set(finished.get() + count)
        with k.when(finished.get() > 0):
            done.atomic("add", finished.get())
        with k.when((task + TaskHeader.AWAITED).load().ne(0) | (index + 1).eq(tasks)):
            _spin(k, pool, lambda _: done.atomic("load") >= target.get())
        with k.when(slot.eq(0)):
            mark(k, job, (task + TaskHeader.POSITION).load())
    return k


def _replay() -> Code:
    k = Code("onnxjit_replay", arity=1)
    job = k.argument(0).pointer(I64)
    pool = (job + Job.POOL).load().pointer(I64)
    threads = (job + Job.THREADS).load()
    (job + Job.FLOAT_MODE).store(k.machine("get_float_mode"))
    (job + Job.DONE).store(0)
    (job + Job.LEFT).store(0)

    def slot_of(slot: Value) -> Value:
        return job + (slot * LINE + Job.SLOTS)

    def invitation_to(slot: Value) -> Value:
        return job.address() * MOST_THREADS + slot

    for slot in k.range(0, threads):
        (slot_of(slot) + Slot.CURSOR).store(0)
    joined = k.var(1)
    for worker in k.range(0, (pool + Pool.WORKERS).atomic("load")):
        k.break_if(joined.get() >= threads)
        mailbox = pool + (worker + 1) * LINE
        state = (mailbox + Mailbox.STATE).atomic(
            "compare", Mailbox.FREE, invitation_to(joined.get())
        )
        with k.when(state.eq(Mailbox.FREE)):
            (slot_of(joined.get()) + Slot.MAILBOX).store(mailbox.address())
            joined.set(joined.get() + 1)
            with k.when((mailbox + Mailbox.SLEEPING).atomic("exchange", 0).eq(1)):
                k.call((pool + Pool.RELEASE).load(), (mailbox + Mailbox.LOCK).load())

    k.call("onnxjit_take_part", job.address(), 0)

    # The job's memory is the caller's again once every offer is withdrawn or its taker has left.
    takers = k.var(0)
    for slot in k.range(1, joined.get()):
        mailbox = (slot_of(slot) + Slot.MAILBOX).load().pointer(I64)
        state = (mailbox + Mailbox.STATE).atomic("compare", invitation_to(slot), Mailbox.FREE)
        takers.set(takers.get() + state.ne(invitation_to(slot)).to(I64))
    _spin(k, pool, lambda _: (job + Job.LEFT).atomic("load").eq(takers.get()))
    return k


def _worker() -> Code:
    k = Code("onnxjit_worker", arity=1)
    mailbox = k.argument(0).pointer(I64)
    state, sleeping = mailbox + Mailbox.STATE, mailbox + Mailbox.SLEEPING
    pool = (mailbox + Mailbox.POOL).load().pointer(I64)
    with k.loop():
        _spin(
            k, pool, lambda n: state.atomic("load").ne(Mailbox.FREE) | (n >= _YIELDS_BEFORE_SLEEP)
        )
        invitation = state.atomic("load")
        k.break_if(invitation.eq(Mailbox.QUIT))
        with k.when(invitation.eq(Mailbox.FREE)):
            # Whoever clears the flag releases the lock, unless that is this thread itself.
            sleeping.atomic("exchange", 1)
            woke = k.var(0)
            with k.when(state.atomic("load").ne(Mailbox.FREE)):
                woke.set(sleeping.atomic("exchange", 0))
            with k.when(woke.get().eq(0)):
                k.call((pool + Pool.ACQUIRE).load(), (mailbox + Mailbox.LOCK).load(), 1)
        with (
            k.otherwise(),
            k.when(state.atomic("compare", invitation, Mailbox.BUSY).eq(invitation)),
        ):
            job = (invitation // MOST_THREADS).pointer(I64)
            k.machine("set_float_mode", (job + Job.FLOAT_MODE).load())
            k.call("onnxjit_take_part", job.address(), invitation % MOST_THREADS)
            state.atomic("exchange", Mailbox.FREE)
            (job + Job.LEFT).atomic("add", 1)
    return k
