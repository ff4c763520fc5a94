"""`OrtValue`, which is always a tensor of numbers, and the descriptions of types and shapes."""

from __future__ import annotations

import onnx

from onnxjit.compiler.dtypes import F64, I64, U64
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.entries import constant, entry, getter
from onnxjit.export.library.language import (
    Chars,
    Field,
    Int,
    Ints,
    Native,
    Pointer,
    Record,
    Words,
    Writer,
    number,
    writer_of,
)
from onnxjit.export.library.memory import (
    ALIGNMENT,
    MOST_BYTES,
    Allocator,
    MemoryInfo,
    aligned,
    cpu_memory,
    give_block,
    own_allocator,
    require_cpu,
    take_block,
)
from onnxjit.export.library.messages import Error, Sizes, allocated, no_memory, refuse
from onnxjit.export.library.records import NONE

TYPES = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code)
    for code in range(onnx.TensorProto.FLOAT, onnx.TensorProto.UINT4)
    if code != onnx.TensorProto.STRING
}
"""The element types by their codes. Later ones have less than a byte, which the C API packs."""

_TENSOR = 1
_MOST_RANK = 64
_NAME_BYTES = 16


class Tensor(Record):
    """Its sizes follow it, and then its elements, unless those lie in another's memory."""

    type = Field(number)
    rank = Field(number)
    data = Field(number)
    size = Field(number)
    """The count of its bytes."""
    references = Field(number)
    owner = Field(Allocator)
    """The allocator that gets the elements back, if any."""

    @property
    def sizes(self) -> Words:
        return Words(self.end)

    @property
    def shape(self) -> Sizes:
        return Sizes(self.rank, self.sizes)

    def retained(self) -> Tensor:
        self.place_of("references").place().atomic("add", 1)
        return self

    def has(self, type: Value, shape: Sizes) -> Value:
        return self.type.eq(type) & _has_shape(self.f, self, *shape).ne(0)

    def overlaps(self, other: Tensor) -> Value:
        return self.data.max(other.data) < (self.data + self.size).min(other.data + other.size)


def type_name(type: Value) -> Chars:
    names = (onnx.TensorProto.DataType.Name(code).lower() for code in range(max(TYPES) + 1))
    table = b"".join(name.encode().ljust(_NAME_BYTES, b"\0") for name in names)
    return Chars(writer_of(type).constant(table) + type * _NAME_BYTES)


@Native
def _has_shape(f: Writer, tensor: Tensor, rank: Value, sizes: Words) -> int:
    f.give(0, tensor.rank.ne(rank))
    for axis in f.range(0, rank):
        f.give(0, tensor.sizes[axis].ne(sizes[axis]))
    return 1


@Native
def bytes_of(f: Writer, item_bytes: Value, rank: Value, sizes: Words) -> Value:
    """It is more than `MOST_BYTES` if a size is negative or the product does not fit."""
    total = f.var(item_bytes.to(F64))
    for axis in f.range(0, rank):
        f.give(MOST_BYTES + 1, sizes[axis] < 0)
        total.set((total.get() * sizes[axis].to(F64)).min(MOST_BYTES + 1))
    return total.get().to(I64)


@Native
def new_tensor(
    f: Writer, type: Value, rank: Value, sizes: Words, size: Value, data: Value
) -> Tensor:
    """A tensor, or null. Without `data` it has room of its own."""
    f.give(0, size > MOST_BYTES)
    room = 8 * (Tensor.WORDS + rank) + data.eq(0).select(size + ALIGNMENT, 0)
    f.give(0, (tensor := Tensor(take_block(f, room))).is_null)
    tensor.type, tensor.rank, tensor.size, tensor.references, tensor.owner = type, rank, size, 1, 0
    for axis in f.range(0, rank):
        tensor.sizes[axis] = sizes[axis]
    tensor.data = data.eq(0).select(aligned((tensor.sizes + rank).at), data)
    return tensor


@Native
def copy_of(f: Writer, tensor: Tensor) -> Tensor:
    copy = Tensor(new_tensor(f, tensor.type, tensor.rank, tensor.sizes, tensor.size, 0))
    with f.when(copy.exists):
        f.c("memmove", copy.data, tensor.data, tensor.size)
    return copy


@entry("ReleaseValue")
def release_tensor(f: Writer, tensor: Tensor) -> None:
    with f.when(tensor.place_of("references").place().atomic("add", -1).eq(1)):
        with f.when(tensor.owner.exists):
            tensor.owner.give_back(tensor.data)
        give_block(f, tensor)


@Native
def _measure(f: Writer, type: Value, rank: Value, sizes: Words, out: Words) -> None:
    """Checks what a caller says of a tensor, and gives its bytes."""
    table = bytes(TYPES[x].itemsize if x in TYPES else 0 for x in range(max(TYPES) + 2))
    item_bytes = Chars(f.constant(table))[type.bits(U64).min(len(table) - 1).bits(I64)]
    refuse(
        item_bytes.eq(0),
        *("An exported library has no tensors of element type ", type),
        ". It takes no strings, and no numbers of less than a byte.",
        code=Error.NOT_IMPLEMENTED,
    )
    refuse(rank.bits(U64) > _MOST_RANK, f"A tensor has at most {_MOST_RANK} axes.")
    refuse(sizes.is_null & (rank > 0), "The tensor's shape is null.")
    out[0] = bytes_of(f, item_bytes, rank, sizes)
    refuse(out[0] > MOST_BYTES, "A tensor cannot have the shape ", Sizes(rank, sizes), ".")


@Native
def _wrap(
    f: Writer, data: Value, given: Value, sizes: Words, rank: Value, type: Value, out: Words
) -> None:
    f.check(_measure(f, type, rank, sizes, size := f.local(1)))
    refuse(
        (given.bits(U64) < size[0].bits(U64)) | data.eq(0) & (size[0] > 0),
        *("A tensor of ", type_name(type), " with the shape ", Sizes(rank, sizes), " needs "),
        *(size[0], " bytes, but its memory has ", data.eq(0).select(0, given), "."),
    )
    out[0] = new_tensor(f, type, rank, sizes, size[0], data)
    f.give(no_memory(f), out[0].eq(0))


@entry("CreateTensorWithDataAsOrtValue")
def _create_with_data(
    f: Writer,
    info: MemoryInfo,
    data: Value,
    size: Value,
    sizes: Value,
    rank: Value,
    type: Int,
    out: Words,
) -> Value:
    require_cpu(info)
    return _wrap(f, data, size, sizes, rank, type, out)


@entry("CreateTensorWithDataAndDeleterAsOrtValue")
def _create_with_deleter(
    f: Writer,
    deleter: Allocator,
    data: Pointer,
    size: Value,
    sizes: Value,
    rank: Value,
    type: Int,
    out: Words,
) -> None:
    f.check(_wrap(f, data, size, sizes, rank, type, out))
    Tensor(out[0]).owner = deleter


@entry("CreateTensorAsOrtValue")
def _create(
    f: Writer, allocator: Allocator, sizes: Value, rank: Value, type: Int, out: Words
) -> Value:
    f.check(_measure(f, type, rank, sizes, size := f.local(1)))
    with f.when(allocator.at.eq(own_allocator(f).at)):
        out[0] = new_tensor(f, type, rank, sizes, size[0], 0)
        f.leave(out[0].eq(0).select(no_memory(f).at, 0))
    data = allocator.take(size[0])
    status = _create_with_deleter(f, allocator, data, size[0], sizes, rank, type, out)
    with f.when(status.ne(0)):
        allocator.give_back(data)
    return status


getter("GetTensorMutableData", Tensor, "data")
getter("GetTensorData", Tensor, "data")
getter("GetTensorSizeInBytes", Tensor, "size")
constant("IsTensor", True, Ints)
constant("HasValue", True, Ints)
constant("IsSparseTensor", False, Ints)
constant("GetValueType", _TENSOR, Ints)


@entry("GetTensorMemoryInfo")
def _get_memory_info(f: Writer, tensor: Tensor, out: Words) -> None:
    out[0] = cpu_memory(f)


@entry("GetTensorElementTypeAndShapeDataReference")
def _get_references(f: Writer, tensor: Tensor, type: Ints, sizes: Words, rank: Words) -> None:
    type[0], sizes[0], rank[0] = tensor.type, tensor.sizes, tensor.rank


@entry("TensorAt")
def _tensor_at(f: Writer, tensor: Tensor, given: Value, count: Value, out: Words) -> None:
    location = Words(given)
    refuse(
        count.ne(tensor.rank) | location.is_null & (count > 0),
        "TensorAt takes an index for each axis.",
    )
    start, stride = f.var(tensor.data), f.var(tensor.size)
    for axis in f.range(0, count):
        refuse(
            location[axis].bits(U64) >= tensor.sizes[axis].bits(U64),
            *(Sizes(count, location), " is outside a tensor of shape ", tensor.shape, "."),
        )
        stride.set(stride.get() // tensor.sizes[axis])
        start.set(start.get() + location[axis] * stride.get())
    out[0] = start.get()


# Types and shapes


class TypeInfo(Record):
    """Both `OrtTypeInfo` and `OrtTensorTypeAndShapeInfo`. Its sizes and their names follow it."""

    type = Field(number)
    rank = Field(number)
    has_shape = Field(number)

    @property
    def sizes(self) -> Words:
        return Words(self.end)

    @property
    def names(self) -> Words:
        return self.sizes + self.rank


@Native
def give_type_info(f: Writer, type: Value, rank: Value, sizes: Words, out: Words) -> None:
    out[0] = info = TypeInfo(allocated(f, 8 * (TypeInfo.WORDS + 2 * rank.max(0))))
    info.type, info.rank, info.has_shape = type, rank.max(0), rank.ne(NONE)
    for axis in f.range(0, rank):
        info.sizes[axis], info.names[axis] = sizes[axis], ""


@entry("GetTensorTypeAndShape", "GetTypeInfo")
def _get_type_info(f: Writer, tensor: Tensor, out: Words) -> Value:
    return give_type_info(f, tensor.type, tensor.rank, tensor.sizes, out)


getter("CastTypeInfoToTensorInfo", TypeInfo, "at")
getter("GetTensorElementType", TypeInfo, "type", Ints)
getter("GetDimensionsCount", TypeInfo, "rank")
constant("GetOnnxTypeFromTypeInfo", _TENSOR, Ints)
for _kind in ("Map", "Sequence", "Optional"):
    constant(f"CastTypeInfoTo{_kind}TypeInfo", 0)


@entry("GetDenotationFromTypeInfo")
def _get_denotation(f: Writer, info: TypeInfo, text: Words, length: Words) -> None:
    text[0], length[0] = "", 0


@entry("TensorTypeAndShape_HasShape")
def _has_a_shape(f: Writer, info: TypeInfo) -> Value:
    return info.has_shape


def _give_words(info: TypeInfo, words: Words, out: Value, room: Value) -> None:
    count = room.bits(U64).min(info.rank.bits(U64)).bits(I64)
    refuse(out.eq(0) & (count > 0), "The array for the dimensions is null.")
    for axis in info.f.range(0, count):
        Words(out)[axis] = words[axis]


@entry("GetDimensions")
def _get_dimensions(f: Writer, info: TypeInfo, out: Value, room: Value) -> None:
    _give_words(info, info.sizes, out, room)


@entry("GetSymbolicDimensions")
def _get_symbolic_dimensions(f: Writer, info: TypeInfo, out: Value, room: Value) -> None:
    _give_words(info, info.names, out, room)


@entry("GetTensorShapeElementCount")
def _get_element_count(f: Writer, info: TypeInfo, out: Words) -> None:
    count = bytes_of(f, 1, info.rank, info.sizes)
    out[0] = (count > MOST_BYTES).select(NONE, count)
