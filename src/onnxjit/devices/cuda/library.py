"""A user's CUDA C, built for one device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

from cuda import pathfinder
from cuda.bindings import driver as cu

from onnxjit.devices import base
from onnxjit.devices.cuda import gpus, nvrtc, signatures
from onnxjit.devices.cuda.driver import Driver, Module
from onnxjit.devices.cuda.streams import own
from onnxjit.errors import InvalidArgument

_LARGEST_BLOCK, _LARGEST_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_ASKED = cu.CUfunction_attribute


class Library(base.Library):
    def __init__(
        self, driver: Driver, architecture: int, source: str, saved: base.Binary | None
    ) -> None:
        if saved is None:
            headers = pathfinder.find_nvidia_header_directory("cudart")
            options = [f"--include-path={headers}"] * bool(headers)
            cubin, ptx, *_ = nvrtc.compile_cuda(source, architecture, options)
            saved = base.Binary(cubin, signatures.tables(source, ptx, architecture, options))
        self._driver, self._module = driver, Module(driver, saved.code)
        self.functions = saved.functions
        self._handles = {
            name: self._module.function(signatures.symbol_of(name, saved.code))
            for name in self.functions
        }
        with driver:
            self._limits = {name: self._allow_all(x) for name, x in self._handles.items()}

    def _allow_all(self, function: cu.CUfunction) -> tuple[int, int]:
        """A kernel's most threads and most dynamic shared memory.

        More than 48 KB must be asked for.
        """
        call = self._driver.call
        threads = call(
            cu.cuFuncGetAttribute, _ASKED.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function
        )
        room = gpus.attribute(self._driver.device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        room -= call(cu.cuFuncGetAttribute, _ASKED.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        most = _ASKED.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, most, room)
        return threads, room

    def binary(self) -> bytes:
        return self._module.cubin

    def check(self, name: str, arguments: Sequence[base.Argument], shape: base.LaunchShape) -> None:
        (threads, room), where = self._limits[name], f"{name} on {self._driver.name}"
        for parameter, argument in zip(self.functions[name], arguments, strict=True):
            if (
                isinstance(argument, bytes)
                and not parameter.dtype
                and len(argument) != parameter.size
            ):
                raise InvalidArgument(
                    f"The argument {parameter} of {name} needs {parameter.size} bytes, not "
                    f"{len(argument)}."
                )
        if math.prod(shape.block) > threads or any(map(int.__gt__, shape.block, _LARGEST_BLOCK)):
            raise InvalidArgument(
                f"The block {shape.block} is too large: {where} takes {threads} threads in one, "
                f"and {_LARGEST_BLOCK} along each axis."
            )
        if any(map(int.__gt__, shape.grid, _LARGEST_GRID)):
            raise InvalidArgument(
                f"The grid {shape.grid} is too large: CUDA takes {_LARGEST_GRID}."
            )
        if shape.shared > room:
            raise InvalidArgument(f"{where} has room for {room:,} bytes of dynamic shared memory.")

    def launch(
        self,
        stream: base.Stream,
        name: str,
        arguments: Sequence[base.Argument],
        shape: base.LaunchShape,
    ) -> None:
        values = [
            ctypes.create_string_buffer(x)
            if isinstance(x, bytes)
            else ctypes.c_void_p(x.handle if isinstance(x, base.Memory) else None)
            for x in arguments
        ]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (*[*shape.grid, 1, 1][:3], *[*shape.block, 1, 1][:3], shape.shared)
        own(stream).hold(self._module, *arguments)
        with self._driver:
            passed = own(stream).raw, ctypes.addressof(pointers) if values else 0, 0
            self._driver.call(cu.cuLaunchKernel, self._handles[name], *sizes, *passed)
