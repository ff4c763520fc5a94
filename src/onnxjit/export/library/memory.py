"""`OrtMemoryInfo` and `OrtAllocator`. There is one allocator, which takes from the C heap."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I64, U64
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.export.library.entries import ENTRIES, does_nothing, entry, getter
from onnxjit.export.library.language import (
    Chars,
    Field,
    Int,
    Ints,
    Native,
    Record,
    Words,
    Writer,
    number,
)
from onnxjit.export.library.messages import allocated, no_memory, refuse
from onnxjit.export.library.state import area, locked, state

ALIGNMENT = 64
MOST_BYTES = 1 << 46

_LEAST_RECYCLED, _MOST_SPARE = 1 << 17, 256 << 20
_CPU, _GPU = 0, 1
_ALLOCATOR_VERSION = 18
"""The first with `Reserve`. Later ones have functions for statistics and for streams."""


class MemoryInfo(Record):
    name = Field(Chars)
    allocator_type = Field(number)
    device = Field(number)
    memory_type = Field(number)
    device_type = Field(number)


class Allocator(Record):
    """Its layout is part of the API, and callers may bring their own."""

    version = Field(number)
    allocate = Field(number)
    free = Field(number)
    info = Field(number)
    reserve = Field(number)

    def take(self, size: Index) -> Value:
        """Without the memory, the function returns a status."""
        start = self.f.call(self.allocate, self.at, self.f.const(size).max(1))
        self.f.give(no_memory(self.f), start.eq(0))
        return start

    def give_back(self, start: Value) -> None:
        self.f.call(self.free, self.at, start)


def cpu_memory(f: Writer) -> MemoryInfo:
    return MemoryInfo(area(f, "memory_info").at)


def own_allocator(f: Writer) -> Allocator:
    return Allocator(area(f, "allocator").at)


def set_up(f: Writer) -> None:
    cpu_memory(f).name, own = "Cpu", own_allocator(f)
    own.version, own.free, own.info = _ALLOCATOR_VERSION, _free, _info
    own.allocate = own.reserve = _allocate


def aligned(address: Value) -> Value:
    return address + (ALIGNMENT - 1) & -ALIGNMENT


def require_cpu(info: MemoryInfo) -> None:
    refuse(info.device_type.ne(_CPU), "An exported library has no memory on ", info.name, ".")


@Native
def _allocate(f: Writer, allocator: Value, size: Value) -> Value:
    """The word before the result has the address to free."""
    f.give(0, size.bits(U64) > MOST_BYTES)
    f.give(0, (whole := f.c("malloc", size + (8 + ALIGNMENT))).eq(0))
    (start := Words(aligned(whole + 8)))[-1] = whole
    return start.at


@Native
def _free(f: Writer, allocator: Value, start: Words) -> None:
    with f.when(start.exists):
        f.c("free", start[-1])


@Native
def _info(f: Writer, allocator: Value) -> MemoryInfo:
    return cpu_memory(f)


class _Block(Record):
    """The memory of a tensor follows it."""

    room = Field(number)
    next = Field(number)


@Native
def drop_spares(f: Writer, size: Value) -> None:
    """Frees spare blocks of at least so many bytes. The caller holds the state's lock."""
    own = state(f)
    kept = own.spare_bytes - size
    with f.loop():
        f.break_if((first := _Block(own.spares)).is_null | (own.spare_bytes <= kept))
        own.spares, own.spare_bytes = first.next, own.spare_bytes - first.room
        f.c("free", first)


@Native
def take_block(f: Writer, size: Value) -> Value:
    """Memory for a tensor, or null. The C heap would have a run fault a large one's pages in anew.

    That gets room to grow, as a cache of keys and values does from run to run.
    """
    own, found, is_large = state(f), f.var(0), size >= _LEAST_RECYCLED
    with f.when(is_large), locked(own):
        link = f.var(own.place_of("spares").at)
        with f.loop():
            found.set(Words(link.get())[0])
            f.break_if((spare := _Block(found.get())).is_null)
            with f.when(fits := (size <= spare.room) & (spare.room <= 2 * size)):
                Words(link.get())[0], own.spare_bytes = spare.next, own.spare_bytes - spare.room
            f.break_if(fits)
            link.set(spare.place_of("next").at)
        with f.when(found.get().eq(0)):
            drop_spares(f, size)
    f.give(_Block(found.get()).end, found.get().ne(0))
    room = (is_large & (size < _MOST_SPARE)).select(size + size // 4, size)
    f.give(0, (block := _Block(f.c("malloc", room + 8 * _Block.WORDS))).is_null)
    block.room = room
    return block.end


@Native
def give_block(f: Writer, start: Value) -> None:
    own, block = state(f), _Block(start)[-1]
    unwanted = f.var(block.at)
    with f.when(block.room >= _LEAST_RECYCLED), locked(own):
        total = own.spare_bytes + block.room
        with f.when((own.sessions > 0) & (total <= _MOST_SPARE)):
            block.next, own.spares, own.spare_bytes = own.spares, block, total
            unwanted.set(0)
    f.c("free", unwanted.get())


@Native
def give_text(f: Writer, text: Chars, allocator: Allocator, out: Words) -> None:
    """Gives the caller a copy from its allocator."""
    out[0] = f.c("strcpy", allocator.take(f.c("strlen", text) + 1), text)


@entry("CreateMemoryInfo")
def _create_memory_info(
    f: Writer, name: Chars, allocator_type: Int, device: Int, memory_type: Int, out: Words
) -> None:
    """Clients describe a GPU's memory whether they use it or not."""
    out[0] = info = MemoryInfo(allocated(f, f.c("strlen", name) + (8 * MemoryInfo.WORDS + 1)))
    info.name, info.allocator_type = f.c("strcpy", info.end, name), allocator_type
    info.device, info.memory_type = device, memory_type
    is_on_host = f.same_text(name, "Cpu") | f.c("strstr", name, "Pinned").ne(0)
    info.device_type = is_on_host.select(_CPU, _GPU)


@entry("CreateCpuMemoryInfo")
def _create_cpu_memory_info(f: Writer, allocator_type: Int, memory_type: Int, out: Words) -> Value:
    return _create_memory_info(f, "Cpu", allocator_type, 0, memory_type, out)


@entry("CompareMemoryInfo")
def _compare_memory_info(f: Writer, a: MemoryInfo, b: MemoryInfo, out: Ints) -> None:
    same = a.allocator_type.eq(b.allocator_type) & a.memory_type.eq(b.memory_type)
    out[0] = (same & a.device.eq(b.device) & f.same_text(a.name, b.name)).select(0, -1)


getter("MemoryInfoGetName", MemoryInfo, "name")
getter("MemoryInfoGetId", MemoryInfo, "device", Ints)
getter("MemoryInfoGetMemType", MemoryInfo, "memory_type", Ints)
getter("MemoryInfoGetType", MemoryInfo, "allocator_type", Ints)
getter("MemoryInfoGetDeviceType", MemoryInfo, "device_type", Ints)


@entry("GetAllocatorWithDefaultOptions")
def _get_allocator(f: Writer, out: Words) -> None:
    out[0] = own_allocator(f)


@entry("CreateAllocator", "GetSharedAllocator")
def _create_allocator(f: Writer, owner: Value, info: MemoryInfo, out: Words) -> None:
    require_cpu(info)
    out[0] = own_allocator(f)


ENTRIES["ReleaseAllocator"] = does_nothing


@entry("AllocatorAlloc")
def _allocator_alloc(f: Writer, allocator: Allocator, size: Value, out: Words) -> None:
    out[0] = allocator.take(size.bits(U64).min(MOST_BYTES + 1).bits(I64))


@entry("AllocatorFree")
def _allocator_free(f: Writer, allocator: Allocator, start: Value) -> None:
    allocator.give_back(start)


@entry("AllocatorGetInfo")
def _allocator_get_info(f: Writer, allocator: Allocator, out: Words) -> None:
    out[0] = f.call(allocator.info, allocator.at)


@entry(
    *("ReleaseMemoryInfo", "ReleaseTypeInfo", "ReleaseTensorTypeAndShapeInfo", "ReleaseEnv"),
    *("ReleaseThreadingOptions", "ReleaseArenaCfg", "ReleasePrepackedWeightsContainer"),
)
def _release(f: Writer, handle: Value) -> None:
    f.c("free", handle)
