"""The thread pool's code: `onnxjit_replay` runs a list of tasks, and `onnxjit_worker` helps.

A run offers seats to the workers that are free. Everyone seated walks the same list, drains their
own share of each task's items, then steals, then waits until a shared count says that the task is
done. Nobody waits for a worker that has not claimed anything, so a late or missing one is harmless.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu.abi import LINE, MOST_THREADS, Job, Mailbox, Pool, Seat, Task

_YIELDS_BEFORE_SLEEP = 3

_COUNT_BITS = 40
"""A cursor is a task's number above a count of claimed items, so tasks need not reset it."""


def pool_functions() -> list[Code]:
    return [_take_part(), _replay(), _worker(), _spin_once()]


def _spin(k: Code, pool: Value, until: Callable[[Value], Value]) -> None:
    """`until` is given how often the thread has yielded so far."""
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
    pool, job, seat = k.argument(0).pointer(I64), k.argument(1).pointer(I64), k.argument(2)
    table, bases, threads = ((job + word).load() for word in (Job.TABLE, Job.BASES, Job.THREADS))
    scratch = (job + Job.SCRATCH).load() + seat * (job + Job.SCRATCH_STRIDE).load()
    done, target = job + Job.DONE, k.var(0)
    for index in k.range((job + Job.FIRST).load(), (job + Job.END).load()):
        task = table.pointer(I64) + index * Task.WORDS
        words = ((task + word).load() for word in range(Task.WORDS))
        function, arguments, items, grain, awaited, first = words
        finished = k.var(0)
        target.set(target.get() + items)

        def run(begin: Value, count: Value) -> None:
            begin += first  # noqa: B023
            k.call(function, table + arguments * 8, bases, begin, begin + count, scratch)  # noqa: B023
            finished.set(finished.get() + count)  # noqa: B023

        with k.when((items <= grain) | threads.eq(1)), k.when(seat.eq(0) & (items > 0)):
            run(k.const(0), items)
        with k.otherwise():
            for distance in k.range(0, threads):
                owner = (seat + distance) % threads
                low, high = items * owner // threads, items * (owner + 1) // threads
                cursor = job + (owner * LINE + (Job.SEATS + Seat.CURSOR))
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

    def seat_of(seat: Value) -> Value:
        return job + (seat * LINE + Job.SEATS)

    def offer_of(seat: Value) -> Value:
        return job.address() * MOST_THREADS + seat

    for seat in k.range(0, threads):
        (seat_of(seat) + Seat.CURSOR).store(0)
    seated = k.var(1)
    for worker in k.range(0, (pool + Pool.WORKERS).atomic("load")):
        k.break_if(seated.get() >= threads)
        mailbox = pool + (worker + 1) * LINE
        state = (mailbox + Mailbox.STATE).atomic("compare", Mailbox.FREE, offer_of(seated.get()))
        with k.when(state.eq(Mailbox.FREE)):
            (seat_of(seated.get()) + Seat.MAILBOX).store(mailbox.address())
            seated.set(seated.get() + 1)
            with k.when((mailbox + Mailbox.SLEEPING).atomic("exchange", 0).eq(1)):
                k.call((pool + Pool.RELEASE).load(), (mailbox + Mailbox.LOCK).load())

    k.call("onnxjit_take_part", pool.address(), job.address(), 0)

    # The job's memory is the caller's again once every offer is withdrawn or its taker has left.
    takers = k.var(0)
    for seat in k.range(1, seated.get()):
        mailbox = (seat_of(seat) + Seat.MAILBOX).load().pointer(I64)
        state = (mailbox + Mailbox.STATE).atomic("compare", offer_of(seat), Mailbox.FREE)
        takers.set(takers.get() + state.ne(offer_of(seat)).to(I64))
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
        offer = state.atomic("load")
        with k.when(offer.eq(Mailbox.FREE)):
            # Whoever clears the flag releases the lock, unless that is this thread itself.
            sleeping.atomic("exchange", 1)
            woke = k.var(0)
            with k.when(state.atomic("load").ne(Mailbox.FREE)):
                woke.set(sleeping.atomic("exchange", 0))
            with k.when(woke.get().eq(0)):
                k.call((pool + Pool.ACQUIRE).load(), (mailbox + Mailbox.LOCK).load(), 1)
        with k.otherwise(), k.when(state.atomic("compare", offer, Mailbox.BUSY).eq(offer)):
            job = (offer // MOST_THREADS).pointer(I64)
            k.machine("set_float_mode", (job + Job.FLOAT_MODE).load())
            k.call("onnxjit_take_part", pool.address(), job.address(), offer % MOST_THREADS)
            state.atomic("exchange", Mailbox.FREE)
            (job + Job.LEFT).atomic("add", 1)
    return k
