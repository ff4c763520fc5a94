"""What the float32 operands of a contraction may become, under each `precision`.

A contraction lists these formats, and its engine asks for the one that it multiplies fastest.
"""

from __future__ import annotations

import enum


class Format(enum.Enum):
    FITTING_HALF = enum.auto()
    """A 16-bit float that holds the operand exactly, for a GPU's tensor cores."""
    BFLOAT16_PAIR = enum.auto()
    """A high and a low bfloat16. Three products then give all but the last bits of a float32's."""
    WINOGRAD = enum.auto()
    """Winograd's transforms of a convolution's inputs and weights."""
    PAIRED = enum.auto()
    """Sums of an input and a weight, of which one product does the work of two."""
    INT8_BLOCKS = enum.auto()
    """Int8 with a scale for each block, where the model's own `accuracy_level` asks for that."""
    BFLOAT16 = enum.auto()
    """The nearest bfloat16."""
    INT16_BLOCKS = enum.auto()
    """Int16 with a scale for each block of a row or a column."""


FORMATS: dict[str, frozenset[Format]] = {
    "fma": frozenset(),
    "float32": frozenset(Format) - {Format.BFLOAT16, Format.INT16_BLOCKS},
    "half": frozenset(Format),
}
