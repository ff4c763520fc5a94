"""The public `Module`: kernels from a user's own source."""

from __future__ import annotations

import math
import operator
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.devices import discovery
from onnxjit.devices.base import Argument, Binary, LaunchShape, Library, Parameter, Stream
from onnxjit.devices.device import (
    Buffer,
    Device,
    Queue,
    backend_of,
    empty_buffer,
    memory_of,
    queue_on,
    submit,
)
from onnxjit.devices.timeline import Fence
from onnxjit.errors import Error, InvalidArgument

_LANGUAGES = ("opencl", "cuda")
_MOST_THREADS = 2**32 - 1
"""Many drivers count the threads of an axis, and some the groups, in 32 bits."""


class Module:
    """Source code, which is built for a device when it is first used there.

    `module["name"]` gives a kernel to call. Any number of threads may do so.
    """

    def __init__(self, source: str, language: str = "opencl") -> None:
        if not isinstance(source, str):
            raise InvalidArgument(f"The source must be a str, not {type(source)}.")
        if language not in _LANGUAGES:
            raise InvalidArgument(f"Unknown language {language!r}. There are {list(_LANGUAGES)}.")
        if not source.strip() or re.search("[\0\ud800-\udfff]", source):
            raise InvalidArgument("The source is empty, or is not text.")
        self._source, self._language = source, language
        self._saved: dict[str, Binary] = {}
        """The saved binaries, by the description of the device and driver that made each."""
        self._built: dict[Device, Library] = {}
        self._building = threading.Lock()

    @property
    def source(self) -> str:
        return self._source

    @property
    def language(self) -> str:
        return self._language

    @property
    def functions(self) -> dict[str, tuple[str, ...]]:
        """Each kernel's name and parameters. The compiler says, so this builds the module."""
        table = self._any_library().functions
        return {name: tuple(map(str, parameters)) for name, parameters in table.items()}

    def __getitem__(self, name: str) -> Kernel:
        # Only the driver knows for sure, so it is asked unless the source plainly has the name.
        if not isinstance(name, str) or name not in _declared(self._source):
            _parameters(self._any_library(), name)
        return Kernel(self, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the source to a `.cl` or `.cu` file, or to a `.bin` file with the binaries too."""
        from onnxjit.devices import module_file  # zipfile is slow to import

        if module_file.format_of(path) == "source":
            module_file.write_source(Path(path), self._source, self._language)
            return
        self._any_library()
        built = list(self._built.items())
        binaries = {
            d.description: Binary(library.binary(), library.functions) for d, library in built
        }
        contents = module_file.Contents(self._source, self._language, self._saved | binaries)
        module_file.write_binary(Path(path), contents)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Module:
        """A device that the file has no binary for builds the source. Load only what you trust."""
        from onnxjit.devices import module_file

        contents = module_file.read(path)
        module = Module(contents.source, contents.language)
        module._saved = dict(contents.binaries)
        return module

    def _any_library(self) -> Library:
        return self._library(next(iter(list(self._built)), None) or discovery.get(self._language))

    def _library(self, device: Device) -> Library:
        if library := self._built.get(device):
            return library
        traits = backend_of(device).traits
        if traits is None or traits.language != self._language:
            raise InvalidArgument(
                f"A module in {self._language!r} cannot run on {device.name}. Give it a queue of "
                f"a device such as '{self._language}:0'."
            )
        with self._building:
            if device not in self._built:
                self._built[device] = self._build(device)
            return self._built[device]

    def _build(self, device: Device) -> Library:
        if saved := self._saved.get(device.description):
            try:
                return backend_of(device).build(self._source, saved)
            except Error:  # a driver may refuse a binary of its own after an update
                pass
        return backend_of(device).build(self._source, None)


def _declared(source: str) -> list[str]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    return re.findall(r"\b(?:kernel|__kernel|__global__)\s+void\s+(\w+)\s*\(", code)


def _parameters(library: Library, name: str) -> tuple[Parameter, ...]:
    if not isinstance(name, str) or name not in library.functions:
        raise InvalidArgument(
            f"The module has no function {name!r}. Its functions are {sorted(library.functions)}."
        )
    return library.functions[name]


class Kernel:
    """One function of a module."""

    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name

    def __call__(
        self,
        *values: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        queue: Queue | None = None,
        shared: int = 0,
    ) -> Fence:
        """Launches `grid` blocks of `block` threads. Without a queue, the device is that of the
        first buffer. A buffer of another device is copied there, and back if it is written.

        `shared` is the bytes of CUDA's dynamic shared memory.
        """
        if queue is None:
            devices = (value.device for value in values if isinstance(value, Buffer))
            fitting = (x for x in devices if x.name.startswith(self._module.language))
            first = next(fitting, None)
            queue = queue_on(first or discovery.get(self._module.language))
        if not isinstance(queue, Queue):
            raise InvalidArgument(f"queue must come from Device.queue(), but is {queue!r}.")
        name, library = self._name, self._module._library(queue.device)
        parameters, shape = _parameters(library, name), _geometry(grid, block, shared)
        if len(values) != len(parameters):
            raise InvalidArgument(
                f"{name} takes {len(parameters)} arguments ({', '.join(map(str, parameters))}), "
                f"but got {len(values)}."
            )
        checked = [_checked(name, *pair) for pair in zip(parameters, values, strict=True)]
        buffers = {
            x: x if x.device is queue.device else empty_buffer(queue.device, x.shape, x.dtype)
            for x in checked
            if isinstance(x, Buffer)
        }
        arguments = [memory_of(buffers[x]) if isinstance(x, Buffer) else x for x in checked]
        library.check(name, arguments, shape)
        if 0 in shape.grid:
            return queue.fence()
        kinds = zip(parameters, checked, strict=True)
        written = {x for one, x in kinds if one.kind == "written" and isinstance(x, Buffer)}

        def launch(stream: Stream) -> None:
            library.launch(stream, name, arguments, shape)

        for own, near in buffers.items():
            queue.copy(own, near)
        fence = submit(queue, launch, list(buffers.values()), [buffers[x] for x in written])
        for own in written:
            fence = fence if own is buffers[own] else queue.copy(buffers[own], own)
        return fence


def _geometry(grid: Any, block: Any, shared: Any) -> LaunchShape:
    if not isinstance(shared, int | np.integer) or shared < 0:
        raise InvalidArgument(f"shared must be a number of bytes, not {shared!r}.")
    try:
        counts, sizes = (
            tuple(map(operator.index, x if isinstance(x, Sequence) else [x])) for x in (grid, block)
        )
    except TypeError:
        counts = sizes = ()
    if not 1 <= len(counts) == len(sizes) <= 3 or min(counts) < 0 or min(sizes) < 1:
        raise InvalidArgument(
            "grid and block must each be the same number of positive integers, from one to "
            f"three, but are {grid!r} and {block!r}."
        )
    if max(math.prod(counts), *map(operator.mul, counts, sizes)) > _MOST_THREADS:
        raise InvalidArgument(f"The grid {counts} of blocks {sizes} is too large.")
    return LaunchShape(counts, sizes, int(shared))


def _checked(function: str, parameter: Parameter, value: Any) -> Buffer | Argument:
    def wrong(needs: str) -> InvalidArgument:
        what = f"{type(value).__name__} {value!r}" if np.isscalar(value) else type(value).__name__
        given = repr(value) if isinstance(value, Buffer) else what
        return InvalidArgument(
            f"The argument {parameter} of {function} needs {needs}, not {given}."
        )

    dtype = np.dtype(parameter.dtype) if parameter.dtype else None
    match parameter.kind:
        case "opaque":
            raise InvalidArgument(f"{function} has an {parameter}, which cannot be passed.")
        case "local":
            if not isinstance(value, int | np.integer) or not 0 < value < 2**31:
                raise wrong("a positive number of bytes")
            return int(value)
        case "read" | "written":
            if value is None:
                return None
            if not isinstance(value, Buffer):
                raise wrong("a buffer, from Device.upload or Device.zeros")
            # As in C, bytes may stand for any type.
            if dtype is not None and dtype.itemsize > 1 and value.dtype != dtype:
                raise wrong(f"a buffer of {dtype}")
            return value
    if isinstance(value, np.generic | np.ndarray):
        array = np.asarray(value)
        if array.dtype.hasobject or (dtype is not None and array.dtype != dtype):
            raise wrong(f"the type {dtype or parameter.type}")
    elif dtype is None:
        raise wrong("a NumPy value with that type's bytes")
    else:
        try:
            with np.errstate(over="raise", invalid="raise"):
                exact = np.asarray(value)
                array = np.asarray(value, dtype)
        except (TypeError, ValueError, OverflowError, FloatingPointError):
            raise wrong(f"a value that fits {dtype}") from None
        if exact.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
            raise wrong(f"a value that fits {dtype}")
    if dtype is not None and array.size != parameter.lanes:
        raise wrong(f"{parameter.lanes} of {dtype}")
    return array.tobytes() + bytes(array.itemsize * (parameter.lanes == 3))
