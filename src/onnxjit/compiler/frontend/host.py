"""Turns a node that has no lowering into a host task, and infers what it can of the results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value
from onnxjit.compiler.frontend.loading.model import Model, declared_shape, element_type
from onnxjit.compiler.frontend.loading.nodes import domain_of, opset_of, tensor_type
from onnxjit.compiler.frontend.signals import NeedsRun, RunsBodies, Unsupported
from onnxjit.compiler.frontend.values.sequences import Maybe, TensorSequence
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.errors import UnknownOperator, printable
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

_INLINED = 64
"""Constants up to this size go into the node's own model, where shape inference can read them."""

_CAPTURED = 1 << 26

ResultType = tuple[DType | None, int]


def operator_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def refuse_unknown(nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> None:
    unknown = {
        printable(operator_name(node))
        for node in nodes
        if not onnx.defs.has(node.op_type, opset_of(node, opsets), domain_of(node.domain))
    }
    if unknown:
        raise UnknownOperator(
            f"onnxjit does not know these operators: {', '.join(sorted(unknown))}. "
            "Export the model with standard ONNX operators, or see onnxjit.register_op."
        )


class HostLowering:
    """Makes host tasks of nodes, and keeps the ONNX types of the values between them."""

    def __init__(self, g: Builder, model: Model, seen: Mapping[str, ResultType]) -> None:
        """`seen` has the types of the results that a run has got to."""
        self._g, self._model, self._seen = g, model, seen
        self._types: dict[Node, TypeProto] = {}

    def declare(self, tensor: Tensor, type: TypeProto) -> None:
        self._types[tensor.node] = type

    def describe(self, exported: Tensor, value: Value) -> None:
        """Declares the type of a sequence or an optional that has been exported."""
        if isinstance(items := value.items if isinstance(value, Maybe) else value, TensorSequence):
            element = tensor_type(items.dtype, None)
            if items is value:
                self.declare(exported, helper.make_sequence_type_proto(element))
            else:
                self.declare(exported, helper.make_optional_type_proto(element))

    def lower(
        self, node: NodeProto, operands: Mapping[str, Tensor], cause: Unsupported
    ) -> list[Tensor]:
        g, has_bodies = self._g, isinstance(cause, RunsBodies)
        sizes: dict[str, Dim] = {}
        graph = helper.make_graph([node], "host", [], [])
        passed = []
        for name, tensor in operands.items():
            op = tensor.node.op
            # A body's plan packs the weights that it reads, so it has to see them.
            most = _CAPTURED if has_bodies and name not in node.input else _INLINED
            if isinstance(op, p.Constant) and op.value.size <= most:
                graph.initializer.append(numpy_helper.from_array(op.value, name))
            else:
                graph.input.add(name=name, type=self._type(tensor, sizes))
                passed.append(tensor)
        names = [name for name in node.output if name]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        versions = self._model.opsets | {node.domain: opset_of(node, self._model.opsets)}
        opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
        alone = helper.make_model(graph, opset_imports=opsets)
        try:
            inferred = onnx.shape_inference.infer_shapes(alone).graph.output
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = graph.output
        kind = p.ControlFlow if has_bodies else p.Reference
        host = g.emit(kind(operator_name(node), alone.SerializeToString(), str(cause)), *passed)
        results, unseen = {}, False
        is_loop = has_bodies and node.op_type == "Loop"
        carried = dict(zip(node.output, node.input[2:], strict=False)) if is_loop else {}
        for position, info in enumerate(inferred):
            name, proto = f"host{g.path}.{position}", info.type
            if info.name in carried:
                proto = self._type(operands[carried[info.name]], {}, with_sizes=False)
            unseen |= name not in self._seen and _is_vague(proto)
            results[info.name] = g.emit(self._result(proto, name, position, sizes), host)
            g.effects.append(results[info.name].node)
            self.declare(results[info.name], proto)
        g.next_epoch()
        if unseen and self._model.is_read(names):
            raise NeedsRun
        return [results.get(name, host) for name in node.output]

    def _type(self, tensor: Tensor, sizes: dict[str, Dim], with_sizes: bool = True) -> TypeProto:
        op = tensor.node.op
        shape, dtype = tensor.shape, tensor.dtype
        if isinstance(op, p.Constant):
            shape, dtype = op.value.shape, op.value.dtype
        elif tensor.node.opaque and not (isinstance(op, p.RuntimeValue) and op.is_text):
            return self._types.get(tensor.node, TypeProto())
        spelled = [size if isinstance(size, int) else f"size{hash(size)}" for size in shape]
        sizes.update((str(key), size) for key, size in zip(spelled, shape, strict=True))
        return tensor_type(dtype, spelled if with_sizes else [None] * len(shape))

    def _result(
        self, proto: TypeProto, name: str, position: int, sizes: Mapping[str, Dim]
    ) -> p.HostResult:
        tensor = proto.tensor_type
        declared = element_type(tensor.elem_type) if tensor.elem_type else None
        dtype, rank = declared if tensor.HasField("shape") else None, len(tensor.shape.dim)
        if name in self._seen:  # the evaluator may have been careless with the type
            dtype, rank = self._seen[name]
            dtype = dtype if dtype is None or declared is None else declared
        if dtype is None or not _has_shape(dtype) or proto.HasField("optional_type"):
            return p.HostResult((), p.OPAQUE, (), position, name)
        # What inference says is a likely size, which a guard checks like any other.
        expected = [n if isinstance(n, int) else sizes.get(n or "") for n in declared_shape(proto)]
        symbols = tuple(f"{name}.{axis}" for axis in range(rank))
        likely = expected if len(expected) == rank else [None] * rank
        shape = tuple(map(self._g.assume.arriving, symbols, [128] * rank, likely))
        return p.HostResult(shape, dtype, symbols, position, name, is_text=dtype.hasobject)


def _has_shape(dtype: DType) -> bool:
    return dtype in COMPILED or dtype.hasobject


def _is_vague(proto: TypeProto) -> bool:
    """Whether a result may be a tensor for kernels, though its type or rank is unknown."""
    tensor = proto.tensor_type
    if proto.WhichOneof("value") not in (None, "tensor_type"):
        return False
    has_rank = tensor.HasField("shape")
    return not tensor.elem_type or (_has_shape(element_type(tensor.elem_type)) and not has_rank)
