"""Loops with small bodies, in ONNX's text format. Each takes a round for each row of its input."""

import numpy as np
import onnx

_MODEL = """<ir_version: 10, opset_import: ["" : 21]>
loop (float[n, 16] x) => (float[1, 16] y) <int64[1] zero = {0}, int64[1] one = {1}> {
    rows = Shape<end = 1>(x)
    count = Squeeze(rows)
    start = Slice(x, zero, one)
    y = Loop(count, "", start) <body = round (int64 i, bool going, float[1, 16] s)
        => (bool onward, float[1, 16] t) {
        onward = Identity(going)
        BODY
        t = Tanh(sum)
    }>
}"""

_BODIES = {
    "loop_matmul": "product = MatMul(s, w) sum = Add(product, start)",
    "loop_slice": "a = Unsqueeze(i, zero) b = Add(a, one) row = Slice(x, a, b) sum = Sub(row, s)",
}


def loop(name: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(_MODEL.replace("BODY", _BODIES[name]))
    if name == "loop_matmul":
        weights = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model
