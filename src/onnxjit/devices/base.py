"""What a back end provides. Ordering, binding and the public classes are built on just this."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from onnxjit.errors import Error, Fail, InvalidArgument, printable
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Array, KernelTask, ModuleCode, Region

Row: TypeAlias = Callable[[Dim], int]
"""A function that gives a dim its row in the table of sizes."""


@frozen()
class Traits:
    """The properties of a device that the GPU family of templates takes its knobs from."""

    language: str
    units: int
    """The device's compute units: the least number of work-groups that it runs side by side."""
    group: int
    """The most threads in a work-group."""
    shared_bytes: int
    """The bytes of a work-group's local memory."""
    fast_shared: bool
    """Whether local memory is faster than the caches, and so worth staging tiles in."""
    vector_bytes: int
    serial: bool
    """Whether a work-group's threads take turns, as on a processor."""
    float64: bool
    shares_memory: bool
    """Whether the device's memory is the host's."""
    model: str = ""
    """The maker's name for the device."""
    tensor_types: tuple[str, ...] = ()
    """The types that its tensor cores may multiply: `float16`, `bfloat16`, `tf32` or `int8`."""

    @property
    def is_software(self) -> bool:
        """Whether a processor imitates a GPU, with a thread in each lane of its vectors."""
        return False

    @property
    def has_strict_barriers(self) -> bool:
        """Whether no barrier may lie under a condition that comes from memory."""
        return False

    def portable(self) -> Traits:
        """The traits without those that differ between devices which can run the same plan."""
        return dataclasses.replace(self, units=0, model="")


@frozen(kw_only=True)
class CudaTraits(Traits):
    """The traits of a device whose kernels are compiled to cubins, and not by its driver."""

    architecture: int
    """What the cubins are built for, such as 90 for sm_90."""

    def portable(self) -> Traits:
        return dataclasses.replace(self, units=0, model="", architecture=0)


@frozen(kw_only=True)
class WebGpuTraits(Traits):
    """The traits of a device whose features are optional."""

    float16: bool
    subgroup: int
    """The threads that surely share a subgroup, or 1 if shaders cannot use subgroups."""
    software: bool

    @property
    def is_software(self) -> bool:
        return self.software

    @property
    def has_strict_barriers(self) -> bool:
        """Direct3D's usual compiler, FXC, demands that. It is the one without subgroups."""
        return self.subgroup == 1


class GroupTooLarge(Fail):
    """A kernel allows fewer threads in a work-group than its device does, as when it needs many
    registers. That only shows once the driver has built it."""

    def __init__(self, device: str, most: int) -> None:
        super().__init__(f"A kernel allows only {most} threads in a work-group on {device}.")
        self.device, self.most = device, most


class KernelFault(Error):
    """A kernel's check failed. The arguments are the check's number and the value it reported."""

    @staticmethod
    def of(words: Sequence[int]) -> KernelFault:
        first = next(index for index in range(0, len(words), 2) if words[index])
        return KernelFault(first // 2, words[first + 1])


class Memory(ABC):
    """One allocation. Reading and writing block, and wait for no queue."""

    size: int
    aligned = True
    """Whether kernels can take it as it is. They load whole vectors."""
    shared = False
    """Whether other libraries have its address, and so may use it on streams that we cannot see."""

    def share(self) -> None:  # noqa: B027
        """Notes that its address is being handed out, if that is one that others can use."""

    def extent(self) -> tuple[str, int, int]:
        """An address space, and the range that the memory takes in it."""
        return "apart", id(self), id(self) + 1

    @property
    @abstractmethod
    def handle(self) -> int:
        """The allocation's address, or the driver's handle for it."""

    @abstractmethod
    def read(self, target: Array) -> None:
        """Fills a dense array of bytes from its start."""

    @abstractmethod
    def write(self, source: Array) -> None: ...


class Event(ABC):
    """A point in a stream. If the work before it failed, both methods raise an `Error`."""

    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...


class Stream(ABC):
    """A driver's in-order queue. One thread feeds it at a time, and only `finish` waits."""

    backend: Backend

    @property
    def handle(self) -> int:
        """The handle by which other libraries know the stream."""
        raise NotImplementedError

    @abstractmethod
    def follow(self, events: Sequence[Event]) -> None:
        """Makes later work wait for these events, which are from streams of the same back end."""

    @abstractmethod
    def mark(self) -> Event: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def write(self, target: Memory, source: Array) -> None: ...

    @abstractmethod
    def zero(self, target: Memory, size: int) -> None: ...

    @abstractmethod
    def copy(self, source: Memory, target: Memory, size: int) -> None: ...


@frozen()
class Transfer:
    """A copy between bytes of the host and a region of a device."""

    host: Array
    region: Region


class Workspace:
    """The memory of one run on one device. It grows as needed, and the next run reuses it.

    The methods are a GPU's. On the CPU, the bytecode does their work.
    """

    def reserve(self, arena: Sequence[int], mirrors: Mapping[int, int]) -> None:
        """Makes room for a segment's arena, and for the externals that it is the first to write."""
        raise NotImplementedError

    def extend(self, cell: int, size: int, stream: Stream) -> None:
        """Makes room in a cell, and keeps its bytes."""
        raise NotImplementedError

    def swap(self, one: int, other: int) -> None:
        """Makes two cells trade their memory."""
        raise NotImplementedError

    def upload(self, stream: Stream, transfers: Sequence[Transfer]) -> None:
        """Copies to the device. The host's bytes may be reused when this returns."""
        raise NotImplementedError

    def download(self, stream: Stream, transfers: Sequence[Transfer]) -> None:
        """Copies to the host. When this returns, all work of the stream has ended."""
        raise NotImplementedError

    def check(self) -> None:
        """Once all tasks have finished, raises a `KernelFault` that replaying could not yet see."""


@dataclass(eq=False, repr=False)
class Frame:
    """The memory and values that the tasks of one run work on."""

    workspaces: Sequence[Workspace]
    """The workspace of each device of the plan."""
    values: list[Any]
    """The externals on the host, or None. Tensors among them are dense and aligned."""
    resident: dict[int, Memory] = field(default_factory=dict)
    """Externals that the caller keeps on the one device that uses them. They stand in for its
    mirrors, and are not copied."""
    grows: bool = False
    """Whether the run extends a cache, so that the next will have other sizes in a few kernels."""


class Commands(ABC):
    """Tasks of one queue with their arguments packed. Concurrent runs share them."""

    @abstractmethod
    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        """Runs the tasks, or puts them into the stream. With `times`, waits for each task and
        appends its seconds."""


class Recording(ABC):
    """Tasks of one queue, prepared for any shape."""

    @abstractmethod
    def bind(self, table: Array) -> Commands:
        """Packs the arguments for one shape, given the table's int64 values."""

    def bind_rounds(self, table: Array, count: int) -> Commands:
        """Packs the arguments of `count` rounds of a loop whose first three rounds were
        recorded."""
        raise NotImplementedError


def rounds_of(first_three: Array, count: int) -> Array:
    """Extrapolates three rows to one for each round.

    Values change linearly in every second round.
    """
    rounds = np.arange(count)[:, None]
    rows: Array = first_three[rounds[:, 0] % 2] + rounds // 2 * (first_three[2] - first_three[0])
    return rows


class Program:
    """A plan's kernels, loaded, together with the weights that they read."""

    def record(self, tasks: Sequence[KernelTask], row: Row) -> Recording:
        """Prepares tasks of one queue of a GPU for any shape."""
        raise NotImplementedError


@frozen()
class Tables:
    """What a plan's regions refer to on one device."""

    weights: Sequence[Memory] = ()
    externals: int = 0
    checks: int = 0
    functions: Sequence[int] = ()
    """The addresses of native operators."""


ParameterKind: TypeAlias = Literal["read", "written", "local", "value", "opaque"]

Argument: TypeAlias = Memory | bytes | int | None
"""For a user's kernel: memory, a value, the size of a local array, or a null pointer."""


@frozen()
class Parameter:
    """One entry of the function table of a user's module."""

    name: str
    type: str
    """The parameter's type, as the source spells it."""
    kind: ParameterKind
    dtype: str
    """NumPy's code for its elements. A type that the user defined has none."""
    lanes: int
    size: int = 0
    """The bytes of a value, where the driver does not check them."""

    def __str__(self) -> str:
        prefix = {"read": "const ", "local": "local "}.get(self.kind, "")
        return printable(f"{prefix}{self.type} {self.name}")


@frozen()
class Binary:
    code: bytes
    functions: Mapping[str, tuple[Parameter, ...]]


class LaunchShape(NamedTuple):
    """The grid and the thread block of a launch of a user's kernel."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    """The bytes of CUDA's dynamic shared memory."""


class Library(ABC):
    """A user's module, built for one device."""

    functions: Mapping[str, tuple[Parameter, ...]]

    @abstractmethod
    def binary(self) -> bytes: ...

    @abstractmethod
    def check(self, name: str, arguments: Sequence[Argument], shape: LaunchShape) -> None:
        """Raises what the driver would on launching, which may be too late to tell the caller."""

    @abstractmethod
    def launch(
        self,
        stream: Stream,
        name: str,
        arguments: Sequence[Argument],
        shape: LaunchShape,
    ) -> None: ...


class Backend(ABC):
    """One device."""

    name: str
    description: str
    traits: Traits | None = None
    """The traits of a GPU, or None for the CPU."""
    architectures: Sequence[int] = ()
    """The CUDA architectures whose cubins run on it."""
    present = True
    caveat = ""
    """What users are told when they first put a model on it, if onnxjit has run on no device of
    its kind. Such a device has to pass a self-check first."""
    has_warned = False

    @property
    def is_lost(self) -> bool:
        """Whether it has failed for good, and has to be opened anew."""
        return False

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Allocates memory, whose bytes start out undefined."""

    def borrow(self, address: int, size: int, owner: object) -> Memory:
        """Wraps another library's memory, which stays valid for as long as `owner` lives."""
        raise InvalidArgument(
            f"buffer_ptr on {self.name} must be the data_ptr() of a living OrtValue."
        )

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the work that other libraries have given the device."""

    def pack(self, arrays: Sequence[Array]) -> list[Memory]:
        """Copies each array to the device, in C order."""
        packed = []
        for array in arrays:
            packed.append(memory := self.allocate(array.nbytes))
            memory.write(bytes_of(np.ascontiguousarray(array)))
        return packed

    @abstractmethod
    def stream(self) -> Stream | None:
        """A new stream, or None where the host's own threads do the work."""

    def borrow_stream(self, handle: int) -> Stream:
        """Wraps another library's stream, which has to outlive the result."""
        raise NotImplementedError

    @abstractmethod
    def load(self, code: ModuleCode, tables: Tables) -> Program: ...

    @abstractmethod
    def workspace(self) -> Workspace: ...

    def build(self, source: str, saved: Binary | None) -> Library:
        """Builds a user's source in the language of `traits`, or loads its saved binary."""
        raise NotImplementedError


class Candidate(NamedTuple):
    """A device, or a kind of device of which there is none."""

    name: str
    description: str
    open: Callable[[], Backend] | None = None
    problem: str = ""
    """Why the device cannot be opened, and what would cure that."""
    is_software: bool = False
    """Whether it only imitates a GPU. It is then taken only where it is asked for by its number."""


def caveat_for(device: str, untried: str) -> str:
    return (
        f"onnxjit has not run on a GPU {untried}. Check this one with `onnxjit devices --check`, "
        f"and models with `onnxjit diff MODEL -d {device} -d cpu`."
    )


def bytes_of(array: Array) -> Array:
    """A view of a dense array as bytes."""
    return array.reshape(-1).view("u1")
