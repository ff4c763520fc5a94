"""Renders the instructions for memory and for threads as LLVM IR."""

from __future__ import annotations

import functools

from onnxjit.compiler.dtypes import BOOL, I32, I64, U8
from onnxjit.compiler.language.ir import Type, Value
from onnxjit.compiler.render.llvm_text import (
    LineWriter,
    type_name,
    type_suffix,
    vector_literal,
)


class MemoryWriter(LineWriter):
    # Memory

    def _op_advance(self, value: Value, pointer: Value, index: Value) -> str:
        element = _element(pointer.type)
        return self._let(f"getelementptr {element}, {self._typed(pointer)}, {self._typed(index)}")

    def _op_pointer(self, value: Value, x: Value) -> str:
        if x.type.pointer or x.op == "variable":
            return self._use(x)
        return self._let(f"inttoptr {self._typed(x)} to ptr")

    def _op_address(self, value: Value, pointer: Value) -> str:
        return self._let(f"ptrtoint {self._typed(pointer)} to i64")

    def _mask(self, lanes: int, count: Value | None) -> tuple[str, str]:
        """The mask of the first `count` lanes.

        The count is capped first, so that 32 bits can compare it.
        """
        mask, numbers = type_name(Type(BOOL, lanes)), Type(I32, lanes)
        if count is None:
            return mask, "splat (i1 1)"
        capped = self._intrinsic("i64", "umin.i64", ("i64", self._use(count)), ("i64", str(lanes)))
        limit = self._repeat(numbers, self._let(f"trunc i64 {capped} to i32"))
        return mask, self._let(
            f"icmp slt {type_name(numbers)} {vector_literal('i32', range(lanes))}, {limit}"
        )

    def _places(self, pointer: Value, offsets: Value | None) -> tuple[str, str, str]:
        """The type, name and intrinsic suffix of what a masked access goes through."""
        if offsets is None:
            return "ptr", self._use(pointer), "p0"
        lanes = offsets.lanes
        return f"<{lanes} x ptr>", self._op_advance(pointer, pointer, offsets), f"v{lanes}p0"

    def _read(
        self, value: Value, pointer: Value, offsets: Value | None, count: Value | None
    ) -> str:
        stored = _in_memory(value.type)
        kind, size = type_name(stored), stored.dtype.itemsize
        plain = f"load {kind}, {self._typed(pointer)}, align {size}"
        if offsets is None and count is None:
            loaded = self._let(plain)
        elif offsets and count is None and self._target.gathers_slowly:
            loaded, element = "poison", type_name(Type(stored.dtype))
            for lane in range(value.lanes):
                offset = self._let(f"extractelement {self._typed(offsets)}, i32 {lane}")
                at = self._let(f"getelementptr {element}, {self._typed(pointer)}, i64 {offset}")
                one = f"{element} {self._let(f'load {element}, ptr {at}, align {size}')}"
                loaded = self._let(f"insertelement {kind} {loaded}, {one}, i32 {lane}")
        else:
            type, places, suffix = self._places(pointer, offsets)
            name = f"masked.{value.op}.{type_suffix(stored)}.{suffix}"
            mask = self._mask(value.lanes, count)
            masked = functools.partial(
                self._intrinsic, kind, name, (type, places), mask, (kind, "zeroinitializer")
            )
            if count and not offsets and size < 4 and not self._target.has("avx512bw"):
                # Such a masked load goes lane by lane, and most masks are full.
                is_full = self._let(f"icmp sge {self._typed(count)}, {value.lanes}")
                loaded = self._either(is_full, kind, lambda: self._let(plain), masked)
            else:
                loaded = masked()
        if value.dtype != BOOL:
            return loaded
        return self._let(f"icmp ne {kind} {loaded}, zeroinitializer")

    def _op_load(self, value: Value, pointer: Value, count: Value | None = None) -> str:
        return self._read(value, pointer, None, count)

    def _op_gather(
        self, value: Value, pointer: Value, at: Value, count: Value | None = None
    ) -> str:
        return self._read(value, pointer, at, count)

    def _write(self, pointer: Value, x: Value, offsets: Value | None, count: Value | None) -> None:
        stored, content = _in_memory(x.type), self._use(x)
        kind = type_name(stored)
        if x.dtype == BOOL:
            content = self._let(f"zext {self._typed(x)} to {kind}")

        def plain() -> None:
            size = stored.dtype.itemsize
            self._lines.append(f"store {kind} {content}, {self._typed(pointer)}, align {size}")

        def masked() -> None:
            type, places, suffix = self._places(pointer, offsets)
            name = f"masked.{'scatter' if offsets else 'store'}.{type_suffix(stored)}.{suffix}"
            mask = self._mask(x.lanes, count)
            self._intrinsic("void", name, (kind, content), (type, places), mask)

        if offsets:
            masked()
        elif count:  # a masked store is slow even when its mask is full
            self._branch(self._let(f"icmp sge {self._typed(count)}, {x.lanes}"), plain, masked)
        else:
            plain()

    def _op_store(self, value: Value, pointer: Value, x: Value, count: Value | None = None) -> None:
        self._write(pointer, x, None, count)

    def _op_scatter(
        self, value: Value, pointer: Value, x: Value, at: Value, count: Value | None = None
    ) -> None:
        self._write(pointer, x, at, count)

    def _op_prefetch(self, value: Value, pointer: Value) -> None:
        to_second_level = (("i32", str(int(bool(value.detail)))), ("i32", "2"), ("i32", "1"))
        self._intrinsic("void", "prefetch.p0", ("ptr", self._use(pointer)), *to_second_level)

    # Threads

    def _op_atomic_load(self, value: Value, pointer: Value) -> str:
        return self._let(f"load atomic i64, {self._typed(pointer)} seq_cst, align 8")

    def _op_atomic_add(self, value: Value, pointer: Value, x: Value) -> str:
        return self._let(f"atomicrmw add {self._typed(pointer)}, {self._typed(x)} seq_cst")

    def _op_atomic_exchange(self, value: Value, pointer: Value, x: Value) -> str:
        return self._let(f"atomicrmw xchg {self._typed(pointer)}, {self._typed(x)} seq_cst")

    def _op_atomic_compare(self, value: Value, *arguments: Value) -> str:
        pair = self._let(f"cmpxchg {', '.join(map(self._typed, arguments))} seq_cst seq_cst")
        return self._let(f"extractvalue {{i64, i1}} {pair}, 0")

    def _op_pause(self, value: Value) -> None:
        if self._target.is_x86:
            self._intrinsic("void", "x86.sse2.pause")
        elif self._target.is_arm:
            self._intrinsic("void", "aarch64.isb", ("i32", "15"))

    def _op_get_float_mode(self, value: Value) -> str:
        if self._target.is_x86:
            self._intrinsic("void", "x86.sse.stmxcsr", ("ptr", "%mode"))
            return self._let(
                f"zext i32 {self._let('load i32, ptr %mode')} to {type_name(Type(I64))}"
            )
        return self._intrinsic("i64", "aarch64.get.fpcr") if self._target.is_arm else "0"

    def _op_set_float_mode(self, value: Value, mode: Value) -> None:
        if self._target.is_x86:
            narrow = self._let(f"trunc {self._typed(mode)} to i32")
            self._lines.append(f"store i32 {narrow}, ptr %mode")
            self._intrinsic("void", "x86.sse.ldmxcsr", ("ptr", "%mode"))
        elif self._target.is_arm:
            self._intrinsic("void", "aarch64.set.fpcr", ("i64", self._use(mode)))


@functools.cache
def _element(type: Type) -> str:
    """One lane of the type, or what it points at, as it lies in memory."""
    return type_name(_in_memory(Type(type.dtype)))


@functools.cache
def _in_memory(type: Type) -> Type:
    return Type(U8, type.lanes) if type.dtype == BOOL else type
