"""Makes sums of products treat subnormal numbers as 0, which Intel's cores are very slow on.

The elementwise work in the same kernel runs in the caller's own mode, which the kernel restores.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from onnxjit.compiler.dtypes import F32, sum_type
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.problems import Access, Contraction, Stencil

FLOAT_MODE = "float_mode"
"""The builtin of a processor that has such a mode, and on which changing it is cheap."""

_FLUSH = 0x8040
"""The bits of x86's MXCSR that flush subnormal results and subnormal operands."""

_RAISED = 0x3F
"""The flags of exceptions. Raising one for the first time is slow, so they start out raised."""

_VANISHING = 2.0**-63
"""The square of a smaller float32 is subnormal."""

_SAMPLES = 4093


@contextmanager
def flushing(k: Code, wanted: bool = True, throughout: bool = False) -> Iterator[None]:
    """Flushes in the code that is written inside, but for `exact` parts unless `throughout`."""
    if not wanted or FLOAT_MODE not in k.builtins or k.float_modes:
        yield
        return
    own = k.machine("get_float_mode")
    k.machine("set_float_mode", flushed := own | _RAISED | _FLUSH)
    k.float_modes = flushed, flushed if throughout else own | _RAISED
    yield
    k.float_modes = None
    k.machine("set_float_mode", own)


@contextmanager
def exact(k: Code, wanted: bool = True) -> Iterator[None]:
    if not wanted or not (modes := k.float_modes) or modes[0] is modes[1]:
        yield
        return
    k.machine("set_float_mode", modes[1])
    k.float_modes = modes[1], modes[1]
    yield
    k.float_modes = modes
    k.machine("set_float_mode", modes[0])


def epilogue_is_exact(problem: Contraction | Stencil) -> bool:
    """Whether the elementwise work must keep subnormal numbers.

    A bias and a clamp count as part of the sum. So does all of it where training has let weights
    decay to almost nothing, since the activation would then be slow on every dead channel.
    """
    body = problem.body
    constant = all(x.buffer and x.buffer.constant is not None for x in body.read())
    plain = {"result", "literal", "load", "add", "sub", "min", "max"}
    if constant and all(step.op in plain for step in body.formula.steps):
        return False
    given = problem.b if isinstance(problem, Contraction) else problem.weights
    weights = given.memory.constant if isinstance(given, Access) else given
    if not isinstance(weights, np.ndarray) or sum_type(weights.dtype) != F32:
        return True
    sizes = np.abs(weights.flat[:: weights.size // _SAMPLES | 1].astype(F32))
    return not ((sizes > 0) & (sizes < _VANISHING)).any()
