"""Records commands, submits them, and waits for them under a time limit."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from onnxjit.devices.webgpu.shader import Shader
from onnxjit.devices.webgpu.worker.native import Handle, checked, ffi, give_up, lib, new
from onnxjit.devices.webgpu.worker.pipelines import Pipeline

MAP_READ, MAP_WRITE, COPY_FROM, COPY_TO, UNIFORM, STORAGE, QUERIES = 1, 2, 4, 8, 64, 128, 512

_MOST_IN_FLIGHT = 16

_COUNT = """@group(0) @binding(1) var<storage, read_write> count: u32;
@compute @workgroup_size(1) fn main() { count++; }"""


class Queue:
    """The device's one queue.

    wgpu can take a submission that Metal has aborted to be done. So each one with kernels ends by
    counting itself on the device, and the count is read back with every result.
    """

    def __init__(self, device: Handle, patience: float) -> None:
        self.device, self.handle = device, lib.wgpuDeviceGetQueue(device)
        self._encoder: Handle = None
        self._pass: Handle = None
        self.before_submitting: Callable[[], None] = lambda: None
        self.after_submitting: Callable[[], None] = lambda: None
        self._in_flight: deque[int] = deque()
        self._waiting_since: float | None = None
        self.counter, self.count = self.buffer(4, STORAGE | COPY_FROM), 0
        self._has_kernels, self._no_offset = False, ffi.new("uint32_t[1]")
        self._counting = Pipeline(device, Shader(_COUNT, (True,), 16))
        self._counted = self._counting.bind(self.buffer(16, UNIFORM), [self.counter])
        threading.Thread(target=self._watch, args=(patience,), daemon=True).start()

    def buffer(self, size: int, usage: int, is_mapped: bool = False) -> Handle:
        described = new("BufferDescriptor", usage=usage, size=size, mappedAtCreation=is_mapped)
        made = lib.wgpuDeviceCreateBuffer(self.device, described)
        return checked(ffi.gc(made, lib.wgpuBufferRelease))

    def encoder(self) -> Handle:
        """The open command encoder, outside any pass."""
        if self._pass:
            lib.wgpuComputePassEncoderEnd(self._pass)
            lib.wgpuComputePassEncoderRelease(self._pass)
            self._pass = None
        self._encoder = self._encoder or lib.wgpuDeviceCreateCommandEncoder(self.device, ffi.NULL)
        return self._encoder

    def compute_pass(self, described: Handle = None) -> Handle:
        """The open pass, or a new one if it is described."""
        if described or not self._pass:
            self._pass = lib.wgpuCommandEncoderBeginComputePass(
                self.encoder(), described or ffi.NULL
            )
        self._has_kernels = True
        return self._pass

    def copy(self, source: Handle, start: int, target: Handle, to: int, size: int) -> None:
        """Copies whole 32-bit words."""
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            self.encoder(), source, start, target, to, size + -size % 4
        )

    def submit(self) -> None:
        if not self._encoder:
            return
        if self._has_kernels:
            lib.wgpuComputePassEncoderSetPipeline(
                last := self.compute_pass(), self._counting.handle
            )
            lib.wgpuComputePassEncoderSetBindGroup(last, 0, self._counted, 1, self._no_offset)
            lib.wgpuComputePassEncoderDispatchWorkgroups(last, 1, 1, 1)
            self._has_kernels, self.count = False, (self.count + 1) % 2**32
        commands = checked(lib.wgpuCommandEncoderFinish(self.encoder(), ffi.NULL))
        self.before_submitting()
        self._waiting_since = time.monotonic()  # some drivers wait for earlier work here
        buffers = ffi.new("WGPUCommandBuffer[]", [commands])
        self._in_flight.append(lib.wgpuQueueSubmitForIndex(self.handle, 1, buffers))
        self._waiting_since = None
        lib.wgpuCommandBufferRelease(commands)
        lib.wgpuCommandEncoderRelease(self._encoder)
        self._encoder = None
        self.after_submitting()
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self.wait_for_oldest()

    def wait_for_oldest(self) -> None:
        self._waiting_since = time.monotonic()
        index = ffi.new("uint64_t *", self._in_flight.popleft()) if self._in_flight else ffi.NULL
        lib.wgpuDevicePoll(self.device, True, index)
        self._waiting_since = None

    def finish(self) -> None:
        self.submit()
        while self._in_flight:
            self.wait_for_oldest()

    def is_idle(self) -> bool:
        """It also lets wgpu free what no submission uses any more."""
        return bool(lib.wgpuDevicePoll(self.device, False, ffi.NULL))

    def _watch(self, patience: float) -> None:
        while True:
            time.sleep(patience / 8)
            if (since := self._waiting_since) and time.monotonic() - since > patience:
                give_up(f"its kernels timed out after {patience:g} seconds.")
