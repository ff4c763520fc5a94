"""Starts the pool's workers when a run first wants them, and ends them with the last session."""

from __future__ import annotations

from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu.abi import LINE, MOST_THREADS, Mailbox, Pool
from onnxjit.devices.cpu.pool import SECONDS_PER_YIELD, TRIAL_SPINS
from onnxjit.export.library.language import Native, Words, Writer
from onnxjit.export.library.memory import drop_spares
from onnxjit.export.library.state import area, locked, state
from onnxjit.export.library.systems import system_of

_THREAD, _ROOM = 4, 8
"""Further words of a mailbox: its thread's handle, and where its semaphore may lie."""


def _forget_after_fork(f: Writer) -> None:
    """A forked child has none of its parent's threads."""
    with f.when(state(f).process.ne(process := system_of(f).process(f))):
        state(f).process, pool = process, area(f, "pool")
        pool[Pool.WORKERS] = pool[Pool.WANTED] = 0


@Native
def _prepare(f: Writer) -> None:
    """It times a pause, which takes from 3 to 140 cycles."""
    system, pool, least = system_of(f), area(f, "pool"), f.var(10**9)
    pool[Pool.YIELD], pool[Pool.SPINS_PER_YIELD] = system.yield_function(f), TRIAL_SPINS
    pool[Pool.ACQUIRE], pool[Pool.RELEASE] = system.semaphore_functions(f)
    for _ in f.range(0, 3):
        start = system.nanoseconds(f)
        f.call("onnxjit_spin", pool.at)
        least.set(least.get().min(system.nanoseconds(f) - start))
    spins = f.const(round(TRIAL_SPINS * SECONDS_PER_YIELD * 1e9)) // least.get().max(1000)
    pool[Pool.SPINS_PER_YIELD] = spins


@Native
def start_workers(f: Writer, job: Value, threads: Value) -> None:
    """If the system refuses a thread, runs use those that there are."""
    system, pool = system_of(f), area(f, "pool")
    with locked(state(f)):
        _forget_after_fork(f)
        with f.when(pool[Pool.YIELD].eq(0)):
            _prepare(f)
        for count in f.range(pool[Pool.WORKERS] + 1, threads):
            mailbox = pool + count * LINE
            mailbox[Mailbox.STATE], mailbox[Mailbox.SLEEPING] = Mailbox.FREE, 0
            mailbox[Mailbox.POOL] = pool
            mailbox[Mailbox.LOCK] = system.new_semaphore(f, mailbox + _ROOM)
            f.break_if(mailbox[Mailbox.LOCK].eq(0))
            mailbox[_THREAD] = system.start_thread(f, f.symbol("onnxjit_worker"), mailbox.at)
            with f.when(is_refused := mailbox[_THREAD].eq(0)):
                system.free_semaphore(f, mailbox[Mailbox.LOCK])
            f.break_if(is_refused)
            pool.place(Pool.WORKERS).atomic("exchange", count)
        pool.place(Pool.WANTED).atomic("exchange", threads.max(pool[Pool.WANTED]))


@Native
def join_pool(f: Writer, wanted: Value) -> Value:
    """Counts a new session, and gives its threads."""
    own = state(f)
    with locked(own):
        _forget_after_fork(f)
        own.sessions += 1
        with f.when((wanted < 1) & own.cores.eq(0)):
            own.cores = system_of(f).cores(f).max(1)
    return (wanted < 1).select(own.cores, wanted).min(MOST_THREADS)


@Native
def leave_pool(f: Writer) -> None:
    system, own, pool = system_of(f), state(f), area(f, "pool")
    with locked(own):
        _forget_after_fork(f)
        own.sessions -= 1
        with f.when(own.sessions.eq(0)):
            for count in f.range(1, pool[Pool.WORKERS] + 1):
                mailbox: Words = pool + count * LINE
                mailbox.place(Mailbox.STATE).atomic("exchange", Mailbox.QUIT)
                with f.when(mailbox.place(Mailbox.SLEEPING).atomic("exchange", 0).eq(1)):
                    f.call(pool[Pool.RELEASE], mailbox[Mailbox.LOCK])
                system.join_thread(f, mailbox[_THREAD])
                system.free_semaphore(f, mailbox[Mailbox.LOCK])
            pool[Pool.WORKERS] = pool[Pool.WANTED] = 0
            drop_spares(f, own.spare_bytes)
