"""Checks the arguments of `fused_conv`, and spells them as an ONNX model."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from onnxjit.compiler.dtypes import BF16, F16, F32, F64, I8, I32, U8
from onnxjit.devices import Buffer
from onnxjit.errors import InvalidArgument
from onnxjit.plan.records import Array, DType

FLOATS = (F32, F64, F16, BF16)
BYTES = (I8, U8)

_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...], dict[str, str]]] = {
    "identity": ("Identity", (), {}),
    "relu": ("Relu", (), {}),
    "relu6": ("Clip", (0, 6), {}),
    "leaky_relu": ("LeakyRelu", (), {}),
    "elu": ("Elu", (), {}),
    "sigmoid": ("Sigmoid", (), {}),
    "hard_sigmoid": ("HardSigmoid", (), {}),
    "tanh": ("Tanh", (), {}),
    "gelu": ("Gelu", (), {}),
    "gelu_tanh": ("Gelu", (), {"approximate": "tanh"}),
    "silu": ("Swish", (), {}),
    "swish": ("Swish", (), {}),
    "hard_swish": ("HardSwish", (), {}),
    "softplus": ("Softplus", (), {}),
    "mish": ("Mish", (), {}),
}
"""The ONNX operator of each activation, with its further inputs and its attributes."""

_OPSET = 24
_LARGEST = 1 << 31
_DEEPEST_INTEGER_SUM = _LARGEST // (255 * 128)


@dataclass(frozen=True)
class Layout:
    """A tensor's shape and type, and the order in which its axes lie in memory."""

    shape: tuple[int, ...]
    dtype: DType
    order: tuple[int, ...]

    @staticmethod
    def of(name: str, x: object, allowed: Sequence[DType]) -> Layout:
        if not isinstance(x, np.ndarray | Buffer):
            raise InvalidArgument(f"{name} must be a NumPy array, not {type(x).__name__}.")
        order = list(range(x.ndim))
        if isinstance(x, np.ndarray):
            moving = [axis for axis in order if x.shape[axis] > 1 and x.strides[axis]]
            ranked = iter(sorted(moving, key=lambda axis: -abs(x.strides[axis])))
            order = [next(ranked) if axis in moving else axis for axis in order]
        return Layout(x.shape, checked_type(name, x.dtype, allowed), tuple(order))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def back(self) -> tuple[int, ...]:
        """The transposition from memory's order to the user's."""
        return tuple(map(self.order.index, range(len(self.order))))


def checked_type(name: str, given: Any, allowed: Sequence[DType]) -> DType:
    try:
        dtype: DType | None = np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in allowed:
        listed = ", ".join(map(str, allowed))
        raise InvalidArgument(f"The type of {name} must be one of {listed}, not {given}.")
    return dtype


def _whole(name: str, given: Any, least: int) -> int:
    if not isinstance(given, numbers.Integral) or not least <= int(given) < _LARGEST:
        raise InvalidArgument(f"{name} must be a whole number from {least} up, not {given!r}.")
    return operator.index(given)


def _each(name: str, given: Any, count: int, what: str = "spatial dim") -> list[Any]:
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InvalidArgument(f"{name} must have one entry for each {what} ({count}): {given!r}.")
    return list(given)


@dataclass(frozen=True)
class ConvWindow:
    strides: list[int]
    dilations: list[int]
    pads: list[list[int]]
    groups: int

    @staticmethod
    def of(rank: int, stride: Any, padding: Any, dilation: Any, groups: Any) -> ConvWindow:
        sides = (_each("padding", x, 2, "side") for x in _each("padding", padding, rank))
        return ConvWindow(
            [_whole("stride", n, 1) for n in _each("stride", stride, rank)],
            [_whole("dilation", n, 1) for n in _each("dilation", dilation, rank)],
            [[_whole("padding", n, 0) for n in pair] for pair in sides],
            _whole("groups", groups, 1),
        )

    def result(self, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        if x[1] != w[1] * self.groups or w[0] % self.groups or 0 in w:
            raise InvalidArgument(
                f"w of shape {list(w)} does not fit the {x[1]} channels of x with groups="
                f"{self.groups}. It must be [filters, channels / groups, *window], with as many "
                "filters for each group."
            )
        axes = zip(x[2:], w[2:], self.strides, self.dilations, self.pads, strict=True)
        counts = [(n + sum(pad) - (taps - 1) * gap - 1) // s + 1 for n, taps, s, gap, pad in axes]
        if min(*counts, *x[2:]) < 1:
            raise InvalidArgument(
                f"x of shape {list(x)} is too small for a window of {list(w[2:])} with dilation "
                f"{self.dilations} and padding {self.pads}."
            )
        return x[0], w[0], *counts


@dataclass(frozen=True)
class ConvEpilogue:
    alpha: float
    alpha2: float
    activation: str

    def __post_init__(self) -> None:
        for name, number in (("alpha", self.alpha), ("alpha2", self.alpha2)):
            if not isinstance(number, numbers.Real):
                raise InvalidArgument(f"{name} must be a number, not {number!r}.")
        if not isinstance(self.activation, str) or self.activation not in _ACTIVATIONS:
            raise InvalidArgument(
                f"activation must be one of {list(_ACTIVATIONS)}, not {self.activation!r}."
            )


def unvectored(shape: Sequence[int], vector: int) -> tuple[int, ...]:
    return (shape[0], shape[1] * vector, *shape[2:-1]) if vector > 1 else tuple(shape)


def vectored(shape: Sequence[int], vector: int) -> tuple[int, ...]:
    return (shape[0], shape[1] // vector, *shape[2:], vector) if vector > 1 else tuple(shape)


class ConvModel:
    """Builds the ONNX model.

    Its inputs `x` and `z` and its output `y` are dense in their own order.
    """

    def __init__(self, vector: int) -> None:
        self._graph, self._vector = helper.make_graph([], "fused_conv", [], []), vector

    def _add(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        graph, names = self._graph, []
        for x in inputs:
            names.append(x if isinstance(x, str) else f"constant{len(graph.initializer)}")
            if not isinstance(x, str):
                graph.initializer.append(numpy_helper.from_array(x, names[-1]))
        name = f"{kind.lower()}{len(graph.node)}"
        graph.node.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _cast(self, x: str, dtype: DType) -> str:
        return self._add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _reshape(self, x: str, shape: Sequence[int]) -> str:
        return self._add("Reshape", x, np.array(shape, np.int64), allowzero=1)

    def _input(self, name: str, layout: Layout) -> str:
        code, last = helper.np_dtype_to_tensor_dtype(layout.dtype), len(layout.shape) - 1
        self._graph.input.append(helper.make_tensor_value_info(name, code, layout.stored_shape))
        x = self._add("Transpose", name, perm=layout.back)
        if self._vector == 1:
            return x
        x = self._add("Transpose", x, perm=[0, 1, last, *range(2, last)])
        return self._reshape(x, unvectored(layout.shape, self._vector))

    def _output(self, y: str, layout: Layout) -> None:
        if layout.dtype in BYTES:
            limits = np.iinfo(layout.dtype)
            y = self._add("Round", y)
            ends = (self._add("CastLike", np.array(n, F32), y) for n in (limits.min, limits.max))
            y = self._add("Clip", y, *ends)
        y = self._cast(y, layout.dtype)
        if self._vector > 1:
            batch, blocks, *spatial, vector = layout.shape
            y = self._reshape(y, (batch, blocks, vector, *spatial))
            y = self._add("Transpose", y, perm=[0, 1, *range(3, len(layout.shape)), 2])
        self._graph.node.append(helper.make_node("Transpose", [y], ["y"], "y", perm=layout.order))
        self._graph.output.add(name="y")

    def build(
        self,
        x: Layout,
        w: Array,
        bias: Array | None,
        z: Layout | None,
        y: Layout,
        window: ConvWindow,
        epilogue: ConvEpilogue,
        sums: DType,
    ) -> ModelProto:
        work, source = F64 if sums == F64 else F32, self._input("x", x)
        attributes = {
            "strides": window.strides,
            "dilations": window.dilations,
            "pads": [pair[side] for side in (0, 1) for pair in window.pads],
            "group": window.groups,
        }
        if x.dtype in FLOATS:
            total = self._add("Conv", self._cast(source, work), w.astype(work), **attributes)
        elif w[0].size > _DEEPEST_INTEGER_SUM:
            raise InvalidArgument(f"A sum of {w[0].size} products of bytes may not fit int32.")
        else:
            total = self._cast(self._add("ConvInteger", source, w, **attributes), work)
        with np.errstate(over="ignore"):
            total = self._add("Mul", total, np.array(epilogue.alpha, work))
            if z:
                residual = self._cast(self._input("z", z), work)
                scaled = self._add("Mul", residual, np.array(epilogue.alpha2, work))
                total = self._add("Add", total, scaled)
            if bias is not None:
                total = self._add("Add", total, bias.astype(work).reshape(-1, *[1] * (w.ndim - 2)))
        kind, more, own = _ACTIVATIONS[epilogue.activation]
        self._output(self._add(kind, total, *(np.array(n, work) for n in more), **own), y)
        return helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", _OPSET)])


def sum_type(x: DType, w: DType, least: Any) -> DType:
    """The type of the sums: the narrowest that engines have, and no narrower than `least`."""
    usual = I32 if x in BYTES else F64 if F64 in (x, w) else F32
    allowed = [F32, F64, *[F16] * (x == w == F16)] if usual == F32 else [usual]
    return F64 if least is not None and checked_type("accumulate", least, allowed) == F64 else usual
