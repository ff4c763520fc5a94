"""What the classical models share: their rows of features, their labels and their transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value
from onnxjit.compiler.frontend.ops.activation import sigmoid
from onnxjit.compiler.frontend.ops.linear import matmul
from onnxjit.compiler.frontend.ops.strings import decoded
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.frontend.values.lookup import look_up
from onnxjit.compiler.frontend.values.strings import Strings

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
"""The values of `post_transform`, in the order in which TreeEnsemble numbers them."""
_FEW_COLUMNS = 8
"""Up to this many, each column is a value of its own, so that vectors run along the rows."""


def rows_of(x: Tensor) -> Tensor:
    """The input as a matrix. A vector is one row."""
    if x.rank not in (1, 2):
        raise Mismatch(f"it takes a matrix or a vector, not shape {x.g.assume.show(x.shape)}")
    return x.with_rank(2)


def weighted(x: Tensor, coefficients: Sequence[float], count: int) -> Tensor:
    """The product of each row with each of `count` rows of coefficients."""
    weights = matrix(x.g, coefficients, count, "coefficients")
    return matmul(x.g, x, weights.cast(x.dtype).transpose(1, 0))


def matrix(g: Builder, values: Sequence[float], rows: int, name: str) -> Tensor:
    if rows < 1 or not values or len(values) % rows:
        raise TypeError(f"its {len(values)} {name} do not make {rows} rows")
    return g.constant(np.reshape(values, (rows, -1)), F32)


def labels_of(integers: Sequence[int], strings: Sequence[bytes]) -> list[Any]:
    if bool(integers) == bool(strings):
        raise TypeError("it needs either integers or strings as the labels of its classes")
    return list(integers) or decoded(strings)


def label_at(labels: Sequence[Any], index: Tensor) -> Value:
    if isinstance(labels[0], str):
        return Strings.among(labels, index)
    if list(labels) == list(range(len(labels))):
        return index.cast(I64)
    return look_up(index.cast(I64), range(len(labels)), np.array(labels, I64), labels[0])


def _columns(x: Tensor) -> list[Tensor] | None:
    if isinstance(count := x.shape[1], int) and count <= _FEW_COLUMNS:
        return [x.at(1, column) for column in range(count)]
    return None


def best(scores: Tensor) -> Tensor:
    """The first column of each row that has its highest score, or 0 if a NaN comes first."""
    g = scores.g
    if columns := _columns(scores):
        top, index = columns[0], g.full(columns[0].shape, 0, I64)
        for number, column in enumerate(columns[1:], 1):
            top, index = g.where(column > top, column, top), g.where(column > top, number, index)
        return index
    count = g.tensor(scores.shape[1], I64)
    is_top = scores.map("eq", scores.reduce("max", [1]))
    places = g.where(is_top, g.positions(scores.shape[1]), count)
    return places.reduce("min", [1]).map("rem", count).drop([1])


def _probit(p: Tensor) -> Tensor:
    """The inverse of the normal distribution by Winitzki's formula, which ONNX Runtime uses."""
    x, a = p * 2.0 - 1.0, 0.147
    log = ((1.0 - x) * (x + 1.0)).map("log")
    middle = log * 0.5 + 2 / (math.pi * a)
    size = ((middle * middle - log / a).map("sqrt") - middle).map("sqrt") * math.sqrt(2)
    return p.g.where(x < 0, -size, size)


def _softmax(scores: Tensor, skips_zeros: bool) -> Tensor:
    g, columns = scores.g, _columns(scores)
    parts = columns or [scores]

    def folded(name: str, values: Sequence[Tensor]) -> Tensor:
        total = functools.reduce(functools.partial(g.map, name), values)
        return total if columns else total.reduce(name, [1])

    top = folded("max", parts)
    powers = [(x - top).map("exp_nonpositive") for x in parts]
    if skips_zeros:
        pairs = zip(parts, powers, strict=True)
        powers = [g.where(x.map("abs") > 1e-7, power, 0) for x, power in pairs]
    total = folded("add", powers)
    return g.stack([x / total for x in powers], 1) if columns else powers[0] / total


def transformed(scores: Tensor, name: Transform) -> Tensor:
    """Applies a `post_transform` to each row of scores."""
    match name:
        case "NONE":
            return scores
        case "LOGISTIC":
            return sigmoid(scores.g, scores)
        case "PROBIT":
            return _probit(scores)
        case "SOFTMAX" | "SOFTMAX_ZERO":
            return _softmax(scores, skips_zeros=name == "SOFTMAX_ZERO")


def regressed(values: Tensor, name: Transform) -> Tensor:
    """Applies a regressor's `post_transform`. A single target takes none but the probit."""
    result = transformed(values, name)
    return result if values.shape[1] != 1 or name == "PROBIT" else values


def both_classes(score: Tensor, name: str, is_probability: bool) -> Tensor:
    """The scores of two classes, from the one `[rows]` that the second has."""
    if name == "LOGISTIC" and not is_probability:
        return score.g.stack([sigmoid(score.g, x) for x in (-score, score)], 1)
    both = score.g.stack([1.0 - score if is_probability else -score, score], 1)
    return _probit(both) if name == "PROBIT" else both
