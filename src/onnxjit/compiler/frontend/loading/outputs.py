"""Describes a model's outputs as ONNX Runtime does: what the file declares, with what is inferred.

Nothing is compiled from these descriptions.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from onnxjit.compiler.frontend.loading.model import Model, port_of
from onnxjit.compiler.frontend.loading.nodes import opset_of, tensor_type, without_trees
from onnxjit.plan.interface import Interface, Port
from onnxjit.plan.records import Plan

_SMALL = 1024
"""Shape inference sees only the type of a larger constant, so that no weights are copied."""

Size = int | str | None


def inferred_interface(model: Model, plan: Plan | None) -> Interface:
    """The model's interface with its outputs filled in.

    `plan` is the general plan, if there is one.
    """
    outputs = model.interface.outputs
    if plan and plan.outputs:
        outputs = tuple(_merged(port, _planned(model, plan, port.name)) for port in outputs)
    if not all(map(_is_complete, outputs)):
        inferred = _inferred(model)
        outputs = tuple(_merged(port, inferred.get(port.name)) for port in outputs)
    shapes = {name: plan.externals[i].shape for name, i in plan.inputs.items()} if plan else {}
    return replace(model.interface, outputs=outputs).implying(shapes)


def _is_complete(port: Port) -> bool:
    known = port.dtype is not None and port.shape is not None
    return known and all(isinstance(size, int) for size in port.shape or ())


def _planned(model: Model, plan: Plan, name: str) -> Port | None:
    """An output as the plan has it, which also knows the operators that ONNX does not.

    A plan's sizes may rest on guards, so they count only if no run can have others.
    """
    output, interface = plan.externals[plan.outputs[name]], model.interface
    if output.dtype is None:
        return None
    fixed = all(map(_is_complete, interface.inputs)) and not interface.overridable
    shape = [size if isinstance(size, int) else None for size in output.shape]
    planned = tensor_type(output.dtype, shape if fixed and len(plan.segments) == 1 else None)
    return port_of(helper.make_value_info(name, planned))


def _merged(declared: Port, found: Port | None) -> Port:
    """Merges two descriptions. A number wins over a name, and a conflict leaves the size open."""
    if found is None:
        return declared
    typed = found if declared.type == "tensor(undefined)" else declared
    if declared.shape is None or found.shape is None:
        return replace(typed, shape=found.shape if declared.shape is None else declared.shape)
    if len(declared.shape) != len(found.shape):
        return replace(typed, shape=None)
    return replace(typed, shape=tuple(map(_merged_size, declared.shape, found.shape)))


def _merged_size(declared: Size, found: Size) -> Size:
    if isinstance(found, int):
        return None if isinstance(declared, int) and declared != found else found
    return found if declared is None else declared


def _inferred(model: Model) -> Mapping[str, Port]:
    """The outputs by ONNX's shape inference."""
    skeleton = _without_weights(model)
    try:
        graph = onnx.shape_inference.infer_shapes(skeleton).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    names = {dim.dim_param for x in skeleton.graph.input for dim in x.type.tensor_type.shape.dim}
    wanted = {port.name for port in model.interface.outputs}
    found = (info for info in (*graph.input, *graph.value_info) if info.name in wanted)
    return {info.name: _port(info, names) for info in found}


def _port(info: ValueInfoProto, names: Container[str]) -> Port:
    """Inference makes up a name for each size that it does not know."""
    for dim in info.type.tensor_type.shape.dim:
        if dim.dim_param and dim.dim_param not in names:
            dim.ClearField("dim_param")
    return port_of(info)


def _without_weights(model: Model) -> onnx.ModelProto:
    """The graph without its outputs, and with annotations only where ONNX can infer nothing."""
    opsets = [helper.make_opsetid(*entry) for entry in model.opsets.items()]
    skeleton = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=opsets)
    graph, interface = skeleton.graph, model.interface
    fed = {port.name for port in (*interface.inputs, *interface.overridable)}
    graph.input.extend(info for info in model.graph.input if info.name in fed)
    for name, tensor in model.initializers.items():
        if name not in fed:
            graph.input.append(_described(name, tensor))
            graph.initializer.extend([tensor] * _is_small(tensor))
    annotations = {info.name: info for info in model.graph.value_info}
    for node in model.nodes:
        if node.op_type == "Constant" and node.attribute and not _is_small(node.attribute[0].t):
            graph.input.append(_described(node.output[0], node.attribute[0].t))
        elif _is_standard(node, model.opsets):
            graph.node.append(without_trees(node))
        else:
            graph.input.extend(annotations[x] for x in node.output if x in annotations)
    return skeleton


def _is_standard(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    """Whether ONNX defines the node's operator, and in the model's opset."""
    version = opset_of(node, opsets)
    return version == opsets.get(node.domain) and onnx.defs.has(node.op_type, version, node.domain)


def _is_small(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) <= _SMALL and tensor.data_location != TensorProto.EXTERNAL


def _described(name: str, tensor: TensorProto) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
