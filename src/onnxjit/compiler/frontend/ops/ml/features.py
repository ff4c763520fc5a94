"""The operators that scale, fill in, pick and join numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from onnxjit.compiler.dtypes import F32, F64
from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.ops.ml.scores import rows_of
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.graph.primitives import Constant
from onnxjit.plan import dims
from onnxjit.plan.records import DType


def _per_feature(x: Tensor, values: Sequence[float], dtype: DType) -> Tensor:
    """Constants that meet each row: one for all features, or one for each."""
    if len(values) != 1 and x.rank:
        features = x.shape[min(x.rank - 1, 1)]
        x.g.assume.require_equal(features, len(values), "its features and values")
    return x.g.constant(values[0] if len(values) == 1 else values, dtype)


@operator("ai.onnx.ml.Scaler")
def scaler(
    g: Builder, x: Tensor, offset: Sequence[float] = (), scale: Sequence[float] = ()
) -> Tensor:
    wide = x if x.dtype == F64 else x.cast(F32)
    shift, factor = (_per_feature(x, v, wide.dtype) for v in (offset or [0.0], scale or [1.0]))
    return ((wide - shift) * factor).cast(F32)


@operator("ai.onnx.ml.Imputer")
def imputer(
    g: Builder,
    x: Tensor,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    is_float = x.dtype.kind == "f"
    if not (values := imputed_value_floats if is_float else imputed_value_int64s):
        raise TypeError(f"it has no imputed values for {x.dtype}")
    replaced = replaced_value_float if is_float else replaced_value_int64
    missing = ~x.map("eq", x) if math.isnan(replaced) else x.map("eq", replaced)
    return g.where(missing, _per_feature(x, values, x.dtype), x)


@operator("ai.onnx.ml.Binarizer")
def binarizer(g: Builder, x: Tensor, threshold: float = 0.0) -> Tensor:
    return ((x if x.dtype.kind == "f" else x.cast(F64)) > threshold).cast(x.dtype)


@operator("ai.onnx.ml.Normalizer")
def normalizer(g: Builder, x: Tensor, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    """A row whose norm is 0 stays as it is. `MAX` is the greatest element, with its sign."""
    rows = rows_of(x).cast(F32)
    match norm:
        case "MAX":
            size = rows.reduce("max", [1])
        case "L1":
            size = rows.map("abs").reduce("add", [1])
        case "L2":
            size = (rows * rows).reduce("add", [1]).map("sqrt")
    return (rows / g.where(size.map("eq", 0), 1, size)).reshape(x.shape)


@operator("ai.onnx.ml.ArrayFeatureExtractor", widens=False)
def extract(g: Builder, x: Tensor, indices: Tensor) -> Tensor:
    if not x.rank:
        raise Mismatch("its input is a scalar")
    x, indices = x.with_rank(max(x.rank, 2)), indices.flat()
    source = indices.node.inputs[0] if indices.node.inputs else indices.node
    if isinstance(source.op, Constant) and (picked := g.ints(indices)):
        first, count = picked[0], len(picked)
        in_a_row = first >= 0 and picked == list(range(first, first + count))
        if in_a_row and g.assume.non_negative(x.shape[-1] - first - count):
            return x.slice(x.rank - 1, first, count)
    return x.take(indices, x.rank - 1)


@operator("ai.onnx.ml.FeatureVectorizer")
def join(g: Builder, *inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut or padded with zeros to its width."""
    if len(inputdimensions) != len(inputs) or min(inputdimensions) < 0:
        raise TypeError("its inputdimensions do not fit its inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        x = x.with_rank(max(x.rank, 2))
        parts.append(x.reshape((x.shape[0], dims.product(x.shape[1:]))).cast(F32).resized(1, width))
    return g.concat(parts, 1)
