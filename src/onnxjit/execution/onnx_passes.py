"""Rewrites an ONNX model into a simpler one of standard operators, for `optimized_model_filepath`.

Quantizers rely on these rewrites: they only quantize weights that are initializers, and they lose
accuracy at a batch normalization that is left behind its convolution.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.loading.nodes import model_of_node
from onnxjit.compiler.frontend.lower import Witness, lower
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.graph.interpreter import interpret
from onnxjit.compiler.graph.primitives import Host
from onnxjit.compiler.passes.flow import enclose_loops
from onnxjit.errors import Error
from onnxjit.execution import custom_ops
from onnxjit.plan import dims
from onnxjit.plan.records import ENTROPY, Array
from onnxjit.storage.source import Source

_MOST_GROWTH = 1 << 18
"""A node is not folded if its results have this many more elements than its operands."""

_KEPT = ("DequantizeLinear", "QuantizeLinear")
"""The operators that are never folded, since they tell a runtime what is quantized."""


def simplify(model: ir.Model, fold: bool) -> None:
    """Inlines functions and turns Constant nodes into initializers, and then folds if asked to."""
    if model.ir_version < 4:  # there, initializers must be inputs, and yet are constants
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    common.TopologicalSortPass()(model)
    if model.functions:
        common.InlinePass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    if fold:
        common.IdentityEliminationPass()(model)
        own = custom_ops.registered()
        for node in list(model.graph.all_nodes()):
            is_standard = not node.domain and ("", node.op_type) not in own
            if is_standard and not _fold_constant(node, model.opset_imports):
                _fold_into_convolution(node)
        common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def _constant(value: ir.Value | None) -> Array | None:
    """An initializer's value, unless a run may feed another."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def _initializer(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def _fold_constant(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Replaces a node whose operands are all constant by its results."""
    operands = [x for x in node.inputs if x is not None]
    if (
        node.op_type not in OPERATORS
        or node.op_type in _KEPT
        or any(x.const_value is None or x.is_graph_input() for x in operands)
        or any(x.is_graph_output() for x in node.outputs)
        or any(x.type == ir.AttributeType.GRAPH for x in node.attributes.values())
    ):
        return False
    feeds = {str(x.name): array for x in operands if (array := _constant(x)) is not None}
    if (results := _evaluate(ir.to_proto(node), feeds, opsets)) is None:
        return False
    graph = node.graph
    assert graph is not None
    for output in node.outputs:
        if output.name in results:
            output.replace_all_uses_with(_initializer(graph, output.name, results[output.name]))
    graph.remove(node, safe=True)
    return True


def _evaluate(
    node: onnx.NodeProto, feeds: Mapping[str, Array], opsets: Mapping[str, int]
) -> dict[str, Array] | None:
    """A node's results, or None if it is random, large, or better left to fail in a run."""
    if not all(x.dtype in COMPILED for x in feeds.values()):
        return None
    model = model_of_node(node, feeds, {"": opsets[""]})
    try:
        graph = lower(Model(Source(model.SerializeToString())), Witness(feeds)).graph
        sizes = [dims.product(result.shape) for result in graph.outputs.values()]
        most = sum(x.size for x in feeds.values()) + _MOST_GROWTH
        if (
            not sizes
            or not all(isinstance(size, int) and size <= most for size in sizes)
            or ENTROPY in graph.inputs
            or any(isinstance(step.op, Host) for step in graph.nodes())
        ):
            return None
        return interpret(enclose_loops(graph), feeds)
    except (Error, IndexError):  # in a branch that is never taken
        return None


def _fold_into_convolution(node: ir.Node) -> None:
    """Moves a scale and a shift for each channel into the weights of the Conv before them."""
    if node.op_type not in ("BatchNormalization", "Add", "Mul"):
        return
    x, *others = node.inputs
    if node.op_type != "BatchNormalization" and _constant(x) is not None:
        x, others = others[0], [x]
    conv = x.producer() if x is not None else None
    if x is None or conv is None or (conv.domain, conv.op_type) != ("", "Conv"):
        return
    if len(x.uses()) > 1 or x.is_graph_output() or conv.graph is not node.graph:
        return
    data, w, b = (*conv.inputs, None)[:3]
    weights, bias = _constant(w), np.zeros(()) if b is None else _constant(b)
    # In 16 bits the folded weights would be rounded a second time.
    if w is None or weights is None or bias is None or weights.itemsize < 4:
        return
    if (affine := _affine(node, list(map(_constant, others)), weights)) is None:
        return
    (scale, shift), graph = affine, conv.graph
    assert graph is not None
    name = str(node.outputs[0].name)
    if node.op_type != "Add":
        scaled = weights * scale.reshape(-1, *[1] * (weights.ndim - 1))
        w = _initializer(graph, f"{name}_weight", scaled.astype(weights.dtype))
    b = _initializer(graph, f"{name}_bias", (bias * scale + shift).astype(weights.dtype))
    fused = ir.node("Conv", [data, w, b], conv.attributes, name=conv.name)
    ir.convenience.replace_nodes_and_values(
        graph, node, [conv, node], [fused], node.outputs[:1], fused.outputs
    )


def _affine(
    node: ir.Node, operands: list[Array | None], weights: Array
) -> tuple[Array, Array] | None:
    """The scale and shift of each output channel, if that is all that the node does."""
    constants = [x.astype(np.float64) for x in operands if x is not None]
    if len(constants) < len(operands):
        return None
    channels, rank = len(weights), weights.ndim
    if node.op_type == "BatchNormalization":
        is_training = len(node.outputs) > 1 or node.attributes.get_int("training_mode")
        if is_training or any(x.shape != (channels,) for x in constants):
            return None
        gamma, beta, mean, variance = constants
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            affine = scale, beta - mean * scale
    else:
        (operand,) = constants
        shape = (1,) * (rank - operand.ndim) + operand.shape
        per_channel = (1, channels, *[1] * (rank - 2))
        if shape not in ((1,) * rank, per_channel) or "broadcast" in node.attributes:
            return None
        each, one = np.broadcast_to(operand.ravel(), channels), np.ones(channels)
        affine = (one, each) if node.op_type == "Add" else (each, 0 * one)
    return affine if np.isfinite(affine).all() else None
