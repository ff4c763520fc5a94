"""The thread pool's code: `onnxjit_replay` runs a list of tasks, and `onnxjit_worker` helps.

Idle workers join a run, up to its thread count, and each gets a slot. Every thread walks the same
list of tasks. It drains its own share of a task's items, steals from the others, and then waits
until a shared counter says that the task is done. Nobody waits for a worker that has not claimed
any items, so a late or missing worker is harmless.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.compiler.dtypes import F64, I64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu.abi import (
    LEAST_EFFORT,
    LINE,
    MOST_THREADS,
    Job,
    Mailbox,
    Pool,
    Slot,
    TaskHeader,
)

_YIELDS_BEFORE_SLEEP = 3

_COUNT_BITS = 40
"""A cursor holds a task's number above this many bits of claimed items, so it needs no reset."""


def pool_functions() -> list[Code]:
    return [_take_part(), _replay(), _worker(), _spin_once()]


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
    k = Code("onnxjit_take_part", arity=3)
    pool, job, slot = k.argument(0).pointer(I64), k.argument(1).pointer(I64), k.argument(2)
    table, bases, threads = ((job + word).load() for word in (Job.TABLE, Job.BASES, Job.THREADS))
    scratch = (job + Job.SCRATCH).load() + slot * (job + Job.SCRATCH_STRIDE).load()
    done, target = job + Job.DONE, k.var(0)
    for index in k.range((job + Job.FIRST).load(), (job + Job.END).load()):
        task = table.pointer(I64) + index * TaskHeader.WORDS
        words = ((task + word).load() for word in range(TaskHeader.WORDS))
        function, arguments, items, effort, awaited, first = words
        share = LEAST_EFFORT / effort.max(LEAST_EFFORT).to(F64)
        grain = (items.to(F64) * share + 0.999).to(I64).max(1)
        finished = k.var(0)
        target.set(target.get() + items)

        def run(begin: Value, count: Value) -> None:
            begin += first  # noqa: B023
            before = finished.get()  # noqa: B023
            k.call(function, table + arguments * 8, bases, begin, begin + count, scratch, before)  # noqa: B023
            finished.set(before + count)  # noqa: B023

        with k.when((items <= grain) | threads.eq(1)), k.when(slot.eq(0) & (items > 0)):
            run(k.const(0), items)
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
                        run(low + claimed, count)
        with k.when(finished.get() > 0):
            done.atomic("add", finished.get())
        with k.when(awaited.ne(0) | (index + 1).eq((job + Job.END).load())):
            _spin(k, pool, lambda _: done.atomic("load") >= target.get())
    return k


def _replay() -> Code:
    k = Code("onnxjit_replay", arity=2)
    pool, job = k.argument(0).pointer(I64), k.argument(1).pointer(I64)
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

    k.call("onnxjit_take_part", pool.address(), job.address(), 0)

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
            k.call("onnxjit_take_part", pool.address(), job.address(), invitation % MOST_THREADS)
            state.atomic("exchange", Mailbox.FREE)
            (job + Job.LEFT).atomic("add", 1)
    return k
