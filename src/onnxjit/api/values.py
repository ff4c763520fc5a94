"""`OrtValue`: a tensor on the host or on a device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit import devices
from onnxjit.api import refusals
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.device import backend_of, hand_out, memory_of, queue_on, submit_write
from onnxjit.errors import InvalidArgument, InvalidCall, WrongType, also, also_raising
from onnxjit.plan.records import Array, DType

if TYPE_CHECKING:
    from onnxjit.api.memory_info import OrtMemoryInfo

_lent: weakref.WeakValueDictionary[tuple[str, int], devices.Buffer] = weakref.WeakValueDictionary()
"""The buffers whose `data_ptr` was asked for. No other handle can be known to be valid."""

_SUB_BYTE = ("int2", "int4", "float4_", "float6_")


def device_named(device_type: str, device_id: int) -> devices.Device | None:
    """The device of that type and index, or None for the host."""
    if not isinstance(device_type, str):
        raise WrongType(f"device_type must be a name such as 'cpu' or 'cuda', not {device_type!r}.")
    kind = device_type.lower()
    if kind == "cpu":
        return None
    kind = "cuda" if kind == "gpu" else kind
    with also_raising(RuntimeError):
        return devices.get(kind if ":" in kind else f"{kind}:{device_id}")


def dtype_of(element_type: Any) -> DType:
    """The NumPy type for a NumPy type or for ONNX's number of an element type."""
    try:
        if isinstance(element_type, int):
            from onnx.helper import tensor_dtype_to_np_dtype

            return tensor_dtype_to_np_dtype(element_type)
        if element_type is not None:
            dtype: DType = np.dtype(element_type)
            return dtype
    except (TypeError, KeyError):
        pass
    raise InvalidCall(f"{element_type!r} is no element type.")


def is_sub_byte(dtype: DType) -> bool:
    """ONNX Runtime packs several such elements into a byte. In NumPy each has its own."""
    return dtype.name.removeprefix("u").startswith(_SUB_BYTE)


def unwrapped(given: Any) -> Any:
    """The array or buffer of an `OrtValue`. Anything else stays as it is."""
    return given._data if isinstance(given, OrtValue) else given


def buffer_at(
    device: devices.Device, handle: int, shape: tuple[int, ...], dtype: DType
) -> devices.Buffer:
    """The buffer at a device address: that of a living `OrtValue`, or another library's memory."""
    buffer = _lent.get((device.name, handle))
    if buffer and (buffer.shape, buffer.dtype) == (shape, dtype):
        return buffer
    if buffer and not memory_of(buffer).shared:
        raise InvalidArgument(f"That buffer_ptr holds {describe(buffer)}.")
    size = math.prod(shape) * dtype.itemsize
    return devices.Buffer(device, shape, dtype, backend_of(device).borrow(handle, size, buffer))


class OrtValue:
    """Wraps a NumPy array or an `onnxjit.devices.Buffer`, without a copy."""

    def __init__(self, data: Any) -> None:
        self._data = data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A value that shares the array's memory on the CPU. Another device gets a copy."""
        array, device = _array(numpy_obj), device_named(device_type, device_id)
        return cls(device.upload(array) if device else array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Reads the array's memory as another type of the same size, such as uint16 as bfloat16.

        Elements of less than a byte lie packed at the start of the array, and are copied.
        """
        array, dtype = _array(data), dtype_of(onnx_element_type)
        if array.itemsize != dtype.itemsize or dtype.hasobject or array.dtype.hasobject:
            raise InvalidCall(f"An array of {array.dtype} cannot hold elements of {dtype}.")
        if not is_sub_byte(dtype) or array.dtype == dtype:
            return cls(array.view(dtype))
        from onnx import TensorProto, helper, numpy_helper

        code = helper.np_dtype_to_tensor_dtype(dtype)
        packed = TensorProto(data_type=code, dims=array.shape, raw_data=array.tobytes())
        return cls(numpy_helper.to_array(packed))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """A tensor of zeros. `memory_info` names the device in place of the other arguments."""
        if memory_info is not None:
            from onnxjit.api.memory_info import OrtMemoryInfo

            if not isinstance(memory_info, OrtMemoryInfo):
                raise WrongType(f"memory_info must be an OrtMemoryInfo, not {memory_info!r}.")
            device_type = "cuda" if memory_info.name == "Cuda" else "cpu"
            device_id = memory_info.device_id
        device = device_named(device_type, device_id)
        with also_raising(RuntimeError, TypeError):
            zeros = (device or devices.get("cpu")).zeros(shape, dtype_of(element_type))
        return cls(zeros if device else zeros.numpy())

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a tensor on the CPU or on CUDA, or that of its capsule."""
        from onnxjit.api.memory import dlpack

        try:
            return cls(dlpack.take(data))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            kind = WrongType if isinstance(error, TypeError) else InvalidCall
            raise kind(f"Cannot take this tensor through DLPack: {error}") from error

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if isinstance(data := self._tensor(), np.ndarray):
            return np.array(data, dtype, copy=copy)
        if copy is False:
            raise InvalidArgument(f"This value is on {data.device.name}, so NumPy needs a copy.")
        return np.asarray(data.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        from onnxjit.api.memory import dlpack

        return dlpack.export(self._tensor(), **options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> Any:
        from onnxjit.api.memory import dlpack

        data = self._tensor()
        return data.__dlpack_device__() if isinstance(data, np.ndarray) else dlpack.device_of(data)

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list)

    def is_sparse_tensor(self) -> bool:
        """Every tensor in onnxjit is dense."""
        return False

    as_sparse_tensor = refusals.refusing("sparse tensors", refusals.NO_SPARSE_TENSORS)
    ort_value_from_sparse_tensor = as_sparse_tensor

    def _get_c_value(self) -> OrtValue:
        """ONNX Runtime wraps a native value, which programs reach for. Here the two are one."""
        return self

    _ortvalue = property(_get_c_value)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    def buffer(self) -> devices.Buffer:
        """The value's memory on the device, for queues and kernels of your own."""
        if not isinstance(self._data, devices.Buffer):
            raise InvalidArgument("This value is on the host, and has no buffer. Use numpy().")
        return self._data

    def numpy(self) -> Any:
        """The array itself on the CPU, and a copy from another device."""
        return self._data.numpy() if isinstance(self._data, devices.Buffer) else self._data

    def update_inplace(self, np_arr: Array | OrtValue | None = None, *, data: Any = None) -> None:
        """Copies in a tensor of the same type and shape, or a flat array of as many elements.

        `data` is ONNX Runtime's newer name for the argument.
        """
        own, new = self._tensor(), unwrapped(data if np_arr is None else np_arr)
        if not isinstance(new, np.ndarray | devices.Buffer):
            raise WrongType(f"The new contents must be an array of {describe(own)}.")
        flat = [math.prod(own.shape)]
        if isinstance(new, np.ndarray) and _squeezed(new) in (_squeezed(own), flat):
            new = new.reshape(own.shape)
        if not alike(new, own):
            raise InvalidCall(f"The new contents must be {describe(own)}, not {describe(new)}.")
        assign(own, new)

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray | devices.Buffer)

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return np_dtype_to_tensor_dtype(self._tensor().dtype)

    def data_type(self) -> str:
        """The value's type in ONNX's notation, such as `tensor(float)`."""
        from onnx import TensorProto

        return f"tensor({TensorProto.DataType.Name(self.element_type()).lower()})"

    def device_name(self) -> str:
        """`"cpu"`, `"cuda"`, `"opencl"` or `"webgpu"`."""
        on_device = isinstance(self._data, devices.Buffer)
        return str(self._data.device.name.partition(":")[0]) if on_device else "cpu"

    def data_ptr(self) -> int:
        """An address on the CPU and on CUDA, a `cl_mem` on OpenCL, and a mere number on WebGPU.

        A strided view has no single address, so the value holds a dense copy of it from then on.
        """
        if isinstance(data := self._tensor(), np.ndarray):
            if not data.flags.c_contiguous:
                self._data = data = data.copy(order="C")
            return address_of(data)
        _lent[data.device.name, memory_of(data).handle] = data
        hand_out(data)
        return memory_of(data).handle

    def _tensor(self) -> Array | devices.Buffer:
        return tensor_in(self._data)


def tensor_in(data: Any) -> Array | devices.Buffer:
    """The contents of an `OrtValue`, which must be a tensor."""
    if not isinstance(data, np.ndarray | devices.Buffer):
        raise InvalidCall(f"This value is no tensor, but {type(data)}.")
    return data


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each value into its counterpart, between any devices, and waits for the copies."""
    if len(src) != len(dst) or not all(isinstance(x, OrtValue) for x in (*src, *dst)):
        raise InvalidCall("copy_tensors takes two lists of OrtValues, of the same length.")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def _array(given: Any) -> Array:
    if isinstance(given, OrtValue):
        return np.asarray(given)
    if not isinstance(given, np.ndarray):
        raise also(WrongType, RuntimeError)(f"Expected a NumPy array, not {type(given)}.")
    if given.dtype.kind in "mM" or given.dtype.names:
        raise InvalidCall(f"ONNX has no element type for {given.dtype}.")
    return given


def _squeezed(tensor: Array | devices.Buffer) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def describe(tensor: Array | devices.Buffer) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def alike(a: Array | devices.Buffer, b: Array | devices.Buffer) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def await_borrowers(tensors: Iterable[object]) -> None:
    """Waits for the devices of shared buffers, since other libraries use streams that we cannot
    see."""
    buffers = (x for x in tensors if isinstance(x, devices.Buffer))
    for backend in {backend_of(x.device) for x in buffers if memory_of(x).shared}:
        backend.synchronize()


def assign(target: Array | devices.Buffer, source: Array | devices.Buffer) -> None:
    """Copies one tensor into another of the same shape and type, and waits for the copy."""
    if not isinstance(target, np.ndarray) or not isinstance(source, np.ndarray):
        await_borrowers([target, source])
    if isinstance(target, np.ndarray):
        if not target.flags.writeable:
            raise InvalidArgument("Cannot write to an array that is read-only.")
        target[...] = source if isinstance(source, np.ndarray) else source.numpy()
    elif isinstance(source, np.ndarray):
        submit_write(queue_on(target.device), target, np.asarray(source, order="C")).wait()
    else:
        queue_on(target.device).copy(source, target).wait()
