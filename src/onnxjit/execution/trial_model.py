"""The self-check's model, which has the usual engines and what a shader compiler may get wrong."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from onnxjit.devices import Device
from onnxjit.execution.device_configs import DeviceConfig, cpu_config
from onnxjit.execution.settings import Settings
from onnxjit.execution.variants import Variants
from onnxjit.plan.records import Array
from onnxjit.runtime.run import Run
from onnxjit.storage.source import Source

_TEXT = """
<ir_version: 10, opset_import: ["" : 21]>
trial (
    float[1, 8, 9, 9] image, float[2, 40, 32] tokens, float[40] mask, float[32] edges,
    int64[32] longs, uint8[35] octets
) => (convolution, pooling, attention, normalization, infinities, comparisons, integers, bytes) {
    convolution = Conv <pads = [1, 1, 1, 1]> (image, filters)
    pooling = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (image)
    queries = MatMul (tokens, weights)
    keys = Transpose <perm = [0, 2, 1]> (tokens)
    scores = MatMul (queries, keys)
    masked = Add (scores, mask)
    shares = Softmax (masked)
    attention = MatMul (shares, tokens)
    normalization = LayerNormalization (tokens, scale)
    grown = Exp (edges)
    nothing = Sub (edges, edges)
    infinities = Max (grown, nothing)
    comparisons = LessOrEqual (nothing, edges)
    squares = Mul (longs, longs)
    integers = Div (squares, longs)
    bytes = Add (octets, octets)
}
"""
_TOLERANCE = 2e-3
"""It is far above any rounding, and far below what a wrong kernel gives."""


def wrong_results(device: Device) -> list[str]:
    """The names of the outputs in which the device differs from the CPU."""
    random, model = np.random.default_rng(0), onnx.parser.parse_model(_TEXT)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    weights = {"filters": normal(12, 8, 3, 3), "weights": normal(32, 32) / 32, "scale": normal(32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    feed = {
        "image": normal(1, 8, 9, 9),
        "tokens": normal(2, 40, 32),
        "mask": np.where(np.arange(40) % 3, 0, -np.inf).astype(np.float32),
        "edges": np.append([np.nan, np.inf, -np.inf, 0, 100, -200], normal(26)).astype(np.float32),
        "longs": random.integers(-(2**40), 2**40, 32),
        "octets": random.integers(0, 256, 35, np.uint8),
    }
    source = Source(model.SerializeToString())
    settings = Settings(1, strict=True, quiet=True, dump_nodes=(), dump_dir=Path(), sizes={})
    wanted, found = (
        Variants(source, [config], settings, {}, cached=False).run(Run(feed))[0]
        for config in (cpu_config(), DeviceConfig("", device))
    )
    return [name for name in wanted if not _agree(found[name], wanted[name])]


def _agree(found: Array, wanted: Array) -> bool:
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    return np.allclose(found, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True)
