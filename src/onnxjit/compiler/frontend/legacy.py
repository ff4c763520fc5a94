"""Upgrades the old forms of operators to those that the lowerings take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from onnx import TensorProto

from onnxjit.compiler.dtypes import BOOL, F32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axis
from onnxjit.compiler.frontend.signals import Mismatch


class NodeCall(NamedTuple):
    operator: str
    inputs: list[Any]
    attributes: dict[str, Any]


Upgrade = Callable[[Builder, NodeCall], NodeCall]

_EARLY = {"LayerNormalization": 17, "MeanVarianceNormalization": 9, "ThresholdedRelu": 10}
"""The operators that ONNX Runtime has in every opset, and the one in which ONNX has them."""

_UNUSED = {"consumed_inputs", "output_sequence"}
"""Attributes from before opset 7 that change no result."""

_UNUSED_IN = {"Gemm": "broadcast", "BatchNormalization": "is_test"}
"""The same for one operator. As from opset 7, the outputs of BatchNormalization tell its mode:
exporters left `is_test` out for inference."""

_UPGRADES: dict[str, tuple[int, Upgrade]] = {}


def is_early(operator: str, opset: int) -> bool:
    """Whether ONNX Runtime has the operator in an opset in which ONNX has no schema for it."""
    return opset < _EARLY.get(operator, 0)


def upgraded(g: Builder, call: NodeCall) -> NodeCall:
    """The call that means the same to a lowering. It may use up the attributes of the old one."""
    if g.opset < 7:
        for name in (*_UNUSED, _UNUSED_IN.get(call.operator, "")):
            call.attributes.pop(name, None)
    until, upgrade = _UPGRADES.get(call.operator, (0, None))
    if upgrade is None or g.opset >= until:
        return call
    if None in call.inputs[:1]:
        raise TypeError("its input 0 has no name")
    return upgrade(g, call._replace(inputs=list(filter(None, call.inputs))))


def _before(opset: int, *operators: str) -> Callable[[Upgrade], Upgrade]:
    def register(upgrade: Upgrade) -> Upgrade:
        _UPGRADES.update(dict.fromkeys(operators, (opset, upgrade)))
        return upgrade

    return register


@_before(7, "Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
def _broadcast(g: Builder, call: NodeCall) -> NodeCall:
    """`axis` is where the second operand's axes start among the first's."""
    (a, b), axis = call.inputs, call.attributes.get("axis")
    if call.attributes.get("broadcast") and axis is not None and b.rank:
        start = normal_axis(axis, a.rank)
        if start + b.rank > a.rank:
            raise Mismatch(f"rank {b.rank} does not fit into rank {a.rank} from axis {axis}")
        b = b.along(start, a.rank)
    return NodeCall(call.operator, [a, b], {})


@_before(7, "PRelu")
def _prelu(g: Builder, call: NodeCall) -> NodeCall:
    """A vector of slopes has one for each channel."""
    x, slope = call.inputs
    return call._replace(inputs=[x, slope.along(1, x.rank) if slope.rank == 1 < x.rank else slope])


@_before(7, "Dropout")
def _dropout(g: Builder, call: NodeCall) -> NodeCall:
    """Exporters left `is_test` out for inference, so only a 0 that is spelled out trains."""
    trains = not call.attributes.get("is_test", 1)
    ratio = g.constant(call.attributes.get("ratio", 0.5), F32)
    return NodeCall(call.operator, [*call.inputs, ratio, g.constant(trains, BOOL)], {})


@_before(6, "Cast")
def _cast(g: Builder, call: NodeCall) -> NodeCall:
    if (name := call.attributes["to"].upper()) not in TensorProto.DataType.keys():  # noqa: SIM118
        raise TypeError(f"the type {name!r} is unknown")
    return call._replace(attributes={"to": TensorProto.DataType.Value(name)})


@_before(6, "Tile")
def _tile(g: Builder, call: NodeCall) -> NodeCall:
    """Upgrades the first version of Tile, which repeats along one axis."""
    if len(call.inputs) == 2:  # early exporters wrote the later form
        return call
    x, count, axis = call.inputs
    (chosen,) = (normal_axis(one, x.rank) for one in g.ints(axis.cast(I64)))
    repeats = g.where(g.positions(x.rank).map("eq", chosen), count.scalar().cast(I64), 1)
    return call._replace(inputs=[x, repeats])


@_before(4, "Concat")
def _concat(g: Builder, call: NodeCall) -> NodeCall:
    return call._replace(attributes={"axis": 1} | call.attributes)


@_before(2, "Pad")
def _pad(g: Builder, call: NodeCall) -> NodeCall:
    call.attributes["pads"] = call.attributes.pop("paddings")
    return call


@_before(2, "Split")
def _split(g: Builder, call: NodeCall) -> NodeCall:
    x, *lengths = call.inputs
    return call._replace(inputs=[x, *(tensor.cast(I64) for tensor in lengths)])


@_before(7, "Upsample")
def _upsample(g: Builder, call: NodeCall) -> NodeCall:
    given = call.attributes
    scales = [1, 1, given["height_scale"], given["width_scale"]]
    mode = given.get("mode", "nearest").replace("bilinear", "linear")
    return call._replace(attributes={"scales": scales, "mode": mode})


@_before(9, "MeanVarianceNormalization")
def _mean_variance_normalization(g: Builder, call: NodeCall) -> NodeCall:
    x: Tensor = call.inputs[0]
    axes = [a for a in range(x.rank) if a != 1 or call.attributes.get("across_channels")]
    if call.attributes.get("normalize_variance", 1):
        return call._replace(attributes={"axes": axes})
    return NodeCall("Sub", [x, x.widen().mean(axes).cast(x.dtype)], {})


@_before(17, "LayerNormalization")
def _layer_normalization(g: Builder, call: NodeCall) -> NodeCall:
    """ONNX Runtime's schema lets any other attribute through."""
    known = call.attributes.keys() & {"axis", "epsilon", "stash_type"}
    return call._replace(attributes={name: call.attributes[name] for name in known})
