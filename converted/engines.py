"""Runs a model on ONNX Runtime or on onnxjit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxjit
from converted.conversions import Feed

Outputs = dict[str, np.ndarray]


def run_onnxruntime(model: Path | bytes, feeds: Sequence[Feed], optimize: bool = True) -> Outputs:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # By default it rounds the activations of a product whose weights alone are quantized.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return _outputs(session, feeds)


def without_rounding(path: Path) -> bytes | None:
    """The model with its n-bit products in float32, if it lets any of them round to int8."""
    model = onnx.load(path)
    attributes = (x for node in model.graph.node for x in node.attribute)
    levels = [x for x in attributes if x.name == "accuracy_level" and x.i == 4]
    for level in levels:
        level.i = 1
    return model.SerializeToString() if levels else None


def run_onnxjit(model: Path | bytes, feeds: Sequence[Feed], providers: Sequence | None) -> Outputs:
    """A host task or a fault of the compiler is an error here."""
    options = onnxjit.SessionOptions(strict=True)
    return _outputs(onnxjit.InferenceSession(model, options, providers), feeds)


def _outputs(session, feeds: Sequence[Feed]) -> Outputs:
    """Each output of all the feeds, stacked, which steadies the error of a small one."""
    halves = [port.name for port in session.get_inputs() if port.type == "tensor(float16)"]
    runs = [
        session.run(None, feed | {name: feed[name].astype(np.float16) for name in halves})
        for feed in feeds
    ]
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, map(np.stack, zip(*runs, strict=True)), strict=True))
