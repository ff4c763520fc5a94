"""The interpreter's table of services where its host is CPython, and the function that starts it.

A service calls the method of its name on the run's `Host`, but not for what every run needs. So a
plan without steps runs no Python code once it has its memory. Arrays are bound through NumPy's
array interface, and small ones are made here. `proceed` reads the flags for stopping: the run's
`terminate`, and the one that CPython's own C handler sets for any signal. So no handler or wake-up
descriptor is replaced, on any system, and the program's handlers run when that flag is set.

Only public functions of the C API are used. Callbacks through ctypes would cost more than a small
model's run, and would drop a `KeyboardInterrupt`. Here an exception just stays set while the
interpreter returns. The GIL is given up before work, and is taken again only on demand.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxjit.compiler.dtypes import F64, I32, I64, U64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.devices.cpu.abi import Job, Python, Register, Tensor

_RANK, _FLAGS, _SHAPE, _DATA = 1, 4, 3, 5
"""Fields of NumPy's `PyArrayInterface`. The first two count in int32, and the others in words."""

_DENSE = 0x101
"""Its flags for C order and for alignment."""

_CALLS_PER_PIECE = 256
"""So many calls of Python count as a piece of work, so a loop that is mostly those stops too."""

_EQUAL = 2
"""`Py_EQ`."""


def python_host() -> list[Code]:
    own = _enter(), _forward(), _bind(), _allocate(), _step(), _proceed(), _mark()
    plain = map(_forwarding, ("reserve", "start_workers"))
    return [function.k for function in (*own, *plain)]


class _Function:
    """A function under construction, whose first argument is a job."""

    def __init__(self, name: str, arity: int = 2) -> None:
        self.k = k = Code(f"onnxjit_python_{name}", arity)
        self.job, self.argument = k.argument(0).pointer(I64), k.argument(1)

    def __getitem__(self, word: Index) -> Value:
        return (self.job + word).load()

    def __setitem__(self, word: Index, value: Index) -> None:
        (self.job + word).store(value)

    def constant(self, name: str) -> Value:
        names = "onnxjit_interpret", *Python.FUNCTIONS, *Python.OBJECTS
        place = len(Python.SERVICES) + names.index(name)
        return (self[Job.SERVICES].pointer(I64) + place).load()

    def api(self, name: str, *arguments: Index) -> Value:
        return self.k.call(self.constant(name), *arguments)

    def status(self, name: str, *arguments: Index) -> Value:
        """Calls a function of the C API that returns an int."""
        return self.k.call(self.constant(name), *arguments, result=I32).to(I64)

    def call_with_two(self, how: str, what: Value, first: Value, second: Value) -> Value:
        self[Python.ARGUMENTS], self[Python.ARGUMENTS + 1] = first, second
        return self.api(how, what, self.job + Python.ARGUMENTS, 2, 0)

    def stop_if(self, condition: Value) -> None:
        with self.k.when(condition):
            self.k.leave(1)

    @contextmanager
    def new(self, name: str, *arguments: Index) -> Iterator[Value]:
        """Holds the new reference that a function returns, or stops the run if that fails."""
        self.stop_if((made := self.api(name, *arguments)).eq(0))
        yield made
        self.api("Py_DecRef", made)

    def forward(self, method: str) -> Value:
        given = self.job.address(), self.argument, self.constant(method)
        return self.k.call("onnxjit_python_forward", *given)

    def budget(self) -> Value:
        """The effort after which the flags are read."""
        return (self[Job.REGISTERS].pointer(I64) + Register.EFFORT_PER_PIECE).load()

    def take_gil(self) -> None:
        with self.k.when((state := self[Python.THREAD_STATE]).ne(0)):
            self.api("PyEval_RestoreThread", state)
            self[Python.THREAD_STATE] = 0

    def resume_python(self) -> None:
        """Takes the GIL, and stops if an earlier call has left an exception."""
        self.take_gil()
        self.stop_if(self.api("PyErr_Occurred").ne(0))

    def read_flags(self) -> None:
        self.resume_python()
        self.stop_if(self.status("PyErr_CheckSignals").ne(0))
        with self.new("PyObject_CallNoArgs", self.constant("watched")) as read:
            flag = self.api("PyObject_CallNoArgs", read)
        with self.k.when(self.truth(flag).ne(0)):
            self.stop_if(self.forward("proceed").ne(0))

    def truth(self, result: Value) -> Value:
        """Whether a call's result is true, which gives it up. If there is none, the run stops."""
        self.stop_if(result.eq(0))
        is_true = self.status("PyObject_IsTrue", result)
        self.api("Py_DecRef", result)
        return is_true

    def tensor(self) -> tuple[Value, Value, Value]:
        """The `Tensor` that the argument names, with its external's index and type."""
        tensor = self[Job.REGISTERS].pointer(I64) + self.argument
        index = (tensor + Tensor.EXTERNAL).load()
        self.resume_python()
        return tensor, index, self.api("PyList_GetItem", self[Python.DTYPES], index)

    def release_gil(self) -> None:
        with self.k.when(self[Python.THREAD_STATE].eq(0)):
            self[Python.THREAD_STATE] = self.api("PyEval_SaveThread")


def _enter() -> _Function:
    """Takes a job and a first instruction. It starts and ends with the GIL."""
    f = _Function("enter")
    f[Python.SPENT] = 0
    exit = f.api("onnxjit_interpret", f.job.address(), f.argument)
    f.take_gil()
    f.k.leave(exit)
    return f


def _forward() -> _Function:
    """Takes a job, a number and a method's name. A true result stops the run, as an error does."""
    f = _Function("forward", 3)
    f.resume_python()
    f[Python.SPENT] = f[Python.SPENT] + f.budget() // _CALLS_PER_PIECE
    with f.new("PyLong_FromLongLong", f.argument) as number:
        name = f.k.argument(2)
        result = f.call_with_two("PyObject_VectorcallMethod", name, f[Python.HOST], number)
    f.k.leave(f.truth(result))
    return f


def _forwarding(name: str) -> _Function:
    f = _Function(name)
    f.k.leave(f.forward(name))
    return f


def _bind() -> _Function:
    """Takes a dense and aligned array of the external's type, and leaves all else to Python."""
    f = _Function("bind")
    k, (tensor, index, wanted) = f.k, f.tensor()
    value = f.api("PyList_GetItem", f[Python.VALUES], index)
    with f.new("PyObject_Type", value) as kind:
        fits = k.var(kind.eq(f.constant("ndarray")))
    with k.when(fits.get()), f.new("PyObject_GetAttr", value, f.constant("dtype")) as dtype:
        fits.set(f.status("PyObject_RichCompareBool", dtype, wanted, _EQUAL) > 0)
    interface = f.constant("__array_struct__")
    with k.when(fits.get()), f.new("PyObject_GetAttr", value, interface) as capsule:
        words = f.api("PyCapsule_GetPointer", capsule, 0).pointer(I64)
        rank, flags = ((words.pointer(I32) + field).load().to(I64) for field in (_RANK, _FLAGS))
        fits.set((flags & _DENSE).eq(_DENSE))
        (f[Job.REGISTERS].pointer(I64) + Register.EXTERNALS + index).store((words + _DATA).load())
        (tensor + Tensor.RANK).store(rank)
        for axis in k.range(0, rank.min((tensor + Tensor.ROOM).load())):
            size = ((words + _SHAPE).load().pointer(I64) + axis).load()
            (tensor + Tensor.SIZES + axis).store(size)
    with k.when(~fits.get()):
        k.leave(f.forward("bind"))
    return f


def _allocate() -> _Function:
    f = _Function("allocate")
    k, (tensor, index, dtype) = f.k, f.tensor()
    rank, sizes = (tensor + Tensor.ROOM).load(), tensor + Tensor.SIZES
    count = k.var(k.const(1, F64))
    for axis in k.range(0, rank):
        count.set(count.get() * (sizes + axis).load().bits(U64).max(1).to(F64))
    with k.when(count.get() < f[Python.SMALL].to(F64)):
        with f.new("PyTuple_New", rank) as shape:
            for axis in k.range(0, rank):
                size = f.api("PyLong_FromLongLong", (sizes + axis).load())
                f.api("PyTuple_SetItem", shape, axis, size)
            f.resume_python()
            array = f.call_with_two("PyObject_Vectorcall", f.constant("empty"), shape, dtype)
        f.stop_if(array.eq(0))
        f.api("PyList_SetItem", f[Python.VALUES], index, array)
    with k.otherwise():
        f.stop_if(f.forward("allocate").ne(0))
    f.k.leave(f.k.call("onnxjit_python_bind", f.job.address(), f.argument))
    return f


def _step() -> _Function:
    """A step may take any time, so the flags are read before each."""
    f = _Function("step")
    f.read_flags()
    f.k.leave(f.forward("step"))
    return f


def _proceed() -> _Function:
    """Reads the flags once for each piece's worth of effort, since that takes the GIL."""
    f = _Function("proceed")
    with f.k.when(f[Python.SPENT] >= f.budget()):
        f[Python.SPENT] = 0
        f.read_flags()
    f[Python.SPENT] = f[Python.SPENT] + f.argument
    f.release_gil()
    return f


def _mark() -> _Function:
    """Kernels follow at once, so the GIL must be given up again."""
    f = _Function("mark")
    stops = f.forward("mark")
    f.release_gil()
    f.k.leave(stops)
    return f
