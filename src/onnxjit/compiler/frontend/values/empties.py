"""Lets a count that depends on data, or the length of a cache, be 0 without a variant, for as long
as operators only move elements, or work on each element or each row alone."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import NodeProto

from onnxjit.compiler.frontend.builder import Tensor, Value

_MOVING = """Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity Range
Reshape Scatter ScatterElements ScatterND Shape Size Slice Split Squeeze Tile Transpose Unsqueeze"""
_ELEMENTWISE = """Abs Add And Cast CastLike Ceil Clip Div Equal Exp Floor Greater GreaterOrEqual
Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sqrt Sub Sum Tanh
Where Xor"""
_SEQUENCES = """ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt
SequenceConstruct SequenceErase SequenceInsert SequenceLength"""
_BY_ROWS = """DynamicQuantizeLinear Elu Erf Gelu Gemm HardSigmoid HardSwish LeakyRelu MatMul
MatMulInteger Mish Selu Softplus Swish com.microsoft.BiasGelu com.microsoft.DynamicQuantizeMatMul
com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.MatMulIntegerToFloat
com.microsoft.MatMulNBits com.microsoft.QuickGelu"""

BROADCASTING = frozenset(_ELEMENTWISE.split()) - {"CastLike", "Clip"} | {"Identity"}
"""Operators whose result has the rank of their highest operand."""

_TAKE_EMPTY_SIZES = frozenset(f"{_MOVING} {_ELEMENTWISE} {_SEQUENCES}".split())
"""Operators whose primitives are the same whether a size is 0 or not."""

_TAKE_NO_ROWS = frozenset(_BY_ROWS.split())
"""Operators for which that holds of their first operand's rows, such as an expert's tokens."""


def takes_empty_sizes(name: str, node: NodeProto, operands: Mapping[str, Value]) -> bool:
    """Whether one lowering of a node of that operator also serves operands with a size of 0."""
    if name not in _TAKE_NO_ROWS:
        return name in _TAKE_EMPTY_SIZES
    if any(x.name == "transA" and x.i for x in node.attribute):
        return False
    for position, x in enumerate(operands[given] for given in node.input if given):
        if not isinstance(x, Tensor):
            return False
        if any(map(x.g.assume.may_be_empty, x.shape if position else x.shape[-1:])):
            return False
    return True


def guard_empty_sizes(x: Tensor) -> Tensor:
    """Guards each size that may be 0, so that it is either a plain 0 or at least 1."""
    assume = x.g.assume
    if not any(map(assume.may_be_empty, x.shape)):
        return x
    return x.conform(tuple(map(assume.extent, x.shape)))
