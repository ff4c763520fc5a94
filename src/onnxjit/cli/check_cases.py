"""Small models that between them reach every engine of a GPU, for `onnxjit devices --check`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from onnxjit.authoring.graph import Graph, GraphValue
from onnxjit.plan.records import Array


class CaseBuilder:
    """A graph with seeded weights, whose inputs have one open size."""

    def __init__(self, dtype: npt.DTypeLike) -> None:
        self.g, self.dtype = Graph(), np.dtype(dtype)
        self._random = np.random.default_rng(0)
        self._inputs: dict[str, Callable[[int], Array]] = {}

    def numbers(self, *shape: int) -> Array:
        if self.dtype.kind == "f":
            return self._random.standard_normal(shape, np.float32).astype(self.dtype)
        return self._random.integers(0, 128, shape).astype(self.dtype)

    def weight(self, terms: int, *shape: int) -> Array:
        """Weights that keep the size of a sum of so many terms."""
        values = self.numbers(*shape)
        return (values / terms**0.5).astype(self.dtype) if self.dtype.kind == "f" else values

    def input(self, *shape: int | str, below: int = 0) -> GraphValue:
        """An input of the case's type, or of indices `below` a number."""

        def made(size: int) -> Array:
            sizes = [size if isinstance(n, str) else n for n in shape]
            return self._random.integers(0, below, sizes) if below else self.numbers(*sizes)

        self._inputs[name := f"x{len(self._inputs)}"] = made
        return self.g.input(name, shape, np.int64 if below else self.dtype)

    def feed(self, size: int) -> dict[str, Array]:
        return {name: made(size) for name, made in self._inputs.items()}


def _matmul(b: CaseBuilder) -> Any:
    x, w = b.input("n", 256), b.weight(256, 256, 136)
    if b.dtype.kind != "f":
        return b.g.MatMulInteger(x, w)
    return b.g.Relu(b.g.MatMul(x, w) + b.input("n", 136))


def _ragged(b: CaseBuilder) -> Any:
    return b.g.MatMul(b.input("n", 45), b.input(45, 67))


def _one_row(b: CaseBuilder) -> Any:
    return b.g.MatMul(b.input(1, 300), b.weight(300, 300, 70))


def _conv(b: CaseBuilder) -> Any:
    x, w = b.input(1, 32, "n", 16), b.weight(288, 40, 32, 3, 3)
    return (b.g.Conv if b.dtype.kind == "f" else b.g.ConvInteger)(x, w, pads=[1] * 4)


def _attention(b: CaseBuilder) -> Any:
    q, k, v = (b.input(1, 2, "n", 32) for _ in range(3))
    scores = b.g.MatMul(q, b.g.Transpose(k, perm=[0, 1, 3, 2])) * np.array(0.25, b.dtype)
    return b.g.MatMul(b.g.Softmax(scores + b.input(1, 1, 1, "n")), v)


def _windows(b: CaseBuilder) -> Any:
    y = b.g.Conv(b.input(1, 24, "n", 17), b.weight(9, 24, 1, 3, 3), group=24, pads=[1] * 4)
    return b.g.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def _rows(b: CaseBuilder) -> Any:
    return b.g.Softmax(b.g.LayerNormalization(b.input(3, "n"), np.array([0.5], b.dtype)))


def _running_sum(b: CaseBuilder) -> Any:
    return b.g.CumSum(abs(b.input(2, "n")), 1)


def _top(b: CaseBuilder) -> Any:
    return b.g.TopK(b.input(2, "n"), [5])[1]


def _scatter(reduction: str, b: CaseBuilder) -> Any:
    indices, updates = b.input("n", 1, below=50), b.input("n", 8)
    return b.g.ScatterND(b.input(50, 8), indices, updates, reduction=reduction)


def _suppress(b: CaseBuilder) -> Any:
    return b.g.NonMaxSuppression(b.input(1, "n", 4), b.input(1, 2, "n"), [20], [0.4], [0.0])


class Case(NamedTuple):
    name: str
    build: Callable[[CaseBuilder], Any]
    sizes: Sequence[int]
    """The values of the open size. Together they take each tile, and a split."""
    dtype: str = "float32"
    rounding: str = ""
    """It is "tf32" or "half" if operands may be rounded."""

    @property
    def tolerance(self) -> float:
        """Of the relative L2 distance. Integers have to be equal."""
        return 1e-2 if self.rounding or self.dtype == "float16" else 2e-5


def cases(units: int) -> list[Case]:
    """The cases for a device with so many compute units."""
    rows, lines, keys = (9, 32 * units + 6, 128 * units + 3), (1, 5, 8 * units + 1), (7, 150)
    long = (7, 1000, 4000 * min(units, 32))
    forms = (
        ("float32", ""),
        ("float32", "tf32"),
        ("float32", "half"),
        ("float16", ""),
        ("uint8", ""),
    )
    return [
        *(Case("matmul", _matmul, rows, *form) for form in forms),
        *(Case("ragged matmul", _ragged, rows, x) for x in ("float32", "float16")),
        Case("one row", _one_row, (1,)),
        *(Case("convolution", _conv, lines, x) for x in ("float32", "float16", "uint8")),
        *(Case("attention", _attention, keys, *form) for form in forms[:-1]),
        Case("windows", _windows, lines),
        Case("norm and softmax", _rows, long),
        Case("running sum", _running_sum, long),
        Case("top 5", _top, long),
        *(Case(f"scatter, {x}", functools.partial(_scatter, x), (7, 700)) for x in ("none", "add")),
        Case("suppression", _suppress, (7, 700)),
    ]
