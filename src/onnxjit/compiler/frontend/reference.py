"""Runs a host task's node on ONNX's reference evaluator, corrected where that is wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_25
from onnx.reference.ops.op_roi_align import RoiAlign
from onnx.reference.ops.op_scatter_elements import ScatterElements

from onnxjit.compiler.frontend import ops as ops
from onnxjit.compiler.frontend.assumptions import Assumptions
from onnxjit.compiler.frontend.builder import Builder
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.frontend.schema import attributes_of
from onnxjit.errors import Unimplemented, printable
from onnxjit.plan.records import Array, HostTask


def host_function(task: HostTask) -> Callable[[Sequence[Any]], list[Any]]:
    model = onnx.ModelProto.FromString(task.model)
    names = [info.name for info in model.graph.input]
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    try:
        evaluator = ReferenceEvaluator(model, new_ops=_corrections(opset))
    except Exception as error:  # it raises many kinds
        raise Unimplemented(
            f"Node {task.node!r} ({printable(task.operator)}) has no kernel, because {task.reason},"
            f" and ONNX's reference evaluator refuses it too: {printable(str(error))[:300]}"
        ) from error

    def run(inputs: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            results = evaluator.run(None, dict(zip(names, inputs, strict=True)))
        # ONNX Runtime gives strings as objects.
        return [
            x.astype(object) if isinstance(x, np.ndarray) and x.dtype.kind == "U" else x
            for x in results
        ]

    return run


def _corrections(opset: int) -> list[type[OpRun]]:
    """They apply in subgraphs too. The evaluator goes by the name of the class."""
    classes: dict[str, type[OpRun]] = {"Loop": _Loop, "Scatter": ScatterElements}
    # It gives the softmaxes their newest meaning at any opset, and miscounts a last window.
    classes |= dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "AveragePool"), _OwnLowering)
    if opset < 19:
        classes["DequantizeLinear"] = DequantizeLinear_25
    if opset < 16:
        classes["RoiAlign"] = _OldRoiAlign
    return [type(name, (base,), {"op_domain": ""}) for name, base in classes.items()]


class _OwnLowering(OpRun):
    """Evaluates the operator's primitives in NumPy."""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        g, node = Builder(Assumptions({}, ()), self.run_params["opsets"][""]), self.onnx_node
        (y,) = OPERATORS[node.op_type].lower(g, [g.constant(x)], attributes_of(node))
        return (g.array(y),)


class _OldRoiAlign(RoiAlign):
    def _run(self, *inputs: Array, **attributes: Any) -> Any:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
        return super()._run(*inputs, **attributes)  # type: ignore[no-untyped-call]


class _Loop(OpRun):
    """The evaluator's own skips a loop with no condition, and misshapes scan outputs."""

    def need_context(self) -> bool:
        return True

    def _run(
        self,
        most: Array | None = None,
        condition: Array | None = None,
        *carried: Any,
        context: dict[str, Any],
        body: Any,
        attributes: dict[str, Any] | None = None,
        **_: Any,
    ) -> tuple[Any, ...]:
        count, state = len(carried), list(carried)
        going = np.array(True) if condition is None else condition
        scans: list[list[Array]] = [[] for _ in body.output_names[1 + count :]]
        for index in itertools.count() if most is None else range(most.item()):
            if condition is not None and not going:
                break
            own = zip(body.input_names, (np.array(index, np.int64), going, *state), strict=True)
            going, *results = body.run(None, context | dict(own), attributes=attributes)
            state = results[:count]
            for scan, value in zip(scans, results[count:], strict=True):
                scan.append(value)
        declared = body.proto_.output[1 + count :]
        return (*state, *map(_stacked, scans, declared))


def _stacked(values: list[Array], declared: onnx.ValueInfoProto) -> Array:
    if values:
        return np.stack(values)
    tensor = declared.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return np.empty((0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim)), dtype)
