"""The public `Device`, `Queue` and `Buffer`, which are the same for every back end."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.devices import usage
from onnxjit.devices.base import Backend, Memory, Stream, bytes_of
from onnxjit.devices.timeline import Fence, Timeline, Work
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.plan.records import Array, DType

if TYPE_CHECKING:
    import numpy.typing as npt


class Device:
    """Hardware that holds buffers and runs queues. `onnxjit.devices.get` gives one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._allocator = usage.Allocator(backend)
        self._default: Queue | None = None

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def description(self) -> str:
        return self._backend.description

    def queue(self) -> Queue:
        """A new queue."""
        return Queue(self)

    def upload(self, array: npt.ArrayLike, queue: Queue | None = None) -> Buffer:
        """A buffer with a copy of the array's contents. The array may be changed again at once."""
        try:
            snapshot = np.asarray(array)
            snapshot = snapshot.astype(snapshot.dtype.newbyteorder("="), order="C")
        except (ValueError, TypeError) as error:
            raise InvalidArgument(f"Cannot upload this {type(array).__name__}: {error}") from error
        buffer = empty_buffer(self, snapshot.shape, snapshot.dtype)
        submit_write(queue_on(self, queue), buffer, snapshot)
        return buffer

    def zeros(
        self, shape: int | Sequence[int], dtype: npt.DTypeLike, queue: Queue | None = None
    ) -> Buffer:
        buffer = empty_buffer(self, shape, dtype)
        memory, size = memory_of(buffer), buffer.nbytes

        def zero(stream: Stream | None) -> None:
            if stream:
                stream.zero(memory, size)
            else:
                memory.write(np.broadcast_to(np.uint8(0), size))

        submit(queue_on(self, queue), zero, [], [buffer])
        return buffer

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.description}>"


class Buffer:
    """A dense array on a device. Its uses on different queues and devices are kept in order."""

    def __init__(
        self, device: Device, shape: tuple[int, ...], dtype: DType, borrowed: Memory | None = None
    ) -> None:
        self._device, self._shape, self._dtype = device, shape, dtype
        self._usage = usage.Usage(borrowed) if borrowed else device._allocator.take(self.nbytes)
        if not borrowed:
            weakref.finalize(self, device._allocator.spares.give, self._usage).atexit = False

    @property
    def device(self) -> Device:
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def can_release(self) -> bool:
        """Whether all work that uses the buffer has ended. This never waits."""
        return self._usage.idle()

    def numpy(self) -> Array:
        """A copy of the buffer's contents, after the last write."""
        here, arrays = Timeline(self._device.name, None, inline=True), []
        usage.submit(here, lambda _: arrays.append(read_now(self)), [self._usage], [], True).wait()
        return arrays[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of this object would share memory that the original gives back."""
        raise Fail("A buffer cannot be copied or pickled. Use .numpy(), or Queue.copy.")

    def __repr__(self) -> str:
        return f"<Buffer {self._dtype}{list(self._shape)} on {self._device.name}>"


class Queue:
    """Runs work in the order in which it was given, while the caller goes on.

    Once a task has failed, so does all that follows it on this queue.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._timeline = Timeline(device.name, device._backend.stream())

    @property
    def device(self) -> Device:
        return self._device

    def copy(self, source: Buffer, target: Buffer) -> Fence:
        """Copies between two buffers of one shape and type, on any devices."""
        _check_buffers([source, target])
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise InvalidArgument(f"Cannot copy {source!r} to {target!r}: they must be alike.")
        if source is target:
            return self.fence()
        here = source.device is target.device is self._device
        origin, goal, size = memory_of(source), memory_of(target), source.nbytes

        def copy(stream: Stream | None) -> None:
            if stream and here:
                stream.copy(origin, goal, size)
            else:
                origin.read(content := np.empty(size, np.uint8))
                goal.write(content)

        return submit(self, copy, [source], [target], on_host=not here)

    def call(
        self,
        function: Callable[..., object],
        reads: Sequence[Buffer] = (),
        writes: Sequence[Buffer] = (),
    ) -> Fence:
        """Calls a Python function on another thread, with an array for each buffer, reads first.
        What it leaves in the arrays of `writes` goes back into them."""
        if not callable(function):
            raise InvalidArgument(f"A queue calls a function, not {function!r}.")
        _check_buffers(reads)
        _check_buffers(writes)
        layouts = {memory_of(b): (b.shape, b.dtype) for b in (*reads, *writes)}
        taken, changed = ([memory_of(x) for x in side] for side in (reads, writes))

        def call(_: Stream | None) -> None:
            arrays = {memory: np.empty(*layout) for memory, layout in layouts.items()}
            for memory, array in arrays.items():
                memory.read(bytes_of(array))
                array.flags.writeable = memory in changed
            function(*(arrays[memory] for memory in (*taken, *changed)))
            for memory in changed:
                memory.write(bytes_of(arrays[memory]))

        return submit(self, call, reads, writes, on_host=True)

    def fence(self) -> Fence:
        """The point after all work given so far."""
        return self._timeline.end()

    def wait_for(self, fence: Fence) -> None:
        """Holds later work until a fence of any queue is reached. The caller does not wait."""
        if not isinstance(fence, Fence):
            raise InvalidArgument(f"A queue waits for a fence, not {fence!r}.")
        self._timeline.submit(lambda _: None, [fence])

    def finish(self) -> None:
        """Waits for all work given so far, and raises an `Error` if any of it failed."""
        self.fence().wait()

    def __repr__(self) -> str:
        return f"<Queue on {self._device.name}>"


# The package's own access to the public classes above.


def backend_of(device: Device) -> Backend:
    return device._backend


def usage_of(buffer: Buffer) -> usage.Usage:
    return buffer._usage


def memory_of(buffer: Buffer) -> Memory:
    return buffer._usage.memory


def stream_of(queue: Queue) -> Stream | None:
    return queue._timeline.stream


def empty_buffer(device: Device, shape: int | Sequence[int], dtype: npt.DTypeLike) -> Buffer:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        dtype = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{shape!r} and {dtype!r} are no shape and type.") from error
    if min(sizes, default=0) < 0:
        raise InvalidArgument(f"The shape {list(sizes)} has a negative size.")
    if dtype.hasobject or dtype.kind in "UST" or not dtype.isnative or dtype.shape:
        raise InvalidArgument(f"A buffer holds numbers in the machine's order, not {dtype}.")
    return Buffer(device, sizes, dtype)


def queue_on(device: Device, queue: Queue | None = None) -> Queue:
    """The given queue, checked to be one of the device, or else the device's default queue."""
    if queue is None:
        if device._default is None or device._default._timeline.failed:
            device._default = Queue(device)
        return device._default
    if not isinstance(queue, Queue) or queue.device is not device:
        raise InvalidArgument(f"queue must be a queue of {device.name}, not {queue!r}.")
    return queue


def hand_out(buffer: Buffer) -> None:
    """Waits for the buffer's queued work, before another library gets its address."""
    memory_of(buffer).share()
    for fence in itertools.chain(*buffer._usage.fences) if memory_of(buffer).shared else ():
        fence.wait()


def read_now(buffer: Buffer) -> Array:
    """Copies the buffer to the host. Only work that is ordered after its writes may call this."""
    try:
        array = np.empty(buffer._shape, buffer._dtype)
    except MemoryError as error:
        raise Fail(f"Out of memory: cannot allocate {buffer.nbytes:,} bytes.") from error
    if memory_of(buffer).shared:
        buffer._device._backend.synchronize()
    memory_of(buffer).read(bytes_of(array))
    return array


def submit_write(queue: Queue, buffer: Buffer, array: Array) -> Fence:
    """Queues a copy of a dense array, which the caller must no longer change."""
    memory, content = memory_of(buffer), bytes_of(array)

    def write(stream: Stream | None) -> None:
        if stream:
            stream.write(memory, content)
        else:
            memory.write(content)

    return submit(queue, write, [], [buffer])


def submit(
    queue: Queue,
    work: Work,
    reads: Sequence[Buffer],
    writes: Sequence[Buffer],
    on_host: bool = False,
) -> Fence:
    taken, changed = ([x._usage for x in side] for side in (reads, writes))
    return usage.submit(queue._timeline, work, taken, changed, on_host)


def _check_buffers(buffers: Sequence[Buffer]) -> None:
    if not isinstance(buffers, list | tuple):
        raise InvalidArgument(f"Expected a list of buffers, not {type(buffers)}.")
    for buffer in buffers:
        if not isinstance(buffer, Buffer):
            raise InvalidArgument(f"Expected a buffer, not {type(buffer)}. Use Device.upload.")
