"""Reads commands from the parent process, and carries them out.

Each is a pickle that names a method of `Worker`. Where the parent waits for the answer, a `Refusal`
goes back to it. Any other failure ends this process, and the parent takes the device to be lost.
"""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BufferedReader, BufferedWriter
from typing import Any

from onnxjit.devices.webgpu.adapters import Adapter
from onnxjit.devices.webgpu.bindings import Spill
from onnxjit.devices.webgpu.shader import Shader
from onnxjit.devices.webgpu.worker import native
from onnxjit.devices.webgpu.worker.memory import Paged
from onnxjit.devices.webgpu.worker.native import Refusal, give_up, lib
from onnxjit.devices.webgpu.worker.pipelines import Pipeline
from onnxjit.devices.webgpu.worker.queue import Queue
from onnxjit.devices.webgpu.worker.sequences import Dispatches, Operands
from onnxjit.devices.webgpu.worker.staging import STAGING_BYTES, Downloads, Piece, Uploads
from onnxjit.plan.records import Array

_ANSWERED = object()


class Worker:
    def __init__(self, requests: BufferedReader, replies: BufferedWriter) -> None:
        self._requests, self._replies = requests, replies
        self._objects: dict[int, Any] = {}
        """Memory, pipelines and dispatches, by the parent's numbers."""
        self._last_mark = 0

    def carry_out(self, is_awaited: bool, command: Sequence[Any]) -> None:
        problem = result = None
        try:
            result = native.checked(getattr(self, command[0])(*command[1:]))
        except Refusal as refusal:
            if not is_awaited or command[0] in ("read", "time"):
                give_up(": ".join(refusal.args))
            problem = refusal.args
        if is_awaited:
            if result is not _ANSWERED:
                pickle.dump((problem, result), self._replies)
            self._replies.flush()

    def adapters(self) -> list[Adapter]:
        return native.list_adapters()

    def open(self, adapter: Adapter, patience: float) -> None:
        self._adapter, self._queue = adapter, Queue(native.open_device(adapter), patience)
        self._uploads, self._downloads = Uploads(self._queue), Downloads(self._queue)
        self._compilers = ThreadPoolExecutor(os.cpu_count())

    # Memory

    def allocate(self, number: int, size: int) -> None:
        """Memory that was released is only free once the work that uses it has ended."""
        try:
            self._objects[number] = Paged(self._queue, self._adapter.page_bytes, size)
        except Refusal:
            self._queue.finish()
            self._objects[number] = Paged(self._queue, self._adapter.page_bytes, size)

    def release(self, number: int) -> None:
        """Bind groups would keep a buffer's memory, so it is destroyed."""
        if isinstance(released := self._objects.pop(number, None), Paged):
            self._queue.submit()
            for page in released.pages:
                lib.wgpuBufferDestroy(page)
            self._queue.is_idle()

    def _pieces(self, spans: Sequence[tuple[int, int]]) -> list[Piece]:
        return [piece for number, size in spans for piece in self._objects[number].pieces(size)]

    def write(self, spans: Sequence[tuple[int, int]]) -> None:
        self._uploads.write(self._pieces(spans), self._requests)

    def read(self, spans: Sequence[tuple[int, int]]) -> object:
        pickle.dump((None, None), self._replies)
        self._downloads.read(self._pieces(spans), self._replies.write)
        return _ANSWERED

    def zero(self, number: int, size: int) -> None:
        for piece in self._objects[number].pieces(size + -size % 4, most=size + 4):
            lib.wgpuCommandEncoderClearBuffer(self._queue.encoder(), *piece)

    def copy(self, source: int, target: int, size: int) -> None:
        self._objects[source].copy(0, self._objects[target], 0, size)

    # Events

    def mark(self, number: int) -> None:
        self._queue.submit()
        self._last_mark = number

    def poll(self) -> int:
        """The number of the last event if all work has ended, and otherwise 0."""
        return self._last_mark if self._queue.is_idle() else 0

    # Kernels

    def compile(self, number: int, shader: Shader) -> None:
        self._objects[number] = self._compilers.submit(Pipeline, self._queue.device, shader)

    def _dispatches(self, number: int) -> Dispatches:
        found: Dispatches = self._objects.get(number) or Dispatches(self._queue)
        self._objects[number] = found
        return found

    def bind(
        self, number: int, kernels: Mapping[int, tuple[int, Sequence[int], Sequence[Spill]]]
    ) -> None:
        find = self._objects.__getitem__
        for kernel, (pipeline, memories, spills) in kernels.items():
            spilled = [(find(x.memory), x.start, x.size, x.is_written) for x in spills]
            operands = Operands(find(pipeline).result(), list(map(find, memories)), spilled)
            self._dispatches(number).bind(kernel, operands)

    def arrange(self, number: int, steps: Array, shape: tuple[int, int]) -> None:
        buffer, size = self._dispatches(number).arrange(steps, shape[1]), math.prod(shape)
        starts = range(0, size, STAGING_BYTES)
        pieces = (Piece(buffer, start, min(size - start, STAGING_BYTES)) for start in starts)
        self._uploads.write(pieces, self._requests)

    def run(self, number: int) -> None:
        self._objects[number].run()

    def time(self, number: int) -> list[float]:
        if "timestamps" in self._adapter.features:
            return self._dispatches(number).time_on_device(self._downloads)
        return self._dispatches(number).time_on_host()


def serve() -> None:
    with open(0, "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what a driver prints must not reach the replies
        worker = Worker(requests, replies)
        try:
            while True:
                worker.carry_out(*pickle.load(requests))
        except (EOFError, BrokenPipeError):  # the parent has ended
            os._exit(0)
