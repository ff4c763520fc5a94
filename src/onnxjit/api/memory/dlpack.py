"""Exchanges memory on the CPU and on CUDA with other libraries through DLPack.

NumPy makes and takes the capsules, since it has their deleters in C. What it does not know is
swapped in the capsule: a type such as bfloat16 passes as unsigned integers, and a device's memory
as an array on the host that nobody reads.
"""

from __future__ import annotations

import ctypes
import types
from typing import Any

import numpy as np

from onnxjit.devices import discovery
from onnxjit.devices.base import Stream
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.device import Buffer, backend_of, hand_out, memory_of, stream_of, submit
from onnxjit.errors import InvalidArgument
from onnxjit.plan.records import Array, DType

HOST, CUDA, _MANAGED = 1, 2, 13
_UNSIGNED = 1

_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
"""DLPack's codes for the types that NumPy lacks, by their names in ml_dtypes."""

_NAMES = {code: name for name, code in _CODES.items()}

_STARTS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""The byte offset of the `DLTensor` in a capsule of each name."""

_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("ordinal", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def _tensor_in(capsule: Any) -> _Tensor:
    for name, start in _STARTS.items():
        if _is_valid(capsule, name):
            return _Tensor.from_address(_pointer(capsule, name) + start)
    raise TypeError("it is no DLPack capsule, or one that has been used")


_READ_ONLY = 1


def _flags_of(tensor: _Tensor) -> int:
    """In a capsule of version 1, they are the word before the tensor."""
    return ctypes.c_uint64.from_address(ctypes.addressof(tensor) - 8).value


def device_of(buffer: Buffer) -> tuple[int, int]:
    kind, _, ordinal = buffer.device.name.partition(":")
    if kind != "cuda":
        raise InvalidArgument("Only values on the CPU and on CUDA go through DLPack. Use numpy().")
    return CUDA, int(ordinal)


def export(tensor: Array | Buffer, **options: Any) -> Any:
    """A capsule that shares the tensor's memory. `options` are those of `__dlpack__`."""
    if isinstance(tensor, Buffer):
        return _export_buffer(tensor, **options)
    if tensor.dtype.name not in _CODES:
        return tensor.__dlpack__(**options)
    capsule = tensor.view(f"u{tensor.itemsize}").__dlpack__(**options)
    _tensor_in(capsule).code = _CODES[tensor.dtype.name]
    return capsule


def _export_buffer(buffer: Buffer, **options: Any) -> Any:
    """Exports a CUDA buffer. It waits for queued work first, so the consumer may use any stream."""
    device = device_of(buffer)
    if options.get("copy") or options.get("dl_device") not in (None, device):
        raise BufferError(f"{buffer!r} is only shared where it is. Use numpy() for a copy.")
    hand_out(buffer)
    wanted = {"max_version": options["max_version"]} if options.get("max_version") else {}
    unread = _array_at(memory_of(buffer).handle, buffer.shape, None, buffer.dtype, buffer)
    tensor = _tensor_in(capsule := export(unread, **wanted))
    tensor.device, tensor.ordinal = device
    return capsule


def take(source: Any) -> Array | Buffer:
    """An array or a buffer that shares the memory of a tensor, or of its capsule."""
    if not hasattr(source, "__dlpack__"):
        if _tensor_in(source).device not in (CUDA, _MANAGED):
            return _array_in(source)
        buffer = _borrowed(source)
        backend_of(buffer.device).synchronize()  # a capsule does not say which stream writes it
        return buffer
    kind, ordinal = (
        source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (HOST, 0)
    )
    if kind not in (CUDA, _MANAGED):
        try:
            capsule = source.__dlpack__(max_version=(1, 1))
        except TypeError:  # the protocol's way to find a producer from before version 1
            capsule = source.__dlpack__()
        return _array_in(capsule)
    # The producer makes this queue's stream wait for its own, and all our work follows the queue.
    queue = discovery.get(f"cuda:{ordinal}").queue()
    stream: Stream | None = stream_of(queue)
    assert stream
    buffer = _borrowed(source.__dlpack__(stream=stream.handle))
    submit(queue, lambda _: None, [], [buffer])
    return buffer


def _array_in(capsule: Any) -> Array:
    """Uses up the capsule. For a tensor on CUDA, the array has the device's address."""
    tensor = _tensor_in(capsule)
    # A legacy capsule has no flag for read-only memory, so producers share none through one.
    is_writable = _is_valid(capsule, b"dltensor") or not _flags_of(tensor) & _READ_ONLY
    kind, code = tensor.device, tensor.code
    tensor.device = HOST if kind in (CUDA, _MANAGED) else kind
    tensor.code = _UNSIGNED if code in _NAMES else code
    try:
        array: Array = np.from_dlpack(_Capsule(capsule))
    finally:
        tensor.device, tensor.code = kind, code
    if is_writable and not array.flags.writeable:  # NumPy assumes the worst, and old ones always
        array = _array_at(array.ctypes.data, array.shape, array.strides, array.dtype, array.base)
    if code in _NAMES:
        import ml_dtypes

        array = array.view(getattr(ml_dtypes, _NAMES[code]))
    return array


def _array_at(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: DType,
    owner: object,
) -> Array:
    """A writable array that keeps the owner of its memory alive."""
    layout = {"version": 3, "shape": shape, "strides": strides, "data": (address, False)}
    layout["typestr"] = f"|V{dtype.itemsize}"
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=owner)).view(dtype)


def _borrowed(capsule: Any) -> Buffer:
    device = discovery.get(f"cuda:{_tensor_in(capsule).ordinal}")
    unread = _array_in(capsule)
    address, size, owner = address_of(unread), unread.nbytes, unread.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    shape, dtype, is_dense = unread.shape, unread.dtype, unread.flags.c_contiguous
    del unread  # a debugger that showed it would read the device's address
    if not is_dense:
        raise InvalidArgument("The tensor is a view with gaps. Make it contiguous first.")
    return Buffer(device, shape, dtype, backend_of(device).borrow(address, size, owner))
