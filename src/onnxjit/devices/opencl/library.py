"""A user's OpenCL C, built for one device."""

from __future__ import annotations

import math
import re
import struct
import weakref
from collections.abc import Sequence

import pyopencl as cl

from onnxjit.devices import base
from onnxjit.devices.opencl.driver import Driver, buffer_of, queue_of
from onnxjit.errors import InvalidArgument
from onnxjit.plan.records import Array

_TYPES = {"char": "i1", "short": "i2", "int": "i4", "long": "i8"}
_TYPES |= {f"u{name}": f"u{code[1]}" for name, code in _TYPES.items()}
_TYPES |= {"half": "f2", "float": "f4", "double": "f8"}


class Library(base.Library):
    def __init__(self, driver: Driver, source: str, saved: base.Binary | None) -> None:
        self._driver = driver
        self._program = driver.build(saved.code if saved else source, ["-cl-kernel-arg-info"])
        self._kernels: weakref.WeakKeyDictionary[base.Stream, dict[str, cl.Kernel]]
        self._kernels = weakref.WeakKeyDictionary()
        """The kernel objects of each stream, since setting arguments is not thread-safe."""
        with driver:
            names = filter(
                None, str(self._program.get_info(cl.program_info.KERNEL_NAMES)).split(";")
            )
            probes = {name: cl.Kernel(self._program, name) for name in names}
            info = cl.kernel_work_group_info
            asked = (info.WORK_GROUP_SIZE, info.COMPILE_WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE)
            self._needs = {
                name: [kernel.get_work_group_info(what, driver.device) for what in asked]
                for name, kernel in probes.items()
            }
            self._limits = driver.device.max_work_item_sizes, driver.device.local_mem_size
            # Drivers need not describe the arguments of a binary.
            self.functions = (
                saved.functions
                if saved
                else {
                    name: tuple(_parameter(kernel, i) for i in range(kernel.num_args))
                    for name, kernel in probes.items()
                }
            )

    def binary(self) -> bytes:
        with self._driver:
            return bytes(self._program.binaries[0])

    def check(self, name: str, arguments: Sequence[base.Argument], shape: base.LaunchShape) -> None:
        if shape.shared:
            raise InvalidArgument("shared= is for CUDA. In OpenCL, pass the size of a local array.")
        block = shape.block
        (most, required, shared), (limits, room) = self._needs[name], self._limits
        for position, parameter in enumerate(self.functions[name]):
            if parameter.kind == "value" and not parameter.dtype:  # only the driver knows its size
                with self._driver:
                    try:
                        cl.Kernel(self._program, name).set_arg(position, arguments[position])
                    except cl.Error as error:
                        raise InvalidArgument(
                            f"{name} cannot take its {parameter}: {error}"
                        ) from None
        where = f"{name} on {self._driver.name}"
        if any(required) and [*block, 1, 1][:3] != list(required):
            raise InvalidArgument(f"{where} requires the block {tuple(required)}, not {block}.")
        if math.prod(block) > most or any(map(int.__gt__, block, limits)):
            raise InvalidArgument(
                f"The block {block} is too large: {where} takes {most} threads in one, and "
                f"{tuple(limits)} along each axis."
            )
        if shared + sum(x for x in arguments if isinstance(x, int)) > room:
            raise InvalidArgument(f"{where} needs more than the {room:,} bytes of local memory.")

    def launch(
        self,
        stream: base.Stream,
        name: str,
        arguments: Sequence[base.Argument],
        shape: base.LaunchShape,
    ) -> None:
        kernels = self._kernels.setdefault(stream, {})
        with self._driver:
            if name not in kernels:
                kernels[name] = cl.Kernel(self._program, name)
            for position, argument in enumerate(arguments):
                kernels[name].set_arg(position, _passed(argument))
            threads = tuple(
                count * size for count, size in zip(shape.grid, shape.block, strict=True)
            )
            cl.enqueue_nd_range_kernel(queue_of(stream), kernels[name], threads, shape.block)


def _passed(argument: base.Argument) -> cl.Buffer | cl.LocalMemory | Array | bytes:
    if argument is None:  # a null pointer, for which older releases of pyopencl refuse None
        return struct.pack("P", 0)
    if isinstance(argument, base.Memory):
        return buffer_of(argument)
    return cl.LocalMemory(argument) if isinstance(argument, int) else argument


def _parameter(kernel: cl.Kernel, position: int) -> base.Parameter:
    info, spaces = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    name, spelled, qualifiers, space = (
        kernel.get_arg_info(position, what)
        for what in (info.NAME, info.TYPE_NAME, info.TYPE_QUALIFIER, info.ADDRESS_QUALIFIER)
    )
    element = str(spelled).replace("unsigned ", "u").rstrip("* ")
    known = re.fullmatch(rf"({'|'.join(_TYPES)})(\d*)", element)
    kind: base.ParameterKind = "value"
    if space == spaces.LOCAL:
        kind = "local"
    elif "*" in str(spelled):
        fixed = space == spaces.CONSTANT or int(qualifiers) & cl.kernel_arg_type_qualifier.CONST
        kind = "read" if fixed else "written"
    elif space != spaces.PRIVATE or element in ("sampler_t", "queue_t"):
        kind = "opaque"
    dtype, lanes = (_TYPES[known[1]], int(known[2] or 1)) if known else ("", 1)
    return base.Parameter(str(name), str(spelled), kind, dtype, lanes)
