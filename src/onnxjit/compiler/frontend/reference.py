"""Runs a host task's node on ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_scatter_elements import ScatterElements

from onnxjit.compiler.frontend import ops as ops
from onnxjit.errors import Unimplemented, printable
from onnxjit.plan.records import ReferenceTask


def _element(value: Any = None) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value


_OPTIONALS: dict[str, Callable[..., Any]] = {
    "Optional": lambda value=None: value,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda value=None: np.array(value is not None),
}
"""As in ONNX Runtime, an optional is its value or None. The evaluator wraps it in a list."""


def host_function(task: ReferenceTask) -> Callable[[Sequence[Any]], list[Any]]:
    model = onnx.ModelProto.FromString(task.model)
    names = [info.name for info in model.graph.input]
    if task.operator in _OPTIONALS:
        fixed = list(map(numpy_helper.to_array, model.graph.initializer))
        return lambda inputs: [_OPTIONALS[task.operator](*inputs, *fixed)]
    try:
        evaluator = ReferenceEvaluator(model, new_ops=[Scatter])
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


class Scatter(ScatterElements):
    """Scatter for the reference evaluator, which lacks the old name and goes by a class's name."""

    op_domain = ""
