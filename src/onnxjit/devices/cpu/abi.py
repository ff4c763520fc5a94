"""The memory that the interpreter and the thread pool share with their host, in int64 words.

`int64 onnxjit_interpret(job, start)` runs a plan's bytecode from an instruction, and returns an
`Exit`. All that it needs from outside, it asks of the functions in the job's `Service` table.

A kernel is `void kernel(arguments, bases, begin, end, scratch, done)`. The last counts the items
of this launch that the thread has run already.
"""

LINE = 16
"""Words that threads write lie this far apart, so that no two share a pair of cache lines."""

MOST_THREADS = 256

LEAST_EFFORT = 150_000
"""The least work for a thread, about two microseconds. Handing out less saves nothing."""

EFFORT_PER_PIECE = 4_000_000_000
"""About 50 ms of one thread's time. A run can be stopped that often."""

SCRATCH_ALIGNMENT = 4096


class Service:
    """The host's table. Each entry is `int64 function(job, argument)`, and is called on the thread
    that interprets. Any result but 0 stops the run."""

    BIND = 0
    """Describes an input or a step's result in the `Tensor` at that register, and sets its base."""
    ALLOCATE = 1
    """Makes the `Tensor` at that register for the caller or for a step, and sets its base."""
    RESERVE = 2
    """Makes room in the `Block` at that register."""
    STEP = 3
    """Does the bytecode's step of that number. A plan of the CPU's kernels alone has none."""
    START_WORKERS = 4
    """Starts workers to help on that many threads, and notes the count as `Pool.WANTED`."""
    PROCEED = 5
    """Comes before work of that effort, and says whether a flag for stopping has been set."""
    MARK = 6
    """In a timed job, says that the task at that position has ended."""


class Exit:
    """Why the interpreter has returned."""

    END, STOPPED, GUARD, FAULT, REJECT, TOO_LARGE = range(6)
    KINDS = 6

    @classmethod
    def result(cls, kind: int, segment: int = 0, guard: int = 0, segments: int = 0) -> int:
        """What the interpreter returns. A segment's guards count from 1, and `segments` is the
        count of the plan's segments."""
        return kind + cls.KINDS * (segment + guard * segments)


class Tensor:
    """The registers for an external. Its sizes follow, of which there is room for `ROOM`."""

    EXTERNAL, ROOM, RANK, SIZES = range(4)


class Block:
    """The registers for growable memory, which must hold `SIZE` bytes, and its old ones if `KEEPS`.

    The host sets `ADDRESS`, and `LIMIT` to the least size that does not fit. Cells trade their
    `NUMBER`s, which are never negative. Those of the queues' scratch count down from `SCRATCH`.
    """

    LIMIT, NUMBER, ADDRESS, SIZE, KEEPS = range(5)
    ARENA, SCRATCH = -1, -2


class Pool:
    """The words of the process's pool. A mailbox for each worker follows, from word `LINE` on."""

    WORKERS, WANTED, YIELD, ACQUIRE, RELEASE, SPINS_PER_YIELD = range(6)


class Mailbox:
    """The words through which a run invites one worker."""

    STATE, SLEEPING, LOCK, POOL = range(4)
    FREE, BUSY, QUIT = range(3)
    """Any other state invites the worker: a job's address times `MOST_THREADS`, plus its slot."""


class Job:
    """The words of one run in flight. Each thread's slot has its own line, from word `SLOTS` on."""

    SERVICES, POOL, REGISTERS, TIMED = range(4)
    """The host sets these."""
    TABLE, TASKS, THREADS, SCRATCH, SCRATCH_STRIDE, FLOAT_MODE = range(4, 10)
    PIECE = 10
    """Room for the header of a piece of a task."""
    OWN = 2 * LINE
    """A line for the host's own use."""
    DONE = 3 * LINE
    LEFT = 4 * LINE
    SLOTS = 5 * LINE


class Slot:
    """The words of one thread in a job: its cursor in the items, and its worker's mailbox."""

    CURSOR, MAILBOX = range(2)


class TaskHeader:
    """A table starts with these words for each task.

    `ARGUMENTS` counts from the header. `POSITION` is the task's among the plan's, or -1 for a
    kernel that is only a part of one.
    """

    FUNCTION, ARGUMENTS, ITEMS, EFFORT, AWAITED, FIRST_ITEM, PHASES, POSITION = range(8)
    WORDS = 8


class Call:
    """One kernel's call in a strand of a `repeat`. `NEXT` counts from the task's arguments.

    `MOVES` pairs of words follow: an argument's position, and what each call adds to it. The
    kernel's `ARGUMENTS` come after those, and count from the first word.
    """

    FUNCTION, ITEMS, ARGUMENTS, MOVES, NEXT = range(5)
    WORDS = 5


class Op:
    """The instructions of the bytecode. Each has five int32 words: one of these, its target, and
    three operands, which are registers. The target of a jump is an instruction."""

    MOVE, MULTIPLY_ADD, DIVIDE, MIN, MAX, IF_LESS, IF_EQUAL, IF_UNEQUAL = range(8)
    LOAD = 8
    """Reads the int64 at an address plus an offset."""
    RUN = 9
    """Runs the task table at the target. Its length, the scratch stride and address follow."""
    ASK = 10
    """Calls the target `Service`, with a number."""
    EXIT = 11
    FLOAT = 12
    """Applies the float64 operation whose number, in `floats.BUILT_IN`, is the third operand."""
    LIBRARY = 13
    """Calls the function of two float64 whose address is the third operand."""
    NARROW = 14
    """Rounds a float64 to a type: its least normal number, its greatest, and its epsilon follow."""
    MARK = 15
    """Ends the task at the target position, if the job is timed."""
    WORDS = 5


class Register:
    """The first registers of the bytecode. The run's table of base addresses follows them."""

    CODE, THREADS, EFFORT_PER_PIECE, BASES = range(4)
    EXTERNALS = BASES + 1


class Python:
    """The words of the services that CPython gives: see `kernels/cpu/python_host.py`."""

    SERVICES = ("bind", "allocate", "reserve", "step", "start_workers", "proceed", "mark")
    """The methods for the entries of `Service`."""
    FUNCTIONS = (
        *("Py_DecRef", "PyCapsule_GetPointer", "PyErr_CheckSignals", "PyErr_Occurred"),
        *("PyEval_RestoreThread", "PyEval_SaveThread", "PyList_GetItem", "PyLong_AsLongLong"),
        *("PyLong_FromLongLong", "PyObject_CallNoArgs", "PyObject_GetAttr", "PyObject_IsTrue"),
        *("PyObject_RichCompareBool", "PyObject_Type", "PyObject_VectorcallMethod"),
        *("PyList_SetItem", "PyObject_Vectorcall", "PyTuple_New", "PyTuple_SetItem"),
    )
    """The functions of the C API. After the table come the addresses of the interpreter, of
    these and of `OBJECTS`."""
    OBJECTS = ("ndarray", "empty", "watched", "dtype", "__array_struct__", *SERVICES)
    """Two of NumPy's, `stopping.watched.get`, and names as strings."""
    VALUES, DTYPES, SMALL, THREAD_STATE, SPENT, HOST, ARGUMENTS = range(Job.OWN, Job.OWN + 7)
    """Words of a job. An array of fewer elements than `SMALL` is made without asking `Host`."""
