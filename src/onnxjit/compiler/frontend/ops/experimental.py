"""The operators that ONNX has dropped from its own domain, and ONNX Runtime still runs there."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.ops.activation import softplus
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.ops.elementwise import identity
from onnxjit.compiler.frontend.ops.indexing import slice_
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch


def _floats(x: Tensor) -> Tensor:
    """Checks that the input holds floats, since ONNX has no schema left that would."""
    if x.dtype.kind != "f":
        raise TypeError(f"its input cannot be {x.dtype}")
    return x


@operator("Affine")
def affine(g: Builder, x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return _floats(x) * alpha + beta


@operator("Scale")
def scale_by(g: Builder, x: Tensor, scale: float = 1.0) -> Tensor:
    return _floats(x) * scale


@operator("ScaledTanh")
def scaled_tanh(g: Builder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return (_floats(x) * beta).map("tanh") * alpha


@operator("ParametricSoftplus")
def parametric_softplus(g: Builder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return softplus(g, _floats(x) * beta) * alpha


@operator("ImageScaler")
def image_scaler(g: Builder, x: Tensor, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    y = _floats(x) * scale
    return y + g.constant(bias, x.dtype).conform(x.shape[1:2]).along(1, x.rank) if bias else y


@operator("Crop", widens=False)
def crop(g: Builder, x: Tensor, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is the height and width that remain."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise TypeError("it needs a border of 4 sizes, and a scale of 2 or none")
    (left, top, right, bottom), (_, _, height, width) = border, x.shape
    rows, columns = extents(g, scale or (height - top - bottom, width - left - right))
    if not all(map(g.assume.non_negative, (height - top - rows, width - left - columns))):
        raise Mismatch(f"shape {g.assume.show(x.shape)} is too small for the crop")
    return x.slice(2, top, rows).slice(3, left, columns)


operator("DynamicSlice", widens=False)(slice_)

# ONNX Runtime saves these between the nodes of two providers. A plan has its own copies.
operator("MemcpyFromHost", "MemcpyToHost", widens=False)(identity)
