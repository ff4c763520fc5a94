"""Compares a quantized model layer by layer.

A last bit before a quantizer can become a whole step after it, and such steps multiply through a
deep model, so two right engines end far apart. Here each layer reads ONNX Runtime's quantized
values in place of those of the layer before, and a right one is then off by a rare single step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from converted.conversions import Feed
from converted.engines import Outputs, run_onnxjit, run_onnxruntime


@dataclass(frozen=True)
class Layers:
    steps: dict[str, int]
    """The largest difference in each quantized tensor."""
    share: float
    """The share of all quantized values that differ."""
    ours: Outputs
    theirs: Outputs
    """Both hold the model's own outputs."""
    wide: frozenset[str] = frozenset()
    """The quantized tensors that have 16 bits."""


def compare_layers(path: Path, feed: Feed, providers: Sequence | None) -> Layers | None:
    """Returns None for a model that has no quantized activations."""
    model = onnx.load(path)
    graph, own = model.graph, [info.name for info in model.graph.output]
    quantizers = [x for x in graph.node if _quantizes(x.op_type)]
    if not quantizers:
        return None
    graph.output.extend(
        onnx.ValueInfoProto(name=x) for node in quantizers for x in node.output if x not in own
    )
    theirs = run_onnxruntime(model.SerializeToString(), [feed], optimize=False)
    del graph.output[len(own) :], graph.value_info[:]
    given = {}
    for node in quantizers:
        for position, name in enumerate(node.output):
            if (value := np.asarray(theirs[name][0])).dtype.kind in "iu":
                given[name], node.output[position] = value, _computed(name)
                code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, code, value.shape))
                graph.output.append(onnx.ValueInfoProto(name=_computed(name)))
    if not given:  # QGemm and QAttention may give floats
        return None
    ours = run_onnxjit(model.SerializeToString(), [feed | given], providers)
    apart = {name: abs(ours[_computed(name)].astype(np.int32) - theirs[name]) for name in given}
    return Layers(
        {name: int(x.max(initial=0)) for name, x in apart.items()},
        sum(map(np.count_nonzero, apart.values())) / sum(x.size for x in apart.values()),
        *({name: outputs[name] for name in own} for outputs in (ours, theirs)),
        frozenset(name for name, value in given.items() if value.itemsize == 2),
    )


def _quantizes(operator: str) -> bool:
    return operator.startswith(("Q", "DynamicQuantizeLinear")) and operator != "QuickGelu"


def _computed(name: str) -> str:
    return f"{name} (computed)"
