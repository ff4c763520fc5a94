"""Checks a node that is being added to a `Graph`, and gives its results their types."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx import helper

from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import lower
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.errors import InvalidGraph, printable
from onnxjit.execution import custom_ops
from onnxjit.storage.source import Source

_SMALL = 1024
"""A larger constant decides no shape, and is checked like an input."""


def infer(node: ir.Node, schema: onnx.defs.OpSchema | None, opsets: Mapping[str, int]) -> None:
    """ONNX's inference names the sizes. Lowering finds the mismatches that it lets through."""
    operands = {str(x.name): x for x in node.inputs if x is not None}
    if (node.domain, node.op_type) in custom_ops.registered() or not all(
        x.type for x in operands.values()
    ):
        return
    proto, versions = ir.to_proto(node), [helper.make_opsetid(*one) for one in opsets.items()]
    infos = {name: ir.serde.serialize_value(x) for name, x in operands.items()}
    small = {
        name: ir.serde.serialize_tensor(x.const_value)
        for name, x in operands.items()
        if x.const_value is not None and x.const_value.size <= _SMALL
    }
    for name, tensor in small.items():
        tensor.name = name
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    fed = [info for name, info in infos.items() if name not in small]
    graph = helper.make_graph([proto], "node", fed, outputs, list(small.values()))
    try:
        if schema:
            types = {name: info.type for name, info in infos.items()}
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, small, opset_imports=versions
            )
            for result in node.outputs:
                type = found.get(str(result.name), onnx.TypeProto())
                result.type = ir.serde.deserialize_type_proto_for_type(type)
                result.shape = ir.serde.deserialize_type_proto_for_shape(type)
        lower(Model(Source(helper.make_model(graph, opset_imports=versions).SerializeToString())))
    except NeedsFeed as needs:
        if needs.args:
            raise _refusal(node, needs.args[0]) from None
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        InvalidGraph,
    ) as error:
        raise _refusal(node, str(error).rpartition(" is invalid: ")[2]) from None


def _refusal(node: ir.Node, cause: str) -> InvalidGraph:
    given = ", ".join(
        "None" if x is None else f"{x.dtype}{x.shape or ''}".lower() for x in node.inputs
    )
    return InvalidGraph(
        printable(f"{node.op_type} cannot take ({given}): {cause.strip().rstrip('.')}.")
    )
