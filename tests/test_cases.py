"""Kinds of fault that other runtimes have shipped, each with the right value."""

import numpy as np
import onnx
import pytest
from support import Net, apply, assert_close, check, engines, load, normal, run

pytestmark = pytest.mark.usefixtures("any_device")

F32 = np.float32


def convolve(x, w):
    """A 3×3 convolution with a padding of 1, in float64."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w).astype(F32)


def conv_net(x, w):
    net = Net()
    return net, net.Conv(net.input("x", x.shape), net.constant(w, "w"), pads=[1] * 4)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 1, 1), (2, 1, 1, 1), (3, 1, 6, 6, 6)])
@pytest.mark.parametrize("fed", [False, True])
def test_an_addend_is_not_a_bias(shape, fed):
    x, w, addend = normal(1, 6, 6, 6), normal(6, 6, 3, 3), normal(*shape)
    net, y = conv_net(x, w)
    net.Add(y, net.input("z", shape) if fed else addend)
    feed = {"x": x, "z": addend} if fed else {"x": x}
    assert_close(run(net.session(), **feed), [convolve(x, w) + addend])


def test_convolutions_that_share_a_weight_keep_their_own_batch_norms():
    x, w = normal(1, 4, 5, 5), normal(4, 4, 3, 3)
    net, first = conv_net(x, w)
    zeros, ones = np.zeros(4, F32), np.ones(4, F32)
    outputs = [
        net.BatchNormalization(y, ones * scale, zeros, zeros, ones, epsilon=0.0)
        for y, scale in ((first, 2), (net.Conv("x", "w", pads=[1] * 4), -5))
    ]
    assert_close(run(net.session(*outputs), x=x), [convolve(x, w) * 2, convolve(x, w) * -5])


def test_a_fused_tensor_is_also_wanted():
    x, w = normal(1, 8, 5, 5), normal(20, 8, 3, 3)
    net, y = conv_net(x, w)
    session = net.session(y, net.Relu(y))
    assert_close(run(session, x=x), [convolve(x, w), np.maximum(convolve(x, w), 0)])
    assert engines(session).count("conv") == 1


def test_a_fed_initializer_wins_in_that_run_only():
    x, w, other = normal(3, 5), normal(5, 4), normal(5, 4, seed=1)
    net = Net()
    net.input("w", w.shape)
    net.MatMul(net.input("x", x.shape), net.Neg(net.constant(w, "w")))
    session = net.session()
    assert [port.name for port in session.get_inputs()] == ["x"]
    for feed, used in (({}, w), ({"w": other}, other), ({}, w), ({"w": -other}, -other)):
        assert_close(run(session, x=x, **feed), [x @ -used])


def test_an_initializer_is_no_input_before_ir_version_4():
    net = Net(opset=8)
    net.input("w", [2])
    net.Add(net.input("x", [2]), net.constant([1.0, 2.0], "w"))
    model = net.model()
    model.ir_version = 3
    with pytest.raises(ValueError, match="no input 'w'"):
        run(load(model), x=normal(2), w=normal(2))


def test_zero_padding_is_not_folded_into_a_max_pool():
    net = Net()
    padded = net.Pad(net.input("x", [1, 1, 3, 3]), [0, 0, 1, 1, 0, 0, 1, 1])
    net.MaxPool(padded, kernel_shape=[2, 2])
    (y,) = run(net.session(), x=np.full((1, 1, 3, 3), -1, F32))
    np.testing.assert_array_equal(y[0, 0], np.pad(np.full((2, 2), -1), 1))


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("value", "via", "to", "expected"),
    [(0.25, "INT32", "BOOL", False), (123456.7, "FLOAT16", "FLOAT", np.inf)],
)
def test_casts_that_lose(value, via, to, expected, constant):
    net, x = Net(), np.full(11, value, F32)
    source = x if constant else net.input("x", [11])
    net.Cast(net.Cast(source, to=getattr(onnx.TensorProto, via)), to=getattr(onnx.TensorProto, to))
    assert run(net.session(), **({} if constant else {"x": x}))[0].tolist() == [expected] * 11


@pytest.mark.parametrize("symbolic", [False, True])
def test_empty_tensors(symbolic):
    product = apply("MatMul", normal(2, 0), normal(0, 3), symbolic=symbolic)
    np.testing.assert_array_equal(product, np.zeros((2, 3)), strict=False)
    total = apply("ReduceSum", normal(2, 0), [1], keepdims=0, symbolic=symbolic)
    assert total.tolist() == [0, 0]
    images = apply("Conv", normal(0, 3, 8, 8), normal(4, 3, 3, 3), constants=[1], symbolic=symbolic)
    assert images.shape == (0, 4, 6, 6)


def test_a_batch_of_zero_between_other_batches():
    net, w = Net(), normal(12, 5)
    net.Softmax(net.MatMul(net.Reshape(net.input("x", ["n", 3, 4]), [0, -1]), w))
    session = net.session()
    assert [run(session, x=normal(n, 3, 4))[0].shape for n in (2, 0, 3)] == [(2, 5), (0, 5), (3, 5)]


def test_an_input_that_is_also_the_residual_is_not_overwritten():
    x, w = normal(1, 32, 20, 20), normal(32, 32, 3, 3) / 17
    net, y = conv_net(x, w)
    for _ in range(2):
        y = net.Add(net.Conv(y, "w", pads=[1] * 4), y)
    expected = convolve(x, w)
    for _ in range(2):
        expected = convolve(expected, w) + expected
    assert_close(run(net.session(), x=x), [expected])


def test_the_caller_owns_every_output():
    net = Net()
    x, c = net.input("x", [3]), net.constant([1.0, 2.0, 3.0])
    total = net.Add(x, c)
    session = net.session(x, c, total, net.Identity(total), net.Identity(x), net.Identity(c))
    fed = np.ones(3, F32)
    first, second = session.run(None, {"x": fed}), session.run(None, {"x": fed})
    expected = [[1, 1, 1], [1, 2, 3], [2, 3, 4], [2, 3, 4], [1, 1, 1], [1, 2, 3]]
    for index, output in enumerate(first):
        assert output.tolist() == expected[index]
        output[:] = -1
    assert fed.tolist() == [1, 1, 1]
    assert [y.tolist() for y in second] == expected
    assert [y.tolist() for y in session.run(None, {"x": fed})] == expected


def test_dim_names_lie():
    net = Net()
    net.Add(net.input("a", ["n", "n"]), net.input("b", ["n", "n"]))
    session = net.session()
    for left, right in (((2, 3), (1, 3)), ((4, 1), (1, 5)), ((3, 3), (3, 3)), ((1, 1), (2, 7))):
        a, b = normal(*left), normal(*right, seed=1)
        assert_close(run(session, a=a, b=b), [a + b])


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::-1, ::-1],
        lambda x: x[::2, ::3],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        unaligned,
        lambda x: x.astype(">f4"),
    ],
)
def test_views_give_what_their_copies_do(view):
    net = Net()
    net.Softmax(net.input("x", ["a", "b"]))
    session, x = net.session(), view(normal(18, 21))
    (expected,) = run(session, x=np.array(x, F32, order="C"))
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_last_window(symbolic):
    x = np.arange(1, 6, dtype=F32).reshape(1, 1, 5)
    window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert apply("AveragePool", x, symbolic=symbolic, **window).ravel().tolist() == [1.5, 3.5, 5]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("constants", [(), (1,)])
def test_negative_indices(symbolic, constants):
    x = np.arange(10, dtype=F32)
    picked = apply("Gather", x, np.array([-1, -10]), symbolic=symbolic, constants=constants)
    assert picked.tolist() == [9, 0]
    assert apply("Slice", x, [9], [0], [0], [-3], symbolic=symbolic).tolist() == [9, 6, 3]


def test_old_softmax_covers_all_trailing_axes():
    x = normal(2, 3, 4)
    expected = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    assert_close([apply("Softmax", x, axis=1, opset=11)], [expected])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("constants", [(), (1,), (0, 1)])
def test_integer_division(dtype, constants):
    least = np.iinfo(dtype).min
    a, b = np.array([-7, 1, least] * 5, dtype), np.array([2, 0, -1] * 5, dtype)
    assert apply("Div", a, b, constants=constants).tolist() == [-3, 0, least] * 5
    assert apply("Mod", a, b, constants=constants).tolist() == [1, 0, 0] * 5


@pytest.mark.parametrize("place", [0, 13, 33, 42])
@pytest.mark.parametrize(
    "compute",
    [
        lambda x: apply("Relu", x),
        lambda x: apply("Max", x, np.ones_like(x)),
        lambda x: apply("Max", np.ones_like(x), x),
        lambda x: apply("Min", 0.5, x),
        lambda x: apply("Clip", x, 0.0, 6.0),
        lambda x: apply("ReduceMax", np.tile(x, (3, 1)), [0], keepdims=0),
        lambda x: apply("ReduceMin", np.diag(x), [1], keepdims=0),
        lambda x: apply("MaxPool", np.stack([x, x * 0 + 1], 1)[None], kernel_shape=[2]).ravel(),
        lambda x: apply("Softmax", np.diag(x))[:, 0],
    ],
)
def test_nan_comes_through(compute, place):
    x = normal(43)
    x[place] = np.nan
    assert np.flatnonzero(np.isnan(compute(x))).tolist() == [place]


def test_nan_comes_through_an_epilogue():
    net, x = Net(), normal(13, 8)
    x[[0, 12], 3] = np.nan
    net.Relu(net.MatMul(net.input("x", x.shape), normal(8, 37)))
    assert np.isnan(run(net.session(), x=x)[0]).sum(1).tolist() == [37] + [0] * 11 + [37]


def test_layer_norm_does_not_cancel():
    x = np.arange(40000, 40004, dtype=F32)[None]
    y = apply("LayerNormalization", x, np.ones(4, F32))
    np.testing.assert_allclose(y[0], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_integer_products_do_not_saturate():
    a, b = np.full((1, 64), 255, np.uint8), np.full((64, 1), 127, np.int8)
    assert apply("MatMulInteger", a, b).tolist() == [[2_072_640]]


@pytest.mark.parametrize("shape", [(1, 300_000, 8), (1, 8, 300_000)])
def test_long_sums_stay_accurate(shape):
    mean = apply("ReduceMean", np.full(shape, 0.1, F32), [int(np.argmax(shape))])
    np.testing.assert_allclose(mean, 0.1, rtol=2e-5)


def test_infinity_reaches_only_the_windows_that_cover_it():
    net, x = Net(), normal(1, 8, 9, 9)
    x[0, :, 4, 4] = np.inf
    net.Conv(net.input("x", x.shape), np.abs(normal(8, 1, 3, 3)), group=8, pads=[1] * 4)
    check(net.model(), {"x": x})
