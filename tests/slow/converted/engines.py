"""Runs a model on ONNX Runtime or on onnxjit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnxjit
from converted.conversions import Feed
from onnxjit.compiler import target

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


def rounds_to_int8(bits: int, block: int, providers: Sequence | None) -> bool:
    """Whether the manual has this device round the activations of a product that allows it.

    The rule is spelled out here, so that a compiler which departs from it fails.
    """
    first = providers[0] if providers else "CPUExecutionProvider"
    if (first if isinstance(first, str) else first[0]) != "CPUExecutionProvider" or block < 32:
        return False
    needs = ("avx512vnni", "avxvnni") if bits == 8 else ("ssse3", "dotprod")
    return any(map(target.host_target().has, needs))


def without_rounding(path: Path, providers: Sequence | None) -> bytes | None:
    """The model with its n-bit products in float32 where this device has them so, if that is not
    what the file asks for anyway."""
    model, is_changed = onnx.load(path), False
    for node in (x for x in model.graph.node if x.op_type == "MatMulNBits"):
        given = {x.name: x for x in node.attribute}
        if "accuracy_level" in given and given["accuracy_level"].i == 4:
            bits = given["bits"].i if "bits" in given else 4
            if not rounds_to_int8(bits, given["block_size"].i, providers):
                given["accuracy_level"].i, is_changed = 1, True
    return model.SerializeToString() if is_changed else None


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
