"""The memory that Python shares with the generated thread pool. Places are in int64 words.

A kernel is `void kernel(arguments, bases, begin, end, scratch, done)`. The last counts the items
of this launch that the thread has run already.
"""

LINE = 16
"""Words that threads write lie this far apart, so that no two share a pair of cache lines."""

MOST_THREADS = 256

LEAST_EFFORT = 150_000
"""The least work for a thread, about two microseconds. Handing out less saves nothing."""

SCRATCH_ALIGNMENT = 4096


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

    FUNCTION, ARGUMENTS, ITEMS, EFFORT, AWAITED, FIRST_ITEM = range(6)
    WORDS = 6


class Op:
    """The instructions of the bytecode. Each has five int32 words: one of these, its target, and
    three operands, which are registers. The target of a jump is an instruction."""

    MOVE, MULTIPLY_ADD, DIVIDE, MIN, MAX, IF_LESS, IF_EQUAL, IF_UNEQUAL = range(8)
    LOAD = 8
    """Reads the int64 at an address plus an offset."""
    RUN = 9
    """Runs the task table at the target. The number of tasks and the scratch stride follow."""
    EXIT = 10
    WORDS = 5


class Register:
    """The first registers of the bytecode. The run's table of base addresses follows them.

    A limit is the least size that does not fit a block of memory.
    """

    NEXT, EXIT, CODE, POOL, JOB, THREADS, ARENA_LIMIT, SCRATCH, SCRATCH_LIMIT = range(9)
    STARTED_POOL = 9
    """The pool whose workers have been started."""
    BUDGET = 10
    """The effort after which the interpreter pauses."""
    LONGEST = 11
    """The most effort of a segment that the interpreter runs by itself."""
    BASES = 12
    EXTERNALS = BASES + 1
