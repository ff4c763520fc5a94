"""Linear classifiers and regressors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32, F64
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value
from onnxjit.compiler.frontend.ops.ml import scores as s
from onnxjit.compiler.frontend.registry import operator


def _affine(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Tensor:
    y = s.weighted(s.rows_of(x), coefficients, count)
    if intercepts and len(intercepts) != count:
        raise TypeError(f"it has {len(intercepts)} intercepts for {count} results")
    return y + x.g.constant(intercepts, x.dtype) if intercepts else y


@operator("ai.onnx.ml.LinearRegressor")
def regress(
    g: Builder,
    x: Tensor,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: s.Transform = "NONE",
    targets: int = 1,
) -> Tensor:
    y = _affine(x if x.dtype == F64 else x.cast(F32), coefficients, intercepts, targets)
    return s.regressed(y.cast(F32), post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def classify(
    g: Builder,
    x: Tensor,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: s.Transform = "NONE",
) -> tuple[Value, Tensor]:
    labels = s.labels_of(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(coefficients) // max(g.assume.fix(s.rows_of(x).shape[1]), 1)
    y = _affine(x.cast(F32), coefficients, intercepts, count)
    if len(labels) < max(count, 2) or (count == 1 and len(labels) > 2):
        raise TypeError(f"it has {len(labels)} labels for {count} rows of coefficients")
    if count > 1:
        return s.label_at(labels, s.best(y)), s.transformed(y, post_transform)
    both = s.both_classes(y.at(1, 0), post_transform, is_probability=post_transform != "LOGISTIC")
    return s.label_at(labels, y.at(1, 0) > 0), both
