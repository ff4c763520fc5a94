"""Functions as tables of 32 entries, which one permute of two AVX-512 registers looks up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.compiler.dtypes import F32, I32
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.language.shuffles import by_registers

_ENTRIES, _LANES = 32, 16


def has_tables(x: Value) -> bool:
    return x.dtype == F32 and "permute" in x.function.builtins


def _entry(table: Sequence[float], index: Value) -> Value:
    """The entries that the five lowest bits of each lane name."""
    k, lanes = index.function, index.lanes
    assert isinstance(k, Code)
    words = k.vector(np.array(table, F32).view(I32).tolist()).to(I32)
    if lanes % _LANES == 0:
        return by_registers(words.permute, _LANES, index.bits(I32)).bits(F32)
    # Any number of lanes must give the same bits.
    full = index.splat(_LANES) if lanes == 1 else index.shuffle([i % lanes for i in range(_LANES)])
    return _entry(table, full).shuffle(range(lanes))


def saturating(x: Value, function: Callable[[float], float], width: float, degree: int) -> Value:
    """An odd function that levels off at exactly 1, as polynomials around multiples of `width`,
    which is a power of two."""
    size, shifter = x.apply("abs").min((_ENTRIES - 1) * width), 1.5 * 2.0**23 * width
    shifted = size + shifter  # which leaves the nearest multiple in the low bits
    offset = size - (shifted - shifter)
    total, *lower = (_entry(table, shifted) for table in _fitted(function, width, degree))
    for coefficient in lower:
        total = total.fma(offset, coefficient)
    return total.apply("copysign", x)


@functools.cache
def _fitted(function: Callable[[float], float], width: float, degree: int) -> list[Sequence[float]]:
    """A table for each power, from the highest down.

    A piece is exact at its centre, which keeps the relative error small near 0. Its slope from
    there is interpolated at Chebyshev's nodes. The degree is even, so none of them is the centre.
    """
    nodes = np.cos((np.arange(degree) + 0.5) * np.pi / degree) * width / 2
    pieces = []
    for centre in np.arange(_ENTRIES - 1) * width:
        offsets = nodes if centre else nodes / 2 + width / 4
        slopes = [(function(centre + x) - function(centre)) / x for x in offsets]
        pieces.append([*np.linalg.solve(np.vander(offsets), slopes), function(centre)])
    return list(zip(*pieces, [0] * degree + [1], strict=True))
