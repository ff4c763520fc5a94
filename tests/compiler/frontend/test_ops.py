"""Operators in forms that ONNX's own cases lack: old opsets, and symbolic sizes."""

import numpy as np
import pytest
from support import (
    Net,
    apply,
    assert_close,
    check,
    engines,
    load,
    normal,
    one_node,
    onnxruntime_result,
    run,
    unfused_result,
)

import onnxjit

X = normal(2, 6, 5, 7)
SCALE = np.abs(normal(6)) + 0.5
BYTES = np.random.default_rng(0).integers(0, 100, (3, 9, 9)).astype(np.uint8)
WIDE, PLANES = normal(2, 24, 5, 7), normal(2, 4, 15, 19)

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
    (9, "Scatter", [normal(3, 3), np.array([[1, 0, 2]]), normal(1, 3)], {}),
    (9, "TopK", [X], {"k": 3, "axis": 1, "outputs": 2}),
    (9, "Compress", [X, np.array([True, False, True])], {"axis": 2}),
    (
        10,
        "RoiAlign",
        [X, np.float32([[1, 1, 5, 6], [0, 2, 1.5, 3]]), np.array([1, 0])],
        {"output_width": 2},
    ),
    (11, "TopK", [BYTES.astype(np.int64) // 9, [6]], {"largest": 0, "outputs": 2}),
    (11, "TopK", [normal(3, 900), [900]], {"outputs": 2}),
    (11, "Unique", [BYTES.astype(np.int64)], {"sorted": 0, "outputs": 4}),
    (11, "Unique", [np.int64(BYTES[0, :, :3] > 50)], {"axis": 0, "outputs": 4}),
    (11, "NonMaxSuppression", [normal(2, 90, 4), normal(2, 3, 90), [7], [0.1], [0.5]], {}),
    (
        11,
        "NonMaxSuppression",
        [np.abs(normal(1, 40, 4)), normal(1, 1, 40), [99], [0.3]],
        {"center_point_box": 1},
    ),
    (11, "ConvTranspose", [X, normal(6, 4, 2, 2), normal(4)], {"strides": [2, 2]}),
    (
        11,
        "ConvTranspose",
        [X, normal(6, 2, 3, 4)],
        {"strides": [2, 3], "group": 3, "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
    ),
    (
        11,
        "ConvTranspose",
        [X, normal(6, 1, 3, 2)],
        {"strides": [4, 1], "dilations": [1, 3], "group": 6},
    ),
    (
        11,
        "ConvTranspose",
        [X[:, :, 0], normal(6, 5, 5)],
        {"strides": [2], "auto_pad": "SAME_LOWER"},
    ),
    (11, "Det", [normal(3, 6, 6)], {}),
    (
        12,
        "MaxPool",
        [X],
        {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0], "strides": [2, 1], "outputs": 2},
    ),
    (12, "Einsum", [X, normal(7, 3), normal(2, 3)], {"equation": "b...k,kn,bn->n..."}),
    (12, "Einsum", [normal(4, 4, 3), normal(3, 5)], {"equation": "iij,ja"}),
    (13, "NonZero", [X > 0.5], {}),
    (13, "Mod", [X * 1e20, normal(7)], {"fmod": 1}),
    (13, "DequantizeLinear", [BYTES, SCALE[:3], BYTES[0, 0, :3]], {"axis": 0}),
    (13, "QuantizeLinear", [X, SCALE / 50, np.arange(6, dtype=np.int8)], {}),
    (13, "ConvInteger", [BYTES[None], BYTES[None, :, :2, :3], BYTES[0, 0, 0]], {"pads": [1] * 4}),
    (
        13,
        "MaxRoiPool",
        [X, np.float32([[1, 0, 1, 5, 3], [0, 2, 2, 20, 9]])],
        {"pooled_shape": [2, 3]},
    ),
    (13, "ReverseSequence", [X, np.array([2, 6])], {"batch_axis": 0, "time_axis": 1}),
    (
        16,
        "ScatterND",
        [X, np.array([[1, 2], [0, -1], [1, 2]]), normal(3, 5, 7)],
        {"reduction": "add"},
    ),
    *(
        (
            16,
            "GridSample",
            [X, normal(2, 3, 4, 2)],
            {"mode": mode, "padding_mode": padding, "align_corners": corners},
        )
        for mode, padding, corners in (
            ("bilinear", "reflection", 0),
            ("bicubic", "zeros", 1),
            ("nearest", "border", 0),
        )
    ),
    (17, "STFT", [normal(2, 300, 1), 32, normal(64)], {}),
    (18, "LpPool", [X], {"kernel_shape": [2, 3], "p": 3}),
    (
        19,
        "DeformConv",
        [X, normal(4, 3, 2, 2), normal(2, 16, 4, 6), normal(4), normal(2, 8, 4, 6)],
        {"group": 2, "offset_group": 2},
    ),
    (
        19,
        "DeformConv",
        [WIDE, normal(8, 6, 2, 2), normal(2, 24, 4, 6), normal(8), normal(2, 12, 4, 6)],
        {"group": 4, "offset_group": 3},
    ),
    (
        19,
        "DeformConv",
        [WIDE, normal(24, 1, 2, 2), normal(2, 16, 4, 6)],
        {"group": 24, "offset_group": 2},
    ),
    (20, "GridSample", [WIDE, normal(2, 6, 7, 2)], {}),
    (18, "Col2Im", [normal(2, 24, 60), [9, 41], [3, 4]], {"strides": [3, 2], "pads": [0, 1, 1, 0]}),
    (18, "Col2Im", [normal(1, 6, 18), [8, 15], [2, 3]], {"strides": [1, 4], "dilations": [2, 2]}),
    (18, "Col2Im", [normal(2, 40, 21), [1, 40], [1, 20]], {}),
    (
        11,
        "ConvTranspose",
        [WIDE, normal(24, 1, 4, 4), normal(24)],
        {"strides": [2, 2], "group": 24},
    ),
    (11, "ConvTranspose", [PLANES, normal(4, 2, 4, 3), normal(4)], {"strides": [2, 2], "group": 2}),
    (
        11,
        "ConvTranspose",
        [X[:, :, :1, :1], normal(6, 3, 4, 2)],
        {"output_padding": [0, 1], "strides": [1, 3]},
    ),
    (13, "Concat", [normal(300, 3), normal(300, 1), normal(300, 2)], {"axis": 1}),
    (13, "Concat", [normal(300, 1, seed=n) for n in range(6)], {"axis": 1}),
    (23, "RotaryEmbedding", [normal(2, 3, 5, 8), normal(2, 5, 4), normal(2, 5, 4, seed=1)], {}),
    (
        23,
        "Attention",
        [normal(2, 4, 5, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 3)],
        {"is_causal": 1},
    ),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("opset", "operator", "inputs", "attributes"), CASES, ids=[f"{c[1]}-{c[0]}" for c in CASES]
)
def test_operator(opset, operator, inputs, attributes, symbolic):
    check(*one_node(operator, *inputs, opset=opset, symbolic=symbolic, **attributes))


RECURRENT = {"RNN": (1, 2), "GRU": (3, 2), "LSTM": (4, 3)}


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", {"direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_recurrent_layers(operator, attributes, any_device, compiles):
    (gates, outputs), count = (
        RECURRENT[operator],
        1 + (attributes.get("direction") == "bidirectional"),
    )
    net, weights = (
        Net(),
        [normal(count, gates * 9, 5), normal(count, gates * 9, 9) / 3, normal(count, gates * 18)],
    )
    inputs = (
        net.input("x", ["t", "n", 5]),
        *weights,
        net.input("lengths", ["n"], np.int32),
        net.input("h", [count, "n", 9]),
    )
    more = ["h", normal(count, 27)] * (operator == "LSTM")
    getattr(net, operator)(*inputs, *more, hidden_size=9, outputs=outputs, **attributes)
    session = net.session()
    for lengths in ([4, 1, 0], [1], [7, 6]):
        n = len(lengths)
        feed = {
            "x": normal(max(lengths), n, 5),
            "lengths": np.int32(lengths),
            "h": normal(count, n, 9),
        }
        assert_close(run(session, **feed), onnxruntime_result(net.model(), feed), 1e-4)
    assert_close(run(session, **feed), unfused_result(net.model(), feed), 1e-4)
    assert len(compiles) == 1 and engines(session).count("repeat") == 1


def test_the_directions_of_a_layer_agree_on_their_own_threads_and_on_shared_ones():
    """Short rounds run as strands, 256 at a time. Three threads share a batch's, 8 at a time."""
    net, weights = Net(), [normal(2, 512, 3), normal(2, 512, 128) / 12]
    net.LSTM(net.input("x", ["t", "n", 3]), *weights, hidden_size=128, direction="bidirectional")
    sessions = [load(net.model(), threads=threads) for threads in (1, 2, 3)]
    for steps, batch in ((515, 1), (256, 1), (3, 9), (17, 9)):
        feed = {"x": normal(steps, batch, 3)}
        first, *others = (run(session, **feed) for session in sessions)
        assert_close(first, onnxruntime_result(net.model(), feed), 1e-4, floor=1)
        assert all(np.array_equal(first[0], y) for (y,) in others)


@pytest.mark.unsimulated
@pytest.mark.parametrize("length", [1, 12, 1031, 2400, 4200])
def test_fourier_transforms(length):
    x = normal(2, length, 2)
    exact = np.fft.fft(x.astype(float) @ [1, 1j])
    y = apply("DFT", x)
    assert_close([y], [np.stack([exact.real, exact.imag], -1).astype(np.float32)])
    assert_close([apply("DFT", y, inverse=1)], [x])


def test_sorting_puts_nan_last(any_device):
    x = np.float32([1, np.nan, -np.inf, 1, np.inf, np.nan])
    for largest, order in ((0, [2, 0, 3, 4, 1, 5]), (1, [1, 5, 4, 0, 3, 2])):
        model, feed = one_node("TopK", x, [6], largest=largest, outputs=2)
        assert run(load(model), **feed)[1].tolist() == order


@pytest.mark.unsimulated
def test_scattering_leaves_its_data_alone_and_checks_indices(any_device):
    net = Net()
    data = net.Exp(net.input("x", ["n", 11]))
    rows = net.ScatterND(data, net.input("i", [2, 1], np.int64), normal(2, 11), name="put")
    session, expected = net.session(rows, net.Sub(data, rows)), np.exp(normal(4, 11))
    with pytest.raises(onnxjit.Error, match=r"'put' failed on input.*index 4 is out of range"):
        run(session, x=normal(4, 11), i=[[0], [4]])
    expected[[-1, 1]] = normal(2, 11)
    assert_close(
        run(session, x=normal(4, 11), i=[[-1], [1]]), [expected, np.exp(normal(4, 11)) - expected]
    )


@pytest.mark.unsimulated
def test_random_numbers(any_device):
    net = Net()
    x = net.input("x", ["n"])
    draws = [
        net.RandomNormalLike(x, mean=3.0, scale=2.0, **seed) for seed in ({}, {}, {"seed": 1.0})
    ]
    draws += [
        net.RandomUniformLike(x, low=-1.0),
        net.Multinomial(np.log(np.float32([[1, 1e-30, 3]])), sample_size=40_000),
    ]
    first, second = (net.session(*draws) for _ in range(2))
    (a, b, seeded, uniform, picks), again, other = (
        run(s, x=normal(40_000)) for s in (first, first, second)
    )
    for sample in (a, b, seeded):
        standard = (sample - 3) / 2
        np.testing.assert_allclose([np.mean(standard**n) for n in (1, 2, 3)], [0, 1, 0], atol=0.12)
    assert (
        np.abs(
            np.corrcoef([a, b, np.roll(a, 1), again[0], other[0], seeded, again[2]]) - np.eye(7)
        ).max()
        < 0.04
    )
    np.testing.assert_array_equal(seeded, other[2])
    assert -1 <= uniform.min() < -0.99 and 0.99 < uniform.max() < 1
    np.testing.assert_allclose(np.bincount(picks[0]) / 40_000, [0.25, 0, 0.75], atol=0.02)


@pytest.mark.unsimulated
@pytest.mark.parametrize("operator", ["MatMul", "Gemm", "Conv"])
def test_products_between_dequantizations_are_exact(operator):
    """Float32 would lose the 1 beside sums of 2**24 and more, which then cancel."""
    depth, net = 4097, Net()
    x, w = np.full(depth, 255, np.uint8), np.repeat(np.int8([127, 1, -127]), [2048, 1, 2048])
    x[2048], shape = 1, (1, depth, *[1, 1] * (operator == "Conv"))
    a = net.DequantizeLinear(net.input("x", shape, np.uint8), 0.1, np.uint8(0))
    pair = np.stack([w, w]).reshape(2, *shape[1:])
    b = net.DequantizeLinear(
        pair.T if operator == "MatMul" else pair, [0.3, 0.7], axis=int(operator == "MatMul")
    )
    getattr(net, operator)(a, b, **{"transB": 1} if operator == "Gemm" else {})
    np.testing.assert_allclose(
        run(net.session(), x=x.reshape(shape))[0].ravel(), [0.03, 0.07], rtol=1e-6
    )


@pytest.mark.unsimulated
@pytest.mark.parametrize("depth", [33_025, 40_000])
def test_a_product_between_dequantizations_does_not_overflow(depth):
    net, x = Net(), np.full((1, depth), 255, np.uint8)
    net.MatMul(*(net.DequantizeLinear(y, 1.0) for y in (net.input("x", x.shape, x.dtype), x.T)))
    np.testing.assert_allclose(run(net.session(), x=x)[0], [[255 * 255 * depth]], rtol=1e-3)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [[1, 1, 3, 2], [2, 1, 2, 4, 3]])
def test_affine_grid_also_of_one_image(size, align_corners):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    check(*one_node("AffineGrid", theta, size, align_corners=align_corners))
