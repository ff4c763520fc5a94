"""Random numbers: a hash of the element's position, the run's number and a key.

So they are the same on every device and at any thread count. They are not ONNX Runtime's numbers.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import BOOL, F32, F64, I32, I64, U64
from onnxjit.compiler.frontend.builder import Builder, Operand, Tensor
from onnxjit.compiler.frontend.loading.model import element_type
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.graph.node import Node, Origin
from onnxjit.compiler.graph.primitives import Input, Scan
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import ENTROPY, DType

Draw: TypeAlias = Callable[..., Tensor]

_GOLDEN = 0x9E3779B97F4A7C15


def _mixed(z: Tensor) -> Tensor:
    """The finalizer of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = z.map("xor", z.map("shr", shift)) * factor
    return z.map("xor", z.map("shr", 31))


def _bits(g: Builder, shape: Shape, seed: float | None) -> Tensor:
    if g.in_loop:
        raise Unsupported("every round would draw the same numbers")
    g.entropy = g.entropy or Node.of(Input((2,), U64, (), ENTROPY), (), Origin())
    run, key = (Tensor(g, g.entropy).at(0, i) for i in (0, 1))
    if seed is None:
        key = key + zlib.crc32(g.path.encode())
    else:
        key = g.constant(np.float64(seed).view(U64))
    start = _mixed(_mixed(key + _GOLDEN) + run * _GOLDEN)
    for counter in g.counters:
        start = _mixed(start + g.tensor(counter + 1, U64) * _GOLDEN)
    return _mixed(g.positions(dims.product(shape)).cast(U64) * _GOLDEN + start).reshape(shape)


def _fraction(bits: Tensor, dtype: DType, skip: int = 0) -> Tensor:
    """A uniform random number in [0, 1), with as many bits as the type holds exactly."""
    count = {F64: 53, F32: 24}.get(dtype, 11 if dtype.kind == "f" else 8)
    kept = bits.map("shl", skip).map("shr", 64 - count)
    return (kept.cast(I64).cast(F64) if dtype == F64 else kept.cast(I32).cast(F32)) * 2.0**-count


def _like(x: Tensor, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)


def _uniform(bits: Tensor, dtype: DType, low: float = 0.0, high: float = 1.0) -> Tensor:
    return (_fraction(bits, dtype) * (high - low) + low).cast(dtype)


def _normal(bits: Tensor, dtype: DType, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    radius = ((1 - _fraction(bits, F32)).map("log") * -2).map("sqrt")
    angle = _fraction(bits, F32, skip=24) * math.tau
    return (radius * angle.map("cos") * scale + mean).cast(dtype)


def _of_shape(draw: Draw, g: Builder, shape: Shape, dtype: int = 1, **attributes: Any) -> Tensor:
    bits = _bits(g, extents(g, shape), attributes.pop("seed", None))
    return draw(bits, element_type(dtype), **attributes)


def _of_like(draw: Draw, g: Builder, x: Tensor, **attributes: Any) -> Tensor:
    bits = _bits(g, x.shape, attributes.pop("seed", None))
    return draw(bits, _like(x, attributes.pop("dtype", None)), **attributes)


for _name, _draw in (("RandomUniform", _uniform), ("RandomNormal", _normal)):
    operator(_name)(partial(_of_shape, _draw))
    operator(f"{_name}Like", widens=False)(partial(_of_like, _draw))


@operator("Bernoulli", widens=False)
def bernoulli(g: Builder, x: Tensor, dtype: int | None = None, seed: float | None = None) -> Tensor:
    chance = x.widen()
    return (_uniform(_bits(g, x.shape, seed), chance.dtype) < chance).cast(_like(x, dtype))


@operator("Multinomial")
def multinomial(
    g: Builder, x: Tensor, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    batch, classes = x.shape
    sums = g.emit(Scan(1), (x - x.reduce("max", [1])).map("exp")).insert(1)
    total, shape = sums.slice(2, classes - 1, 1), (batch, *extents(g, [sample_size]), 1)
    passed = (sums <= _uniform(_bits(g, shape, seed), x.dtype) * total) & (sums < total)
    return passed.cast(I32).fold("add", 2).cast(element_type(dtype))


@operator("Dropout", widens=False)
def dropout(
    g: Builder,
    x: Tensor,
    ratio: Operand | None = None,
    training_mode: Tensor | None = None,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if not training_mode or not np.any(g.array(training_mode)):
        return x, g.full(x.shape, 1, BOOL if g.opset >= 10 else x.dtype)
    dropped = g.tensor(0.5 if ratio is None else ratio, F32).cast(F32).scalar()
    kept, wide = _uniform(_bits(g, x.shape, seed), F32) >= dropped, x.widen()
    return g.where(kept, wide / (1 - dropped).cast(wide.dtype), 0).cast(x.dtype), kept
