"""The digest by which the library tells one model from another. It guards against mistakes, and is
not cryptographic. The exporter runs this same code."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I64, U64
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Native, Words, Writer

PIECE = 1 << 17
"""The most bytes that are asked for at once."""

_SAMPLES, _SAMPLE_BYTES = 32, 4096
_LANES = 8
_ODD = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93


def _mixed(total: Value, word: Value) -> Value:
    """It is one-to-one in each operand, so a change of a single word always shows."""
    x = total + word.bits(U64) * _ODD[0]
    return (x << 31 | x >> 33) * _ODD[1]


@Native
def _absorb(f: Writer, seed: Value, content: Chars, size: Value) -> Value:
    lanes = [f.var(seed.bits(U64) + n) for n in range(_LANES)]
    whole = size - size % (8 * _LANES)
    for at in f.range(0, whole, 8 * _LANES):
        for n, lane in enumerate(lanes):
            lane.set(_mixed(lane.get(), Words(content.at + at)[n]))
    total = f.var(size.bits(U64))
    for lane in lanes:
        total.set(_mixed(total.get(), lane.get()))
    for at in f.range(whole, size):
        total.set(_mixed(total.get(), content[at]))
    return total.get().bits(I64)


@Native
def digest(f: Writer, read: Value, source: Value, size: Value, is_sample: Value) -> Value:
    """`read(source, offset, count)` gives the address of those bytes. If that is null, the digest
    is 0. A sample has evenly spaced pages, with the first and the last, or all of a small file."""
    skips = is_sample.ne(0) & (size > 8 * _SAMPLES * _SAMPLE_BYTES)
    total = f.var(0)
    for n in f.range(0, skips.select(_SAMPLES, (size + (PIECE - 1)) // PIECE)):
        start = skips.select((size - _SAMPLE_BYTES) * n // (_SAMPLES - 1), n * PIECE)
        count = skips.select(_SAMPLE_BYTES, (size - start).min(PIECE))
        f.give(0, (content := f.call(read, source, start, count)).eq(0))
        total.set(_absorb(f, total.get(), content, count))
    return total.get()
