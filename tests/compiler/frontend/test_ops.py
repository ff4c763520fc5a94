"""Operators in forms that ONNX's own cases lack: old opsets, and symbolic sizes."""

import numpy as np
import pytest
from support import check, normal, one_node

X = normal(2, 6, 5, 7)
SCALE = np.abs(normal(6)) + 0.5
BYTES = np.random.default_rng(0).integers(0, 100, (3, 9, 9)).astype(np.uint8)

CASES = [
    (7, "Slice", [X], {"starts": [1, -4], "ends": [100, -1], "axes": [1, 3]}),
    (7, "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "value": 1.5}),
    (7, "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "mode": "reflect"}),
    (7, "Clip", [X], {"min": -0.5}),
    (7, "Split", [X], {"split": [2, 4], "axis": 1, "outputs": 2}),
    (7, "Split", [X], {"axis": 1, "outputs": 3}),
    (7, "Squeeze", [X[:1, :, :1]], {}),
    (7, "Unsqueeze", [X], {"axes": [0, 5]}),
    (7, "ReduceSum", [X], {"axes": [1, 3], "keepdims": 0}),
    (7, "LogSoftmax", [X], {}),
    (7, "Hardmax", [X], {"axis": 2}),
    (7, "Dropout", [X], {"ratio": 0.3}),
    (7, "PRelu", [X, SCALE.reshape(6, 1, 1)], {}),
    (7, "BatchNormalization", [X, SCALE, -SCALE, SCALE, SCALE], {}),
    (7, "Gemm", [X[0, 0], normal(3, 5), normal(3)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    (7, "Upsample", [X], {"scales": [1.0, 1.0, 2.0, 3.0]}),
    (7, "LRN", [X], {"size": 3, "alpha": 0.5}),
    (9, "Upsample", [X, [1.0, 1.0, 2.0, 1.5]], {"mode": "linear"}),
    (10, "Resize", [X, [1.0, 1.0, 0.5, 0.75]], {}),
    (13, "Resize", [X, "", [1.0, 1.0, 0.6, 1.7]], {"mode": "linear"}),
    (13, "Resize", [X, "", "", [2, 6, 9, 4]], {"mode": "cubic"}),
    (13, "Resize", [X, "", [1.0, 1.0, 2.0, 2.0]], {"nearest_mode": "floor"}),
    (13, "Tile", [X, [1, 2, 1, 3]], {}),
    (13, "ArgMax", [X], {"axis": 1}),
    (13, "DepthToSpace", [normal(1, 8, 3, 5)], {"blocksize": 2}),
    (13, "InstanceNormalization", [X, SCALE, -SCALE], {}),
    (13, "LpNormalization", [X], {"axis": 1}),
    (13, "MatMul", [X, normal(2, 1, 7, 3)], {}),
    (13, "MatMul", [normal(5), X], {}),
    (13, "MatMulInteger", [BYTES, BYTES[0], BYTES[0, 0, 0], BYTES[0, 1]], {}),
    (14, "Trilu", [X, -1], {"upper": 0}),
    (14, "CumSum", [X, 3], {}),
    (14, "CumSum", [X, 1], {"exclusive": 1, "reverse": 1}),
    (14, "CumSum", [BYTES.astype(np.int64), -2], {"reverse": 1}),
    (19, "Pad", [X, [0, 0, 3, 2, 0, 0, 4, 6]], {"mode": "wrap"}),
    (21, "GroupNormalization", [X, SCALE, -SCALE], {"num_groups": 2}),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("opset", "operator", "inputs", "attributes"), CASES, ids=[f"{c[1]}-{c[0]}" for c in CASES]
)
def test_operator(opset, operator, inputs, attributes, symbolic):
    check(*one_node(operator, *inputs, opset=opset, symbolic=symbolic, **attributes))
