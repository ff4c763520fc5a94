"""Opsets before 7, and the operators of ONNX's domain that only ONNX Runtime has."""

import numpy as np
import pytest
from support import apply, assert_close, check, load, normal, one_node

from onnxjit.errors import InvalidGraph

X = normal(2, 3, 4, 5)
C = normal(3)
ROW = normal(5)

IN_ONNXRUNTIME = [
    (9, "Affine", [X], {"alpha": 2.0, "beta": -1.0}),
    (9, "Scale", [X], {"scale": 3.0}),
    (9, "ScaledTanh", [X], {"alpha": 2.0, "beta": 0.5}),
    (9, "ParametricSoftplus", [X], {"alpha": 2.0, "beta": 30.0}),
    (9, "ImageScaler", [X], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    (9, "Crop", [X], {"border": [1, 0, 2, 1]}),
    (9, "Crop", [X], {"border": [1, 2, 0, 0], "scale": [2, 3]}),
    (9, "DynamicSlice", [X, [1, -3], [9, -1], [1, 3]], {}),
    (9, "DynamicSlice", [X, [1], [2]], {}),
    (9, "ThresholdedRelu", [X], {"alpha": 0.5}),
    (8, "MeanVarianceNormalization", [X], {}),
    (8, "MeanVarianceNormalization", [X], {"across_channels": 1}),
    (8, "MeanVarianceNormalization", [X], {"normalize_variance": 0}),
    (11, "LayerNormalization", [X, ROW, ROW], {"epsilon": 0.01}),
    (14, "LayerNormalization", [X, normal(4, 5)], {"axis": 2, "outputs": 3}),
    (14, "SimplifiedLayerNormalization", [X, ROW], {"outputs": 2}),
    (4, "Reshape", [X], {"shape": [0, -1, 5]}),
    (6, "Softmax", [X], {}),
    (6, "Clip", [X], {"min": -0.5}),
    (2, "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "mode": "reflect"}),
    (1, "Slice", [X], {"starts": [1], "ends": [3], "axes": [2]}),
    (1, "MaxPool", [X], {"kernel_shape": [2, 2]}),
    (1, "TopK", [X], {"k": 2, "outputs": 2}),
    (1, "Not", [X > 0], {}),
]


@pytest.mark.parametrize(("opset", "operator", "inputs", "attributes"), IN_ONNXRUNTIME)
def test_it_agrees_with_onnxruntime(opset, operator, inputs, attributes):
    check(*one_node(operator, *inputs, opset=opset, symbolic=True, **attributes))


CHANNELS = C[:, None, None]
BY_THE_SPECIFICATION = [
    (6, "Add", [X, C], {"broadcast": 1, "axis": 1}, X + CHANNELS),
    (1, "Mul", [X, ROW], {"broadcast": 1, "consumed_inputs": [0, 0]}, X * ROW),
    (6, "Less", [X, X[0, :, :, 0]], {"broadcast": 1, "axis": 1}, X[0, :, :, :1] > X),
    (6, "Gemm", [X[0, 0], X[0, 1].T, ROW[:4]], {"broadcast": 1}, X[0, 0] @ X[0, 1].T + ROW[:4]),
    (6, "PRelu", [X, C], {}, np.where(X < 0, X * CHANNELS, X)),
    (6, "Dropout", [X], {"is_test": 1}, X),
    (
        6,
        "BatchNormalization",
        [X, C, C, C, C * C],
        {"is_test": 1, "epsilon": 1.0},
        (X - CHANNELS) / np.sqrt(CHANNELS**2 + 1) * CHANNELS + CHANNELS,
    ),
    (5, "Cast", [X], {"to": "INT32"}, X.astype(np.int32)),
    (5, "Tile", [X, 2.0, 1.0], {}, np.tile(X, (1, 2, 1, 1))),
    (3, "Concat", [X, X], {}, np.concatenate([X, X], 1)),
    (1, "Pad", [ROW], {"paddings": [1, 2]}, np.pad(ROW, (1, 2))),
    (1, "Split", [ROW, [2.0, 3.0]], {"outputs": 2}, ROW[:2]),
    (6, "Upsample", [X], {"height_scale": 2.0, "width_scale": 1.0}, X.repeat(2, 2)),
]


@pytest.mark.parametrize(("opset", "operator", "inputs", "attributes", "y"), BY_THE_SPECIFICATION)
def test_a_form_that_onnxruntime_has_dropped(opset, operator, inputs, attributes, y):
    assert_close([apply(operator, *inputs, opset=opset, **attributes)], [y])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "words"),
    [
        ("Crop", [X], {"border": [3, 0, 3, 0]}, "too small|negative"),
        ("Crop", [X], {"border": [1]}, "border of 4"),
        ("Affine", [np.arange(3)], {}, "cannot be int64"),
        ("ImageScaler", [X], {"bias": [1.0, 2.0]}, r"should be \[3\]"),
        ("Add", [X, normal(3, 4)], {"broadcast": 1, "axis": 3}, "does not fit"),
    ],
)
def test_an_invalid_old_node_is_refused(operator, inputs, attributes, words):
    with pytest.raises(InvalidGraph, match=words):
        load(one_node(operator, *inputs, opset=6, **attributes)[0])
