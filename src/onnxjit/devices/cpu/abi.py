"""The memory that Python shares with the generated thread pool. Places are in int64 words.

A kernel is `void kernel(arguments, bases, begin, end, scratch)`.
"""

LINE = 16
"""Words that threads write lie this far apart, so that no two share a pair of cache lines."""

MOST_THREADS = 256


class Pool:
    """The words of the process's pool. A mailbox for each worker follows, from word `LINE` on."""

    WORKERS, YIELD, ACQUIRE, RELEASE, SPINS_PER_YIELD = range(5)


class Mailbox:
    """The words through which a run invites one worker."""

    STATE, SLEEPING, LOCK, POOL = range(4)
    FREE, BUSY = 0, 1
    """Any other state invites the worker: a job's address times `MOST_THREADS`, plus its slot."""


class Job:
    """The words of one run in flight. Each thread's slot has its own line, from word `SLOTS` on."""

    TABLE, FIRST, END, BASES, SCRATCH, SCRATCH_STRIDE, THREADS, FLOAT_MODE = range(8)
    DONE = LINE
    LEFT = 2 * LINE
    SLOTS = 3 * LINE


class Slot:
    """The words of one thread in a job: its cursor in the items, and its worker's mailbox."""

    CURSOR, MAILBOX = range(2)


class TaskHeader:
    """The table starts with these words for each task. Argument blocks follow."""

    FUNCTION, ARGUMENTS, ITEMS, GRAIN, AWAITED, FIRST_ITEM = range(6)
    WORDS = 6
