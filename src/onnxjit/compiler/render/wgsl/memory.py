"""Spells loads and stores with the accessors of `devices/webgpu/views.py`, which move 32-bit words.

A read outside an array is harmless in WGSL, so a partial vector is read whole and then masked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxjit.compiler.dtypes import U32
from onnxjit.compiler.render.wgsl.numbers import as_word, from_word
from onnxjit.plan.records import DType


class Pointer(NamedTuple):
    """A place in memory. Which array it lies in is known when the kernel is rendered."""

    array: str
    """An operand's number, or the name of an array in the work-group's memory."""
    offset: str
    """The expression for its bytes from the array's start."""

    def call(self, accessor: str, further: int = 0, *operands: str) -> str:
        place = f"{self.offset} + {further}u" if further else self.offset
        return f"{accessor}_{self.array}({', '.join([place, *operands])})"


def load(
    at: Pointer, dtype: DType, lanes: int, is_aligned: bool, let: Callable[[str], str]
) -> list[str]:
    """Consecutive elements. `let` gives a name to an expression."""
    each, size = dtype.itemsize, dtype.itemsize * lanes
    if is_aligned and size % 16 == 0:
        vectors = [let(at.call("load4", start)) for start in range(0, size, 16)]
        words = [f"{vector}.{part}" for vector in vectors for part in "xyzw"]
    else:
        words = [let(at.call("load", start)) for start in range(0, size, 4)]
    if each == 8:
        return [f"vec2({low}, {high})" for low, high in zip(words[::2], words[1::2], strict=True)]
    if each < 4 and not (is_aligned and size % 4 == 0):
        shift = let(f"({at.offset} & 3u) * 8u")
        if is_aligned or lanes == 1:
            words = [f"({words[0]} >> {shift})"]
        else:  # the vector may reach into one more word
            pairs = zip(words, [*words[1:], let(at.call("load", size - 1))], strict=True)
            words = [let(f"ulong_shr(vec2({low}, {high}), {shift}).x") for low, high in pairs]
    places = (divmod(start, 4) for start in range(0, size, each))
    return [from_word(dtype, f"({words[i]} >> {8 * n}u)" if n else words[i]) for i, n in places]


def store(at: Pointer, dtype: DType, lanes: Sequence[str], is_aligned: bool) -> str:
    """The statements that write consecutive elements."""
    each, size = dtype.itemsize, dtype.itemsize * len(lanes)
    if each >= 4:
        words = [f"{x}.{half}" for x in lanes for half in "xy"] if each == 8 else lanes
        return _store_words(
            at, [as_word(U32 if each == 8 else dtype, x) for x in words], is_aligned
        )
    mask, count = f"{(1 << 8 * each) - 1}u", 4 // each
    parts = [f"({as_word(dtype, x)} & {mask})" for x in lanes]
    singly = " ".join(f"{at.call('merge', i * each, x, mask)};" for i, x in enumerate(parts))
    if size % 4:
        return singly
    shifted = [f"({x} << {8 * each * (i % count)}u)" for i, x in enumerate(parts)]
    words = [" | ".join(shifted[i : i + count]) for i in range(0, len(parts), count)]
    whole = _store_words(at, words, is_aligned)
    return whole if is_aligned else f"if ({at.offset} & 3u) == 0u {{ {whole} }} else {{ {singly} }}"


def _store_words(at: Pointer, words: Sequence[str], is_aligned: bool) -> str:
    if is_aligned and len(words) % 4 == 0:
        vectors = [f"vec4({', '.join(words[i : i + 4])})" for i in range(0, len(words), 4)]
        return " ".join(f"{at.call('store4', 16 * i, x)};" for i, x in enumerate(vectors))
    return " ".join(f"{at.call('store', 4 * i, x)};" for i, x in enumerate(words))
