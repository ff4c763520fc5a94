"""Each engine at sizes that cross its tile, slice and block edges, on every kind of target."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    GPUS,
    Net,
    assert_close,
    check,
    device,
    engines,
    load,
    normal,
    one_node,
    run,
    unfused_result,
)

from onnxjit.compiler.target import Target
from onnxjit.devices.device import backend_of

pytestmark = pytest.mark.usefixtures("any_target")


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 17, 1), (1, 777, 1001), (5, 3, 17), (49, 960, 24), (300, 400, 530), (1100, 16, 96)],
)
def test_matmul(rows, depth, columns, constant, any_target):
    a, b, bias = normal(rows, depth), normal(depth, columns), normal(columns)
    net = Net()
    right = b if constant else net.input("b", [None, None])
    y = net.Add(net.MatMul(net.input("a", ["rows", depth]), right), bias)
    session = net.session(net.Relu(y))
    feed = {"a": a} if constant else {"a": a, "b": b}
    expected = np.maximum(a.astype(np.float64) @ b + bias, 0).astype(np.float32)
    assert_close(run(session, **feed), [expected])
    *copies, last = engines(session)
    assert last == "matmul" and not (copies and (constant or any_target not in GPUS))


def test_few_rows_take_the_alternative_and_keep_their_bits(compiles):
    net, a, b = Net(), normal(2, 9, 333), normal(2, 333, 300)
    session = net.session(net.Tanh(net.MatMul(net.input("a", [2, "rows", 333]), b / 20)))
    (whole,) = run(session, a=a)
    assert_close([whole], [np.tanh(a @ b / 20)], floor=1)
    for rows in range(1, 7):
        np.testing.assert_array_equal(run(session, a=a[:, :rows])[0], whole[:, :rows])
    assert len(compiles) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_a_fixed_few_rows(dtype, any_target):
    a, b = (np.abs(normal(*x) * 2).round().astype(dtype) for x in ((2, 3, 77), (2, 77, 141)))
    model, feed = one_node("MatMulInteger" if dtype == np.uint8 else "MatMul", a, b, constants=[1])
    session = load(model)
    np.testing.assert_array_equal(run(session, **feed)[0], a.astype(int) @ b.astype(int))
    is_processor = any_target == "opencl" and backend_of(device("opencl:0")).traits.serial
    assert ("few_rows" in engines(session)) == (any_target in GPUS and not is_processor)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "has_zeros"), [(4, 32, 96, 0), (8, 32, 75, 1), (2, 16, 64, 1)]
)
def test_blocks_of_weights_times_int8(bits, block, depth, has_zeros, any_target):
    """Activations that int8 holds exactly give the float32 product."""
    random, net, blocks = np.random.default_rng(0), Net(), -(-depth // block)
    codes = random.integers(0, 256, (70, blocks, block * bits // 8), np.uint8)
    zeros = random.integers(0, 256, (70, -(-blocks * bits // 8)), np.uint8) if has_zeros else ""
    codes[0] = 255  # with a row of 127, the greatest sum
    form = {"K": depth, "N": 70, "bits": bits, "block_size": block, "domain": "com.microsoft"}
    given = net.input("x", ["rows", depth]), codes, normal(70, blocks), zeros
    session = net.session(net.MatMulNBits(*given, accuracy_level=4, **form))
    x = random.integers(-127, 128, (107, depth)).astype(np.float32)
    x[:, ::block], x[1, :32], x[3] = 127, 0, 127
    x *= 2.0 ** random.integers(-9, 9, (107, 1))
    (whole,), (exact,) = run(session, x=x), run(load(net.model(), precision="fma"), x=x)
    assert any_target in GPUS or bits == 8 or engines(session) == ["block_matmul"]
    assert (np.linalg.norm(whole - exact, axis=1) < 1e-5 * np.linalg.norm(exact, axis=1)).all()
    if any_target not in GPUS:
        for rows in (1, 2, 3, 5):
            np.testing.assert_array_equal(run(session, x=x[:rows])[0], whole[:rows])
        x[2, 40] = np.nan
        assert np.isnan(run(session, x=x[:4])[0]).all(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(("rows", "size", "length"), [(1, 64, 128), (5, 21, 301), (16, 80, 1)])
def test_few_queries_and_a_cache(rows, size, length, any_target):
    net, q = Net(), normal(2, rows, 1, size)
    k, v = (net.input(x, [2, 1, "length", size]) for x in "kv")
    scores = net.MatMul(net.input("q", q.shape), net.Transpose(k, perm=[0, 1, 3, 2]))
    net.MatMul(net.Softmax(net.Mul(scores, 0.1)), v)
    feed = {x: normal(2, 1, length, size, seed=ord(x)) for x in "kv"}
    session = check(net.model(), feed | {"q": q}, floor=0.1)
    assert any_target in GPUS or engines(session) == ["keys", "rows", "values", "values"]


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.int64])
def test_matmul_in_other_types(dtype):
    a, b = (np.round(normal(*shape) * 2).astype(dtype) for shape in ((3, 13, 21), (3, 21, 19)))
    model, feed = one_node("MatMul", a, b)
    np.testing.assert_array_equal(run(load(model), **feed)[0], a @ b, strict=True)


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 3, 37, 41), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((1, 3, 32, 48), (40, 3, 16, 16), {"strides": [16, 16]}),
        ((1, 130, 9, 10), (70, 130, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 520, 5, 4), (18, 520, 2, 3), {"pads": [0, 2, 1, 0], "dilations": [1, 2]}),
        ((3, 24, 30, 29), (48, 24, 1, 1), {"strides": [2, 3]}),
        ((2, 12, 11, 13), (18, 4, 3, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((1, 9, 700), (16, 9, 11), {"pads": [25, 25], "dilations": [5]}),
        ((1, 8, 5, 6, 7), (8, 8, 3, 2, 3), {"auto_pad": "SAME_UPPER"}),
        ((2, 40, 15, 16), (40, 1, 3, 3), {"group": 40, "pads": [0, 0, 1, 1], "strides": [2, 2]}),
        ((1, 19, 14, 14), (38, 1, 5, 5), {"group": 19, "pads": [4] * 4, "dilations": [2, 2]}),
        ((1, 16, 90), (16, 1, 31), {"group": 16, "pads": [15, 15]}),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_convolution(image, weights, attributes, symbolic):
    operands = normal(*image), normal(*weights), normal(weights[0])
    model, feed = one_node("Conv", *operands, constants=(1, 2), symbolic=symbolic, **attributes)
    check(model, feed, floor=np.prod(weights[1:]) ** 0.5)  # Winograd's error follows a typical sum


def test_few_filters_are_stored_channels_first_across_images():
    net = Net()
    x = net.Transpose(net.input("x", ["n", "h", "w", 16]), perm=[0, 3, 1, 2])
    net.Conv(x, normal(3, 16, 1, 1), normal(3))
    assert engines(check(net.model(), {"x": normal(5, 7, 9, 16)})) == ["conv"]


@pytest.mark.parametrize(("groups", "each"), [(11, 2), (9, 4), (5, 8)])
@pytest.mark.parametrize(
    "attributes", [{"pads": [1] * 4}, {"strides": [2, 2], "dilations": [1, 2]}]
)
def test_narrow_groups(groups, each, attributes, any_target):
    net, channels = Net(), groups * each
    x, w = net.input("x", ["n", channels, "h", "w"]), normal(channels, each, 3, 3)
    net.Elu(net.Conv(x, w, normal(channels), group=groups, **attributes))
    used = engines(check(net.model(), {"x": normal(2, channels, 9, 13)}, floor=1))
    assert "grouped" in used or any_target in GPUS or (each == 8 and any_target != "16-lanes")


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 1, 0, 1], "ceil_mode": 1},
        {"kernel_shape": [9, 12], "strides": [4, 1], "auto_pad": "SAME_UPPER"},
    ],
)
def test_pooling(operator, attributes):
    check(*one_node(operator, normal(2, 21, 17, 23), symbolic=True, **attributes))


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("operator", ["ReduceSum", "ReduceMax", "ReduceLogSumExp"])
def test_reductions(operator, axes):
    check(*one_node(operator, normal(5, 67, 131), axes, symbolic=True))


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [3, 3], "pads": [0, 0, 1, 1], "strides": [2, 2]},
        {"kernel_shape": [3, 2], "pads": [7, 0, 6, 1], "dilations": [2, 1]},
        {"kernel_shape": [2, 2], "strides": [3, 3]},
    ],
)
@pytest.mark.parametrize(("taps", "projected"), [(1, True), (3, False)])
def test_band(window, taps, projected, any_target):
    net = Net()
    x = net.input("x", ["n", 3, "h", "w"])
    y = net.Relu(net.Conv(x, normal(20, 3, taps, taps), normal(20), pads=[taps // 2] * 4))
    y = net.HardSwish(net.Conv(y, normal(20, 1, *window["kernel_shape"]), group=20, **window))
    if projected:
        y = net.Conv(y, normal(11, 20, 1, 1))
    for shape in ((1, 3, 67, 75), (3, 3, 5, 4)):
        used = engines(check(net.model(), {"x": normal(*shape)}))
        assert ("band" in used) == (any_target not in GPUS)


@pytest.mark.parametrize("left", [np.uint8, np.int16])
@pytest.mark.parametrize("stored", [np.uint8, np.int8])
def test_quantized_band(left, stored, monkeypatch, any_target):
    monkeypatch.setattr(Target, "quantized", np.dtype(left))
    net, random, limits = Net(), np.random.default_rng(0), np.iinfo(stored)

    def conv(x, *shape, **attributes):
        w, form = random.integers(-60, 60, shape, np.int8), (np.float32(2**-4), stored(100))
        return net.QLinearConv(x, *form, w, np.float32(2**-8), np.int8(0), *form, **attributes)

    y = conv(net.input("x", [1, 16, 56, 56], stored), 96, 16, 1, 1)
    conv(conv(y, 96, 1, 3, 3, group=96, pads=[1] * 4), 24, 96, 1, 1)
    feed = {"x": random.integers(limits.min, limits.max, (1, 16, 56, 56), stored)}
    session = net.session()
    assert_close(run(session, **feed), unfused_result(net.model(), feed))
    assert ("band" in engines(session)) == (any_target not in GPUS)


def attention_net(width):
    net = Net()
    q, k, v = (net.input(name, ["b", 2, "t" if name == "q" else "keys", width]) for name in "qkv")
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), width**-0.5)
    weights = net.Softmax(net.Add(scores, net.input("mask", ["b", 1, "t", "keys"])))
    net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), v)
    return net


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (16, 16), (197, 197), (130, 900)])
@pytest.mark.parametrize("width", [20, 64])
def test_attention(queries, keys, width, any_target):
    mask = np.where(normal(2, 1, queries, keys) > 1, -np.inf, 0).astype(np.float32)
    mask[1, 0, 0] = -np.inf  # a row with nothing to attend to
    feed = {"q": normal(2, 2, queries, width), "mask": mask}
    feed |= {name: normal(2, 2, keys, width, seed=seed) for seed, name in enumerate("kv", 1)}
    *copies, last = engines(check(attention_net(width).model(), feed))
    assert last.endswith("attention")
    assert set(copies) <= ({"map"} if any_target in GPUS else set())


def test_results_have_the_same_bits_at_any_thread_count():
    net = Net()
    y = net.Gelu(net.Conv(net.input("x", [1, 16, 29, 31]), normal(72, 16, 3, 3) / 12, pads=[1] * 4))
    y = net.Relu(net.Conv(y, normal(72, 1, 3, 3), group=72))
    rows = net.Transpose(net.Reshape(y, [72, -1]))
    weights = net.Softmax(net.MatMul(rows, net.Transpose(rows)))
    y = net.Add(net.Mul(net.MatMul(net.MatMul(weights, rows), normal(72, 200)), 0.3), normal(200))
    model, x = net.model(y, net.ReduceSum(y)), normal(1, 16, 29, 31)
    results = [run(load(model, threads=threads), x=x) for threads in (1, 2, 3, 8)]
    assert len({b"".join(y.tobytes() for y in result) for result in results}) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize(("channels", "pixels"), [(2, 5), (3, 531), (4, 48), (19, 300), (300, 9)])
def test_transposing_maps(channels, pixels, dtype):
    net, x = Net(), (normal(2, channels, pixels) ** 2 * 5).astype(dtype)
    turned = net.Transpose(net.input("x", ["n", channels, "pixels"], dtype), perm=[0, 2, 1])
    net.Add(turned, net.input("y", ["n", "pixels", channels], dtype))
    y = x.reshape(2, pixels, channels)
    assert_close(run(net.session(), x=x, y=y), [x.transpose(0, 2, 1) + y])


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16])
def test_weights_that_fit_16_bits_are_kept_so_and_give_the_same_bits(stored, any_target):
    b = normal(700, 90).astype(stored).astype(np.float32)
    nearly = b.copy()
    nearly[-1, -1] *= 1 + 2**-20
    models = (one_node("MatMul", b.T, w, constants=[1], symbolic=True)[0] for w in (b, nearly))
    exact, other = map(load, models)
    for rows in (1, 3, 50):
        (y,), (same,) = (run(session, x0=normal(rows, 700)) for session in (exact, other))
        assert_close([y], [normal(rows, 700) @ b])
        np.testing.assert_array_equal(y[:, :-1], same[:, :-1])
    kept = [
        "16 weights" in x.explain().tasks[-2 if any_target in GPUS else -1].detail
        for x in (exact, other)
    ]
    assert kept == [any_target not in GPUS, False]


@pytest.mark.parametrize("left", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("stored", [np.uint8, np.int8])
def test_quantized_products_are_exact_in_every_form(left, stored, monkeypatch, any_target):
    monkeypatch.setattr(Target, "quantized", np.dtype(left))
    random, limits = np.random.default_rng(0), np.iinfo(stored)

    def integers(*shape):
        return random.integers(limits.min, limits.max, shape, stored, endpoint=True)

    net, a, b, zeros = Net(), integers(2, 7, 133), integers(133, 21), integers(21)
    a[0, 0], b[:, 0] = limits.max, limits.max
    zero = net.input("zero", [], stored)
    product = net.MatMulInteger(net.input("a", ["n", "t", 133], stored), b, zero, zeros)
    x, w, window = integers(2, 8, 9, 6), integers(6, 4, 3, 3), {"pads": [1, 2, 0, 1], "group": 2}
    conv = net.ConvInteger(net.input("x", ["n", 8, "h", "w"], stored), w, zero, zeros[0], **window)
    session, feed = net.session(product, conv), {"a": a, "x": x, "zero": integers()}
    assert_close(run(session, **feed), unfused_result(net.model(product, conv), feed))
    narrow = [task.engine for task in session.explain().tasks if "int8 weights" in task.detail]
    assert any_target in GPUS or sorted(narrow) == ["conv", "matmul"]
