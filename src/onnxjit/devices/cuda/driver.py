"""A device's primary context, which PyTorch and CuPy use too, and the rules for calling into it."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from onnxjit.errors import Fail, Unavailable

_FATAL = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
    )
)
"""The errors after which every call fails for as long as the process lives."""


@functools.cache
def first_process() -> int:
    """The process that initializes the driver. Its forks cannot use CUDA."""
    return os.getpid()


def call(device: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Calls the driver, raises on a bad status, and returns the first result if there is one."""
    status, *results = function(*arguments)
    if not status:
        return results[0] if results else None
    problem = "Out of memory" if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else "CUDA failed"
    fatal = " A kernel has faulted, and only a new process can use CUDA again."
    raise Fail(
        f"{problem} on {device}: {function.__name__} gave {status.name}."
        f"{fatal * (status.name in _FATAL)}"
    )


class Driver:
    """`with driver:` goes around every call. It leaves the thread's own context as it was."""

    def __init__(self, name: str, device: cu.CUdevice) -> None:
        self.name, self.device = name, device
        self.call = functools.partial(call, name)
        self._refuse_fork()
        try:
            # It is never released, since a device stays open for as long as the process lives.
            self._context = self.call(cu.cuDevicePrimaryCtxRetain, device)
        except Fail as error:
            raise Unavailable(
                f"{error} See with nvidia-smi whether the GPU is full, or kept for one process."
            ) from None
        with self:
            self.transfers = self.new_stream()
            """For reads and writes that block, and that their callers have ordered."""

    def _refuse_fork(self) -> None:
        if os.getpid() != first_process():
            raise Unavailable(
                f"Cannot use {self.name} in a forked process, since its parent has started CUDA. "
                "Start processes with the spawn method."
            )

    def __enter__(self) -> None:
        self._refuse_fork()
        self.call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def new_stream(self) -> cu.CUstream:
        """A stream that does not wait for the legacy default stream, which other libraries work
        on."""
        return self.call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def synchronize(self) -> None:
        """Waits for every stream of the device, those of other libraries too."""
        with self:
            self.call(cu.cuCtxSynchronize)

    def on_release(self, owner: object, function: Callable[..., Any], *arguments: object) -> None:
        """Calls a function in this context once `owner` is gone.

        At exit, the system frees everything.
        """
        weakref.finalize(owner, self._release, function, arguments).atexit = False

    def _release(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> None:
        with contextlib.suppress(Fail, Unavailable), self:
            function(*arguments)


class Module:
    """A loaded cubin. Its functions are valid for as long as this is."""

    def __init__(self, driver: Driver, cubin: bytes) -> None:
        self._driver, self.cubin = driver, cubin
        with driver:
            self._handle = driver.call(cu.cuModuleLoadData, cubin)
        driver.on_release(self, cu.cuModuleUnload, self._handle)

    def function(self, symbol: str, shared: int = 0) -> cu.CUfunction:
        """A kernel that may be launched with `shared` bytes of dynamic shared memory."""
        with self._driver:
            found = self._driver.call(cu.cuModuleGetFunction, self._handle, symbol.encode())
            if shared:
                most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._driver.call(cu.cuFuncSetAttribute, found, most, shared)
        return found
