"""The bodies of the operators that ONNX defines in terms of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, NodeProto, helper

from onnxjit.compiler.frontend.builder import Tensor
from onnxjit.compiler.frontend.loading.inlining import instantiate
from onnxjit.compiler.frontend.loading.nodes import tensor_type
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.errors import printable


def has_body(node: NodeProto, opset: int) -> bool:
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(node: NodeProto, inputs: Sequence[Tensor | None], opset: int) -> tuple[GraphProto, int]:
    """The body of the node's operator with its attributes filled in, and the body's opset.

    The body's inputs and outputs are those of the node.
    """
    schema: Any = onnx.defs.get_schema(node.op_type, opset)  # its stubs lack the functions
    dependent = schema.context_dependent_function_opset_versions
    versions = dependent or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    try:
        if dependent:
            types = [_type(tensor).SerializeToString() for tensor in inputs]
            build = schema.get_context_dependent_function_with_opset_version
            content = build(version, node.SerializeToString(), types)
        else:
            content = schema.get_function_with_opset_version(version)
    except onnx.shape_inference.InferenceError as error:
        raise TypeError(printable(str(error)).rpartition("] ")[2].rstrip(".")) from error
    except (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError):
        content = b""
    if not (function := FunctionProto.FromString(content)).node:
        raise Unsupported("ONNX does not define this form of it")
    for name, one in schema.attributes.items():
        if one.default_value.type:
            function.attribute_proto.append(one.default_value)
            function.attribute_proto[-1].name = name
    call = NodeProto(
        input=[name if x else "" for name, x in zip(function.input, inputs, strict=False)],
        attribute=node.attribute,
    )
    nodes, present = instantiate(function, call, local=str), filter(None, call.input)
    wanted = [name for name, own in zip(function.output, node.output, strict=False) if own]
    ports = ([onnx.ValueInfoProto(name=name) for name in names] for names in (present, wanted))
    opsets = {entry.domain: entry.version for entry in function.opset_import}
    return helper.make_graph(nodes, node.op_type, *ports), opsets.get("", version)  # type: ignore[arg-type]


def _type(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in tensor.shape]
    return tensor_type(tensor.dtype, shape)
