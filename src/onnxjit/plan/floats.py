"""Float arithmetic for sizes such as `floor(height * 0.3)`, rounded as the model's types round.

Dims are integers, so a float is held as the bits of its float64. An operation's name is that of
its NumPy function and of the type that it computes in, as in `multiply float32`.

The compiler and the bytecode must get the same bits, or a plan would fail the guards that it was
compiled for. So both compute in float64, with the same C library, and round that to the type.
"""

from __future__ import annotations

import math
import struct

import numpy as np

from onnxjit.system import host

LARGEST = 1 << 40
"""No size exceeds this, which lets a slice that ends at 2**63 - 1 be simplified."""

COMPARISONS = ("less", "less_equal", "equal")

BUILT_IN = (
    *("from_int", "to_int", "positive", "negative", "minimum", "maximum"),
    *("add", "subtract", "multiply", "divide", *COMPARISONS),
)
"""The operations that the interpreter has. All others are functions of C's math library."""


def c_name(function: str) -> str:
    return {"power": "pow", "absolute": "fabs"}.get(function, function)


def encode(value: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits


def decode(bits: int) -> float:
    value: float = struct.unpack("d", struct.pack("q", bits))[0]
    return value


def result_range(name: str) -> tuple[int, int]:
    function = name.split()[0]
    if function in COMPARISONS:
        return 0, 1
    return (-LARGEST, LARGEST) if function == "to_int" else (-(1 << 63), 1 << 63)


def apply(name: str, *operands: int) -> int:
    """Besides NumPy's functions there are `from_int` and `to_int`, which saturates at `LARGEST`.

    `positive` converts between float types. A comparison gives 0 or 1.
    """
    function, type_name = name.split()
    dtype = np.dtype(type_name).type
    with np.errstate(all="ignore"):
        if function == "from_int":
            return encode(dtype(float(operands[0])))
        values = [float(dtype(decode(bits))) for bits in operands]
        if function == "to_int":
            (value,) = values
            return LARGEST if math.isnan(value) else int(min(max(value, -LARGEST), LARGEST))
        if function in BUILT_IN:
            result = getattr(np, function)(*values)
        else:
            result = host.math_function(c_name(function))(values[0], values[-1])
        return int(result) if function in COMPARISONS else encode(dtype(result))
