"""`fused_conv`, against a convolution in float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import GPUS, SHAPES, fenced, normal

import onnxjit
from onnxjit import fused_conv

BF16 = ml_dtypes.bfloat16


def convolve(x, w, stride=1, padding=0, dilation=1, groups=1):
    x, w, rank = x.astype(np.float64), w.astype(np.float64), x.ndim - 2
    stride, dilation = (np.broadcast_to(n, rank) for n in (stride, dilation))
    pads = [np.broadcast_to(n, 2) for n in (padding if np.ndim(padding) else [padding] * rank)]
    x = np.pad(x, [(0, 0), (0, 0), *pads])
    counts = (x.shape[2:] - (np.array(w.shape[2:]) - 1) * dilation - 1) // stride + 1
    y = 0
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap * dilation, counts, stride, strict=True)
        under = x[(..., *(slice(a, a + (n - 1) * s + 1, s) for a, n, s in axes))]
        under = under.reshape(len(x), groups, w.shape[1], *counts)
        with np.errstate(invalid="ignore"):
            y = y + np.einsum(
                "ngc...,gkc->ngk...", under, w[(..., *tap)].reshape(groups, -1, w.shape[1])
            )
    return y.reshape(len(x), len(w), *counts)


def channels_last(x):
    return np.moveaxis(fenced(np.moveaxis(x, 1, -1)), -1, 1)


def integers(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def assert_near(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


@pytest.fixture
def device(any_target):
    return "opencl:0" if any_target in SHAPES else any_target if any_target in GPUS else "cpu"


def settings(engine, thoroughly):
    """Every combination, or else every value of every knob in as few as it takes."""
    lists = engine.knobs.values()
    cycled = zip(*(itertools.cycle(values) for values in lists), strict=True)
    few = itertools.islice(cycled, max(map(len, lists))) if lists else [()]
    rows = itertools.product(*lists) if thoroughly else few
    return [dict(zip(engine.knobs, row, strict=True)) for row in rows]


_PROBLEMS = {
    "3x3": ((2, 20, 11, 14), (40, 20, 3, 3), {"padding": 1}),
    "few filters": ((1, 32, 9, 10), (6, 32, 2, 2), {"padding": [(0, 1), (1, 0)]}),
    "long": ((1, 16, 150), (20, 16, 5), {"padding": 6, "dilation": 3}),
    "deep": ((1, 600, 3, 5), (70, 600, 1, 1), {"stride": (1, 2)}),
    "depthwise": ((1, 20, 9, 17), (20, 1, 3, 3), {"padding": 1, "groups": 20}),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, np.float32) for name in _PROBLEMS), ("3x3", np.int8)]
)
def test_every_engine_at_every_knob(name, dtype, device, request):
    image, weights, window = _PROBLEMS[name]
    make = normal if dtype == np.float32 else integers
    x, w, bias = channels_last(make(*image)), make(*weights), normal(weights[0])
    if name == "deep":
        w = w.astype(BF16).astype(np.float32)  # which gives the knob `weights` a second value
    sums = convolve(x, w, **window)
    z = channels_last(normal(*sums.shape))
    expected = np.maximum(0.5 * sums - 2 * z + bias.reshape(-1, *[1] * (x.ndim - 2)), 0)
    options = window | {"alpha": 0.5, "alpha2": -2, "activation": "relu", "out_dtype": np.float32}
    for engine in fused_conv(x, w, bias, z, device=device, **options).engines:
        for knobs in settings(engine, request.config.getoption("--every-knob")):
            pins = {"device": device, "engine": engine.name, "knobs": knobs}
            plan = fused_conv(x, w, bias, z, **options, **pins)
            assert (plan.engine, plan.knobs) == (engine.name, knobs)
            assert engine.name in [task.engine for task in plan.explain().tasks]
            assert_near(plan(x, z), expected)


@pytest.mark.parametrize(
    ("taps", "outputs", "stride"),
    [
        *[((2,), 3, 1), ((3,), 6, 1), ((4,), 4, 1), ((5,), 6, 1), ((7,), 4, 1), ((9,), 2, 1)],
        *[((1, 7), 3, 1), ((5, 3), 2, 1), ((3, 3), "1x7", 1), ((3, 3), "3x4", 1)],
        *[((3,), 4, 2), ((10,), 3, 4), ((3, 3), 2, (2, 1)), ((2, 3), 2, (3, 2))],
        *[((7, 7), "1x4", 1), ((5, 5), "2x4", 2)],
    ],
)
def test_winograd_sizes(taps, outputs, stride):
    x, w = channels_last(normal(1, 64, *[29] * len(taps))), normal(16, 64, *taps)
    plan = fused_conv(x, w, padding=1, stride=stride, engine="winograd", knobs={"outputs": outputs})
    assert_near(plan(x), convolve(x, w, padding=1, stride=stride))


def test_winograd_keeps_nan_and_infinity_within_their_windows():
    x, w = normal(1, 16, 13, 14), normal(24, 16, 3, 3)
    x[0, 3, 5, 5], x[0, 7, 0, 13], x[0, 0, 11, 2] = np.nan, np.inf, 3e37
    y, expected = fused_conv(x, w, padding=1, engine="winograd")(x), convolve(x, w, padding=1)
    assert np.isnan(y).sum() == 9 * 24 and np.isinf(y).sum() == 4 * 24
    assert_near(y, expected)
    assert_near(y[:, :, :8], expected[:, :, :8])


@pytest.mark.parametrize(
    ("image", "weights", "window"),
    [
        ((2, 6, 19), (4, 3, 4), {"groups": 2, "stride": 3, "padding": [(2, 0)]}),
        ((1, 3, 12, 9), (8, 3, 3, 2), {"dilation": (2, 3), "padding": (1, 2)}),
        ((1, 8, 4, 5, 6), (5, 8, 2, 3, 3), {"stride": (1, 2, 1), "padding": 1}),
    ],
)
def test_convolution_is_correlation_with_the_window_flipped(image, weights, window, device):
    x, w = normal(*image), normal(*weights)
    flipped = np.flip(w, range(2, w.ndim))
    plan = fused_conv(x, flipped, mode="convolution", device=device, **window)
    assert_near(plan(x), convolve(x, w, **window))


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "tolerance"),
    [
        (np.float64, None, 1e-13),
        (np.float16, None, 1e-3),
        (np.float16, np.float32, 1e-5),
        (BF16, None, 8e-3),
        (BF16, "float32", 1e-5),
    ],
)
def test_floats(dtype, out_dtype, tolerance, any_device):
    x, w, bias = normal(1, 32, 12, 12, dtype=dtype), normal(32, 32, 3, 3, dtype=dtype), normal(32)
    y = fused_conv(x, w, bias, out_dtype=out_dtype, device=any_device)(x)
    assert y.dtype == (out_dtype or dtype)
    assert_near(y, convolve(x, w) + bias.reshape(-1, 1, 1), tolerance)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 2), (6, 2), (8, 8)])
def test_bytes_are_exact_and_then_rounded_and_saturated(channels, groups, dtype, any_device):
    x, w = integers(2, channels, 7, 8, dtype=dtype), integers(8, channels // groups, 3, 3)
    sums, options = convolve(x, w, padding=1, groups=groups), {"groups": groups, "padding": 1}
    plan = fused_conv(x, w, alpha=1 / 128, out_dtype=np.int8, device=any_device, **options)
    expected = np.clip(np.rint(sums / 128), -128, 127).astype(np.int8)
    assert {-128, 127} < set(expected.flat)
    np.testing.assert_array_equal(plan(x), expected, strict=True)


def test_channel_vectors(any_device):
    def vectors(x):
        return np.moveaxis(x.reshape(len(x), -1, 4, *x.shape[2:]), 2, -1).copy()

    x, w, z = integers(2, 8, 5, 6), integers(12, 8, 3, 3), integers(2, 12, 3, 4)
    expected = np.clip(np.rint(convolve(x, w) / 512 + z), -128, 127).astype(np.int8)
    x, z = vectors(x), vectors(z)
    for weights in (w, vectors(w)):
        plan = fused_conv(x, weights, z=z, alpha=1 / 512, vector=4, device=any_device)
        np.testing.assert_array_equal(plan(x, z), vectors(expected), strict=True)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu6", lambda y: np.clip(y, 0, 6)),
        ("leaky_relu", lambda y: np.maximum(y, 0.01 * y)),
        ("elu", lambda y: np.where(y < 0, np.expm1(y), y)),
        ("tanh", np.tanh),
        ("silu", lambda y: y / (1 + np.exp(-y))),
        ("hard_sigmoid", lambda y: np.clip(0.2 * y + 0.5, 0, 1)),
        ("hard_swish", lambda y: y * np.clip(y / 6 + 0.5, 0, 1)),
        ("mish", lambda y: y * np.tanh(np.log1p(np.exp(y)))),
    ],
)
def test_activations(name, function):
    x, w = normal(1, 8, 30), normal(8, 8, 3)
    assert_near(fused_conv(x, w, activation=name)(x), function(convolve(x, w)))


def test_strides_and_out(any_device):
    x, w = normal(2, 16, 6, 7), normal(16, 16, 3, 3)
    expected = convolve(x, w, padding=1) + x
    roomy = np.zeros((2, 20, 6, 14), np.float32)
    roomy[:, 2:18, :, ::-2] = x
    views = [x, channels_last(x), roomy[:, 2:18, :, ::-2]]
    for described in views[:2]:
        plan = fused_conv(described, w, z=described, padding=1, device=any_device)
        assert plan(x, x).strides == described.strides
        for given, z in zip(views, reversed(views), strict=True):
            for out in (np.empty_like(x), channels_last(x), roomy.copy()[:, :16, :, :7]):
                assert plan(given, z, out=out) is out
                assert_near(out, expected)
        own = described.copy(order="K")
        assert_near(plan(own, own, out=own), expected)


def test_intermediates_take_no_memory_and_the_weights_are_copied():
    x, w = channels_last(normal(4, 32, 64, 64)), normal(32, 32, 1, 1)
    plan, expected = fused_conv(x, w, normal(32) * 0, x, threads=2), convolve(x, w) + x
    w[:] = 0
    assert len(plan.explain().tasks) == 1 and 0 < plan.workspace < x.nbytes // 8
    assert_near(plan(x, x), expected)
    assert fused_conv(np.ascontiguousarray(x), w, engine="conv").workspace >= x.nbytes


def test_device_buffers():
    device, x, w = onnxjit.devices.get("opencl:0"), normal(1, 8, 6, 6), normal(4, 8, 3, 3)
    there, out = device.upload(x), device.zeros((1, 4, 4, 4), np.float32)
    assert fused_conv(there, w, device=device)(there, out=out) is out
    assert_near(out.numpy(), convolve(x, w))


def test_an_empty_batch():
    x = normal(0, 8, 6, 6)
    assert fused_conv(x, normal(4, 8, 3, 3))(x).shape == (0, 4, 4, 4)


X, W = normal(1, 8, 6, 6), normal(4, 8, 3, 3)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"engine": "winograd", "stride": 3}, "do not overlap"),
        ({"engine": "winograd", "device": "opencl:0"}, "none of that name"),
        ({"engine": "conv", "knobs": {"speed": 11}}, "no knob 'speed'"),
        ({"engine": "winograd", "knobs": {"outputs": 6}}, r"cannot be 6.*\[.*2"),
        ({"knobs": 3}, "knobs"),
        ({"x": X[0, 0]}, "spatial dims"),
        ({"x": [1.0]}, "NumPy array"),
        ({"x": X.astype(np.int32)}, "type of x"),
        ({"w": W.astype(np.int8)}, "type of w"),
        ({"w": W[:, :5]}, "channels"),
        ({"w": W[0]}, "4 dims"),
        ({"groups": 0}, "groups"),
        ({"stride": (1, 2, 3)}, "each spatial dim"),
        ({"padding": -1}, "padding"),
        ({"dilation": 4}, "too small"),
        ({"bias": normal(5)}, "bias"),
        ({"z": X}, "z must"),
        ({"alpha": "1"}, "alpha"),
        ({"activation": "wobble"}, "activation"),
        ({"mode": "conv"}, "mode"),
        ({"out_dtype": "text"}, "out_dtype"),
        ({"accumulate": "float16"}, "accumulate"),
        ({"vector": 4}, "int8"),
        ({"device": "gpu"}, "no device"),
    ],
)
def test_bad_descriptions(changed, words):
    with pytest.raises(onnxjit.Error, match=words):
        fused_conv(**{"x": X, "w": W} | changed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X[:, :4],), "shape"),
        ((X.astype(np.float64),), "float64"),
        ((X, X), "without z"),
        ((X, None, X), "out"),
        ((X, None, np.broadcast_to(np.float32(0), (1, 4, 4, 4))), "read-only"),
    ],
)
def test_bad_calls(arguments, words):
    with pytest.raises(onnxjit.Error, match=words):
        fused_conv(X, W)(*arguments)


def test_accumulate_is_the_least_type_of_the_sums():
    x, w = np.float32([1e8, 1, -1e8]).reshape(1, 3, 1), np.ones((1, 3, 1), np.float32)
    usual, wide = fused_conv(x, w), fused_conv(x, w, accumulate="float64")
    assert (usual.accumulate, usual(x).item()) == (np.float32, 0)
    assert (wide.accumulate, wide(x).item(), wide(x).dtype) == (np.float64, 1, np.float32)
    x = np.float16([2048, 1, -2048]).reshape(1, 3, 1)
    with pytest.warns(RuntimeWarning, match="No engine has float16 sums, so they are in float32"):
        half = fused_conv(x, w.astype(np.float16), accumulate="float16")
    assert (half.accumulate, half(x).item()) == (np.float32, 1)
