"""Runs a host task's node on ONNX's reference evaluator, corrected where that is wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnxjit.errors import Unimplemented, printable
from onnxjit.plan.records import Array, HostTask


def host_function(task: HostTask) -> Callable[[Sequence[Any]], list[Any]]:
    model = onnx.ModelProto.FromString(task.model)
    names = [info.name for info in model.graph.input]
    old = any(entry.domain == "" and entry.version < 13 for entry in model.opset_import)
    try:
        evaluator = ReferenceEvaluator(model, new_ops=_BEFORE_OPSET_13 if old else None)
    except Exception as error:  # it raises many kinds
        raise Unimplemented(
            f"Node {task.node!r} ({printable(task.operator)}) has no kernel, because {task.reason},"
            f" and ONNX's reference evaluator refuses it too: {printable(str(error))[:300]}"
        ) from error

    def run(inputs: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return list(evaluator.run(None, dict(zip(names, inputs, strict=True))))

    return run


def _on_flattened(name: str, function: Callable[[Array], Array]) -> type[OpRun]:
    """The evaluator gives these operators their newest meaning, in subgraphs too."""

    def run(self: OpRun, x: Array, **_: Any) -> tuple[Array]:
        axis = next((a.i for a in self.onnx_node.attribute if a.name == "axis"), 1)
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return ((function(rows) if x.size else rows).reshape(x.shape).astype(x.dtype),)

    return type(name, (OpRun,), {"op_domain": "", "_run": run})


def _log_softmax(rows: Array) -> Array:
    shifted = rows - rows.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


_BEFORE_OPSET_13 = [
    _on_flattened("Softmax", lambda rows: np.exp(_log_softmax(rows))),
    _on_flattened("LogSoftmax", _log_softmax),
    _on_flattened("Hardmax", lambda rows: np.arange(rows.shape[1]) == rows.argmax(1)[:, None]),
]
