"""The records that make up a plan."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from onnxjit.frozen import frozen
from onnxjit.plan.control import Bytecode, Jump, Junction, Reservation
from onnxjit.plan.dims import Dim, Shape, substitute, symbol

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]


class Packed(np.ndarray[Any, Any]):
    """Weights that already lie as kernels read them. The CPU uses them where they are."""


@frozen(eq=False)
class Deferred:
    """Weights whose layout takes a copy. It is made on uploading, so that a model's weights are
    never all in memory twice."""

    dtype: DType
    size: int
    make: Callable[[], Array]


Text: TypeAlias = tuple[str | Dim, ...]
"""Text for people, with sizes in it that may be known only in a run."""

THREADS = symbol("threads", hint=4)
"""The symbol for the thread count.

It sizes blocks of work, and never changes the order of a sum.
"""


ROUND = symbol("round", low=0)
"""The symbol that counts the rounds of a `RepeatTask`."""

ENTROPY = "\0entropy"
"""The input that random operators read: the run's number, and a key for those without a seed."""


@frozen()
class Guard:
    """Something about sizes that the compiler assumed: `dim <relation> 0`."""

    dim: Dim
    relation: Literal["==", "!=", ">="]


HOST = 0
"""Every plan's first device is the CPU, whose memory holds feeds and results."""


class Space(enum.Enum):
    """The classes of memory."""

    WEIGHT = "weight"  # packed once, shared by all runs
    ARENA = "arena"  # temporaries, in slots that they share by lifetime
    EXTERNAL = "external"  # bound for each run; another device than the host has a mirror of it
    FAULTS = "faults"  # where kernels report failures: see `IndexCheck`
    FUNCTION = "function"  # the code of a native operator


@frozen()
class Region:
    """Where a task's operand starts: `offset` bytes into an allocation.

    Tasks conflict if they share a `home`. The host keeps all slots of its arena in one allocation.
    """

    space: Space
    device: int
    index: int
    offset: Dim = 0
    written: bool = False

    @property
    def home(self) -> tuple[Space, int, int]:
        return self.space, self.device, self.index


@frozen()
class External:
    """A value outside the arena. Python holds it if it enters, leaves or meets a host task.

    Without a dtype, it is something that only host tasks handle, such as a list of maps.
    """

    dtype: DType | None
    shape: Shape
    symbols: tuple[str, ...] = ()
    """For a feed or a host result, the symbol that each axis gives its size to."""
    name: str = ""
    """For a host result, what all plans of the model call it. Its symbols add `.N` to that."""
    is_cell: bool = False
    """Whether it is no Python object, but growable memory that outlives a segment."""


@frozen()
class Signature:
    """A kernel's entry in its module's function table."""

    name: str
    symbol: str
    buffers: int
    scalars: int
    group: int = 1
    """On a GPU, how many threads work on each item."""
    shared: int = 0
    """The bytes of CUDA's dynamic shared memory that each launch asks for."""
    phased: bool = False
    """Whether a GPU's kernel takes the number of its phase as a last parameter."""

    @property
    def by_value(self) -> bool:
        """Whether an OpenCL kernel's sizes fit among its arguments, for which 1 KB is promised."""
        return 8 * (2 * self.buffers + self.scalars) <= 1000


@frozen()
class ModuleCode:
    """The kernels of one device: an object, a cubin or WGSL for each, or OpenCL's one source."""

    functions: tuple[Signature, ...]
    objects: tuple[bytes, ...] = ()
    pool: tuple[bytes, ...] = ()
    """The objects of the interpreter with its thread pool, and of the services that Python gives
    it. The first that a process loads serve all its plans."""
    source: str = ""
    routines: tuple[bytes, ...] = ()
    """The objects of the functions that the CPU's kernels call."""
    image: bytes = b""
    entries: tuple[int, ...] = ()
    """The CPU's kernels and routines as linked code, and where each function starts in it."""


@frozen(kw_only=True)
class Task:
    """Work on one queue. A queue runs its tasks in the order in which the segment lists them."""

    bindings: tuple[Region | None, ...]
    """The task's operands. An optional tensor that is absent has an empty entry."""
    device: int = HOST
    queue: int = 0
    waits: tuple[int, ...] = ()
    """The positions of earlier tasks on other queues that must have finished."""
    engine: str = ""
    nodes: tuple[str, ...] = ()
    detail: Text = ()

    @property
    def lane(self) -> tuple[int, int]:
        return self.device, self.queue

    @property
    def regions(self) -> list[Region]:
        return [region for region in self.bindings if region]


@frozen(kw_only=True)
class KernelTask(Task):
    """One launch: `items` independent pieces of work, which threads or work-groups share."""

    function: str
    scalars: tuple[Dim, ...]
    items: Dim
    """The number of items. With 0, as for padding of width 0, the kernel is not called."""
    phases: Dim = 1
    """The items form this many equal ranges, which run one after another. On the CPU that lets a
    long sequence of steps be interrupted. On a GPU, each is a launch that sees all of the last."""
    alternatives: tuple[str, ...] = ()
    """On a GPU, further functions that take the same arguments."""
    choice: Dim = 0
    """The function that runs: 0 for `function`, and otherwise an alternative, counted from 1."""
    scratch: Dim = 0
    """The bytes of scratch memory that each thread of the CPU needs."""
    flops: Dim = 0
    """The multiplies and adds of a contraction or window, done the direct way."""
    effort: Dim = 0
    """A rough cost in the same unit, with the elementwise work counted in."""
    extents: tuple[Dim, ...] = ()
    """The numbers that a GPU's kernel must be able to count in 32 bits."""
    problem: str = ""
    """The name by which tuning knows the work, if an engine or a knob was picked for it."""


@frozen(kw_only=True)
class RepeatTask(Task):
    """Runs its kernels `count` times. Its bindings are theirs, one after another.

    Their offsets may depend on `ROUND`, and move evenly from each round to the next but one.
    """

    kernels: tuple[tuple[KernelTask, int], ...]
    """The kernels of one round, each with its number of bindings."""
    count: Dim
    flops: Dim
    function: str = ""
    """The kernel that runs each strand's rounds on one thread, if the device has one."""
    strands: tuple[int, ...] = ()
    """For each kernel, a number that it shares with those that it exchanges values with."""

    def round(self, number: Dim) -> Iterator[KernelTask]:
        """The kernels of one round, with their bindings."""
        regions = (
            dataclasses.replace(region, offset=substitute(region.offset, {str(ROUND): number}))
            for region in self.regions
        )
        for kernel, count in self.kernels:
            bindings = tuple(itertools.islice(regions, count))
            yield dataclasses.replace(kernel, bindings=bindings, queue=self.queue)


@frozen(kw_only=True)
class CopyTask(Task):
    """Moves bytes between the host and the task's device, from one binding to the other."""

    size: Dim

    @property
    def upward(self) -> bool:
        return self.regions[0].device == HOST


@frozen(kw_only=True)
class CallTask(Task):
    """A Python function, which takes the bindings that are read and fills the others."""

    function: str
    node: bytes
    """The serialized node."""
    inputs: int
    tensors: tuple[External | None, ...]
    """The type and shape of each binding."""


@frozen()
class HostTask:
    """One ONNX node that Python runs. Inputs and outputs are indices of externals."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    node: str
    operator: str
    sources: tuple[str, ...]
    """The model's inputs that it depends on."""


@frozen()
class EdgeTask(HostTask):
    """Work on Python's own objects, such as strings and maps, by a function of `onnxjit.host`."""

    function: Callable[..., Sequence[Any]]


@frozen()
class FallbackTask(HostTask):
    """A node that could not be compiled."""

    model: bytes
    """A serialized model that holds just this node."""
    reason: str


@frozen()
class ControlFlowTask(FallbackTask):
    """An If, Loop or Scan. Python steers it, and its bodies are compiled as models of their own."""


@frozen()
class ReferenceTask(FallbackTask):
    """A node that ONNX's reference evaluator runs."""


@frozen()
class SizeRead:
    """Gives the elements of a small tensor of int64 to symbols."""

    source: Region
    symbols: tuple[str, ...]
    node: str


Lifetime: TypeAlias = tuple[int, int, int, Dim, int]
"""A temporary's slot, its first and last task, its elements, and the bytes of one."""


@frozen()
class Segment:
    """Tasks whose sizes are all known, then a step on the host that may define new sizes.

    The run goes on by the first jump that applies, or else with the next segment.
    """

    guards: tuple[Guard, ...]
    allocations: tuple[tuple[int, int], ...]
    """The devices and indices of the arrays that these tasks are the first to write."""
    arenas: tuple[tuple[Dim, ...], ...]
    """For each device, the bytes of each allocation."""
    tasks: tuple[Task, ...]
    host: HostTask | SizeRead | Junction | None
    lifetimes: tuple[tuple[Lifetime, ...], ...] = ()
    """The lifetimes of each device's temporaries. Only reports read them."""
    reservations: tuple[Reservation, ...] = ()
    symbols: tuple[str, ...] = ()
    """The symbols that a jump to this segment defines."""
    jumps: tuple[Jump, ...] = ()
    loop: str = ""
    """The name of the innermost loop around the segment."""
    retry: int = 0
    """The start of another version of that loop's body, which takes the round if a guard fails."""

    @property
    def is_native(self) -> bool:
        """Whether the bytecode runs the tasks in order, as all are on the CPU's first queue."""
        return all(task.lane == (HOST, 0) for task in self.tasks)


Rounds: TypeAlias = Mapping[str, Sequence[Mapping[str, int]]]
"""For each loop, the sizes of the rounds that have failed its guards."""


@frozen()
class IndexCheck:
    """A range check in a kernel.

    Each has two int64 words of the fault buffer. When it fails, it stores 1 and the index there,
    and carries on with index 0.
    """

    node: str
    sources: tuple[str, ...]
    size: Dim
    by_position: bool = False
    """Whether the index comes from sizes alone, and from no input's values."""
    complaint: str = ""
    """The cause in words, where the check stands for another rule than an index's range."""


@frozen()
class StatusCheck:
    """The check of a native operator's status. Any value but 0 is reported like a bad index."""

    node: str
    operator: str


class State(NamedTuple):
    """An input, and the output that is its next value, as a KV cache has them."""

    input: str
    output: str
    appends: bool = False
    """Whether the output is longer than the input. Otherwise a part of it is overwritten."""
    thresholds: tuple[int, ...] = ()
    """The lengths past which the model computes every position in another way, as LongRoPE does.
    A cache that was filled on one side of such a length does not serve on the other."""
    filled: tuple[str, ...] = ()
    """A state that appends can be shared if its input has spare room. These two inputs, a mask and
    the new tokens, then differ in width by the number of positions that are in use."""


@frozen(eq=False)
class DevicePlan:
    """What a plan keeps on one device."""

    module: ModuleCode
    weights: list[Array | Deferred]
    """The weights, which kernels read in C order. They may be strided views, which uploading packs.

    Uploading also empties this list, so that each original is freed as soon as it has a copy.
    """


@frozen(eq=False)
class Plan:
    """A compiled model, valid for the feeds that pass its guards."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    externals: tuple[External, ...]
    constants: Mapping[int, Any]
    """Externals whose value is part of the model."""
    fixed: Mapping[str, Array]
    """Inputs whose values were compiled in, because they decide shapes."""
    devices: tuple[DevicePlan, ...]
    segments: tuple[Segment, ...]
    checks: tuple[IndexCheck | StatusCheck, ...] = ()
    functions: tuple[str, ...] = ()
    """The names that native operators were registered under."""
    rounds: Rounds | None = None
    """The rounds that the plan's loops have versions for."""
    bytecode: Bytecode | None = None
    shared: tuple[State, ...] = ()
    """The plan serves the runs that have one buffer for each of these states, and no other."""
    notes: tuple[str, ...] = ()
    """Sentences for `explain`, on work that the plan leaves out or that an option would."""

    @functools.cached_property
    def made(self) -> frozenset[int]:
        """The externals that each run makes anew, so that nothing else has them."""
        made = {index for segment in self.segments for _, index in segment.allocations}
        made -= {*self.inputs.values(), *self.constants}
        for segment in self.segments:
            if isinstance(host := segment.host, HostTask):
                made -= set(host.outputs)
                made.update(host.outputs if isinstance(host, EdgeTask) else ())
        return frozenset(made)

    def positions(self) -> list[int]:
        """For each segment, and for the end, how many tasks and steps come before it."""
        rows = (len(segment.tasks) + bool(segment.host) for segment in self.segments)
        return list(itertools.accumulate(rows, initial=0))
