"""Turns a node that has no lowering into a host task, and infers what it can of the results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.model import Model, element_type
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.errors import Unimplemented, printable
from onnxjit.plan.dims import Dim

_INLINED = 64
"""Constants up to this size go into the node's own model, where shape inference can read them."""


def operator_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def refuse_unknown(nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> None:
    unknown = {
        printable(operator_name(node))
        for node in nodes
        if not onnx.defs.has(node.op_type, opsets.get(node.domain, 0), node.domain)
    }
    if unknown:
        raise Unimplemented(
            f"onnxjit does not know these operators: {', '.join(sorted(unknown))}. "
            "Export the model with standard ONNX operators, or see onnxjit.register_op."
        )


class HostLowering:
    def __init__(self, g: Builder, model: Model) -> None:
        self.results: list[Node] = []
        self.count = 0
        self._g, self._model = g, model
        self._types = {info.name: info.type for info in model.graph.input}

    def lower(
        self, node: NodeProto, index: int, operands: Mapping[str, Tensor], reason: str
    ) -> list[Tensor]:
        g = self._g
        sizes: dict[str, Dim] = {}
        graph = helper.make_graph([node], "host", [], [])
        passed = []
        for name, tensor in operands.items():
            op = tensor.node.op
            if isinstance(op, p.Constant) and op.value.size <= _INLINED:
                graph.initializer.append(numpy_helper.from_array(op.value, name))
            else:
                graph.input.add(name=name, type=self._type(name, tensor, sizes))
                passed.append(tensor)
        names = [name for name in node.output if name]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        opsets = [helper.make_opsetid(*entry) for entry in self._model.opsets.items()]
        alone = helper.make_model(graph, opset_imports=opsets)
        try:
            inferred = onnx.shape_inference.infer_shapes(alone).graph.output
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = graph.output
        host = g.emit(p.Host(alone.SerializeToString(), operator_name(node), reason), *passed)
        self.count += 1
        results = {}
        for position, info in enumerate(inferred):
            self._types[info.name] = info.type
            op = self._result(info.type, f"host{index}.{position}", position, sizes)
            results[info.name] = g.emit(op, host)
            self.results.append(results[info.name].node)
        return [results.get(name, host) for name in node.output]

    def _type(self, name: str, tensor: Tensor, sizes: dict[str, Dim]) -> TypeProto:
        op = tensor.node.op
        shape, dtype = tensor.shape, tensor.dtype
        if isinstance(op, p.Constant):
            shape, dtype = op.value.shape, op.value.dtype
        elif tensor.node.opaque:
            return self._types.get(name, TypeProto())
        spelled = [size if isinstance(size, int) else f"size{hash(size)}" for size in shape]
        sizes.update((str(key), size) for key, size in zip(spelled, shape, strict=True))
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), spelled)

    def _result(
        self, proto: TypeProto, prefix: str, position: int, sizes: Mapping[str, Dim]
    ) -> p.HostResult:
        tensor = proto.tensor_type
        dtype = element_type(tensor.elem_type) if tensor.elem_type else np.dtype(object)
        if dtype not in COMPILED or not tensor.HasField("shape"):
            return p.HostResult((), p.OPAQUE, (), position)
        symbols = tuple(f"{prefix}.{axis}" for axis in range(len(tensor.shape.dim)))
        shape = []
        for name, dim in zip(symbols, tensor.shape.dim, strict=True):
            static = dim.HasField("dim_value") and dim.dim_value >= 0
            # What inference says is a likely size, which a guard checks like any other.
            expected = dim.dim_value if static else sizes.get(dim.dim_param)
            shape.append(self._g.assume.arriving(name, 128, expected))
        return p.HostResult(tuple(shape), dtype, symbols, position)
