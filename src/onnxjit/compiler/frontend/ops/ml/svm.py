"""Support vector machines, with libsvm's estimate of probabilities."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value, numbers
from onnxjit.compiler.frontend.control.flow import Round, truth, while_loop
from onnxjit.compiler.frontend.control.repeat import repeat
from onnxjit.compiler.frontend.ops.activation import sigmoid
from onnxjit.compiler.frontend.ops.linear import matmul
from onnxjit.compiler.frontend.ops.ml import scores as s
from onnxjit.compiler.frontend.registry import operator
from onnxjit.plan.dims import Dim

Kernel: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
_MOST_CLASSES = 1024
_MOST_SWEEPS = 100
_LEAST_PROBABILITY = 1e-7


def _kernel(x: Tensor, vectors: Tensor, kind: Kernel, parameters: Sequence[float]) -> Tensor:
    """The kernel of each row with each support vector."""
    g, (gamma, offset, degree) = x.g, (*parameters, 0.0, 0.0, 0.0)[:3]
    if kind == "RBF":  # from differences, since an expanded square cancels
        columns = x.conform((x.shape[0], vectors.shape[1])).insert(1)
        differences = columns - vectors
        squares = (differences * differences).fold("add", 2)
        return (squares * -gamma).map("exp")
    products = matmul(g, x, vectors.transpose(1, 0))
    if kind == "POLY":
        return (products * gamma + offset).map("pow", degree)
    return (products * gamma + offset).map("tanh") if kind == "SIGMOID" else products


@operator("ai.onnx.ml.SVMRegressor")
def regress(
    g: Builder,
    x: Tensor,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    """ONNX Runtime applies no `post_transform` here."""
    x = s.rows_of(x).cast(F32)
    if n_supports > 0:
        vectors = s.matrix(g, support_vectors, n_supports, "support_vectors")
        x = _kernel(x, vectors, kernel_type, kernel_params)
        coefficients = coefficients[:n_supports]
    y = s.weighted(x, coefficients, 1) + rho[0]
    return g.where(y > 0, g.constant(1, F32), -1) if one_class else y


def _pair_weights(coefficients: Sequence[float], counts: Sequence[int]) -> np.ndarray:
    """The weight of each support vector in the decision between each pair of classes."""
    classes, ends = len(counts), np.cumsum([0, *counts])
    if min(counts) < 0 or len(coefficients) < (classes - 1) * ends[-1]:
        raise TypeError("its coefficients do not fit its vectors_per_class")
    given = np.reshape(coefficients[: (classes - 1) * ends[-1]], (classes - 1, -1))
    weights = np.zeros((ends[-1], classes * (classes - 1) // 2), F32)
    for pair, (i, j) in enumerate(itertools.combinations(range(classes), 2)):
        for own, row in ((i, j - 1), (j, i)):
            weights[ends[own] : ends[own + 1], pair] = given[row, ends[own] : ends[own + 1]]
    return weights


def _as_square(above: Tensor, below: Tensor, classes: int) -> Tensor:
    """Spreads values of `[pairs, rows]` over `[classes, classes, rows]`, with a diagonal of 0."""
    g, pairs = above.g, np.zeros((classes, classes), I64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    i, j = (g.positions(classes, axis, 3) for axis in (0, 1))
    upper, lower = (x.take(g.constant(pairs + pairs.T), 0) for x in (above, below))
    return g.where(i < j, upper, g.where(i > j, lower, 0))


def _coupled(wins: Tensor) -> Tensor:
    """The probabilities `[classes, rows]` that best fit those of each class against each other.

    This is the second method of Wu, Lin and Weng. libsvm stops it early, so only the same steps
    give the same result. A row that has converged stays as it is.
    """
    g, (count, _, rows) = wins.g, wins.shape
    classes = g.assume.fix(count)
    losses = wins.transpose(1, 0, 2)
    diagonal = g.positions(classes, 0, 3).map("eq", g.positions(classes, 1, 3))
    own = (losses * losses).reduce("add", [1])
    q = g.where(diagonal, own, -losses * wins)

    def update(now: list[Tensor], items: list[Tensor]) -> list[Tensor]:
        (p, qp, pqp), (line, q_own, index) = now, items
        qp_own = qp.take(index, 0)
        step = (pqp - qp_own) / q_own
        scale = 1.0 / (step + 1.0)
        p = g.where(g.positions(classes, 0, 2).map("eq", index), p + step, p)
        pqp = pqp + step * (step * q_own + qp_own * 2.0)
        return [p * scale, (qp + step * line) * scale, pqp * scale * scale]

    def sweep(_: Dim, states: Sequence[Value]) -> Round:
        (p,) = numbers(*states)
        qp = (q * p).fold("add", 1)
        pqp = (p * qp).reduce("add", [0])
        is_open = (qp - pqp).map("abs").reduce("max", [0]) >= 0.005 / classes
        better, *_rest = repeat(g, [p, qp, pqp], [q, own, g.positions(classes)], update)
        return Round(truth(g, is_open.reduce("max", [1])), [g.where(is_open, better, p)], [])

    uniform = g.full((classes, rows), 1 / classes, F32)
    return numbers(*while_loop(g, _MOST_SWEEPS, 1, [uniform], sweep))[0]


@operator("ai.onnx.ml.SVMClassifier")
def classify(
    g: Builder,
    x: Tensor,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: Kernel = "LINEAR",
    post_transform: s.Transform = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Value, Tensor]:
    labels, x = s.labels_of(classlabels_ints, classlabels_strings), s.rows_of(x).cast(F32)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not sum(vectors_per_class):
        y = s.weighted(x, coefficients, classes) + rho[0]
        index = s.best(y)
        if classes == 2:
            top = y.fold("max", 1)
            index = g.where(top >= 0.5 if min(coefficients) >= 0 else top > 0, 1, index)
        return s.label_at(labels, index), s.regressed(y, post_transform)
    if not 1 < classes == len(vectors_per_class) <= _MOST_CLASSES:
        raise TypeError(f"it needs vectors_per_class for each of 2 to {_MOST_CLASSES} classes")
    if len(rho) < pairs or (prob_a and min(len(prob_a), len(prob_b)) < pairs):
        raise TypeError(f"its rho, prob_a or prob_b do not cover its {pairs} pairs of classes")
    weights = g.constant(_pair_weights(coefficients, vectors_per_class))
    vectors = s.matrix(g, support_vectors, sum(vectors_per_class), "support_vectors")
    kernels = _kernel(x, vectors, kernel_type, kernel_params)
    y = matmul(g, kernels, weights) + g.constant(rho[:pairs], F32)
    first_wins = (y > 0).cast(F32).transpose(1, 0)
    votes = _as_square(first_wins, 1.0 - first_wins, classes).fold("add", 1)
    label = s.label_at(labels, s.best(votes.transpose(1, 0)))
    if prob_a and y.shape[0] != 0:
        slope, offset = (g.constant(values[:pairs], F32) for values in (prob_a, prob_b))
        chance = sigmoid(g, -(y * slope + offset)).clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        chance = chance.transpose(1, 0)
        y = _coupled(_as_square(chance, 1.0 - chance, classes)).transpose(1, 0)
    elif prob_a:
        y = g.full((0, classes), 0, F32)
    elif classes == 2:
        is_probability = post_transform not in ("NONE", "LOGISTIC")
        return label, s.both_classes(y.at(1, 0), post_transform, is_probability)
    return label, s.transformed(y, post_transform)
