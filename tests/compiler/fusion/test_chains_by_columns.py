"""Projections of one input run as one kernel, with the bits that they have one by one."""

import numpy as np
import pytest
from support import Net, assert_close, engines, load, normal, run

from onnxjit.compiler.kernels.cpu.chains import costs

DEPTH = 96


def linear(net, x, width, depth=DEPTH):
    random, blocks = np.random.default_rng(len(net.graph.node)), -(-depth // 32)
    codes = random.integers(0, 256, (width, blocks, 16), np.uint8)
    scales = random.uniform(0.01, 0.03, (width, blocks)).astype(np.float32)
    form = {"K": depth, "N": width, "block_size": 32, "accuracy_level": 4}
    return net.MatMulNBits(x, codes, scales, domain="com.microsoft", **form)


def norm(net, x, depth=DEPTH):
    return net.LayerNormalization(x, normal(depth), normal(depth))


def gate(net, x, linear=linear):
    y = norm(net, x)
    left, right = linear(net, y, 1000), linear(net, y, 1000)
    hidden = net.Mul(net.Mul(left, net.Sigmoid(left)), right)
    return [linear(net, norm(net, hidden, 1000), 300, 1000)]


def three_widths(net, x, linear=linear):
    y = norm(net, x)
    return [net.Softmax(linear(net, y, width)) for width in (1100, 133, 260)]


def six_products(net, x):
    return [linear(net, x, 40) for _ in range(6)]


def norm_is_an_output(net, x):
    y = norm(net, x)
    return [y, linear(net, y, 70), linear(net, y, 70)]


def norm_is_a_residual(net, x):
    y = norm(net, x)
    return [net.Add(linear(net, y, DEPTH), y)]


def partner_is_reversed(net, x, linear=linear):
    backwards = net.Slice(linear(net, x, 1000), [-1], [-1001], [2], [-1])
    return [net.Mul(linear(net, x, 1000), backwards)]


def partner_is_reduced(net, x):
    largest = net.ReduceMax(linear(net, x, 1000), [2])
    return [net.Mul(linear(net, x, 1000), largest)]


def strided_rows(net, x, linear=linear):
    y = net.Slice(net.Transpose(x, perm=[1, 0, 2]), [0], [64], [2])
    return [linear(net, y, 500, 64), linear(net, y, 70, 64)]


def heads_of(net, y, first, count):
    return net.Reshape(
        net.Slice(y, [64 * first], [64 * (first + count)], [2]), [0, 0, count, 2, 32]
    )


def turned(net, heads, axis=3):
    return net.Add(net.Mul(heads, normal(32)), net.Slice(heads, [-1], [-99], [axis], [-1]))


def rotary(net, x, linear=linear):
    y = linear(net, norm(net, x), 64 * 14)
    return [turned(net, heads_of(net, y, *heads)) for heads in ((0, 9), (9, 3))]


def heads_are_mixed(net, x, linear=linear):
    return [turned(net, heads_of(net, linear(net, x, 64 * 14), 2, 9), axis=2)]


def heads_are_shifted(net, x, linear=linear):
    y = net.Slice(linear(net, x, 64 * 14), [40], [999], [2])
    return [turned(net, heads_of(net, y, 0, 9))]


@pytest.mark.parametrize(
    ("build", "maps"), [(rotary, 2), (heads_are_mixed, 0), (heads_are_shifted, 0)]
)
def test_maps_over_heads_join_their_product(build, maps, monkeypatch):
    net = Net()
    session = load(model := net.model(*build(net, net.input("x", ["batch", "tokens", DEPTH]))))
    (detail,) = (task.detail for task in session.explain().tasks if task.engine == "block_matmul")
    assert f"{maps} maps over heads" in detail if maps else "over heads" not in detail
    monkeypatch.setattr(costs, "gain", lambda *_: None)
    apart = load(model, threads=1)
    for x in (normal(*rows, DEPTH) for rows in ((2, 101), (1, 1), (3, 1))):
        for ours, same in zip(run(session, x=x), run(apart, x=x), strict=True):
            np.testing.assert_array_equal(ours, same)


@pytest.mark.parametrize(("width", "step"), [(40, 16), (100, 32), (1000, 64)])
def test_a_map_reads_a_last_head_that_the_width_cuts_short(width, step):
    net, x, w = Net(), normal(2, DEPTH), normal(DEPTH, width)
    session = net.session(
        net.Slice(net.MatMul(net.input("x", x.shape), w), [0], [width], [1], [step])
    )
    assert_close(run(session, x=x), [(x @ w)[:, ::step]], 1e-4)


@pytest.mark.parametrize(
    ("build", "kernels", "norms"),
    [
        (gate, 2, 2),
        (three_widths, 1, 1),
        (six_products, 2, 0),
        (norm_is_an_output, 1, 0),
        (norm_is_a_residual, 1, 0),
        (partner_is_reversed, 2, 0),
        (partner_is_reduced, 2, 0),
        (strided_rows, 1, 0),
    ],
)
def test_joined_projections_have_the_same_bits(build, kernels, norms, monkeypatch):
    net = Net()
    model = net.model(*build(net, net.input("x", ["batch", "tokens", DEPTH])))
    feeds = [normal(*rows, DEPTH) for rows in ((2, 101), (1, 1), (3, 1), (1, 5))]
    session = load(model)
    details = [task.detail for task in session.explain().tasks if task.engine == "block_matmul"]
    assert (len(details), sum("after a norm" in x for x in details)) == (kernels, norms)
    joined = [run(session, x=x) for x in feeds]
    monkeypatch.setattr(costs, "gain", lambda *_: None)
    apart, exact = load(model, threads=1), load(model, precision="fma")
    for x, results in zip(feeds, joined, strict=True):
        for ours, same, close in zip(results, run(apart, x=x), run(exact, x=x), strict=True):
            np.testing.assert_array_equal(ours, same)
            assert np.linalg.norm(ours - close) < 0.05 * np.linalg.norm(close)


def stored_as(dtype):
    def dense(net, x, width, depth=DEPTH):
        weights = normal(depth, width, seed=len(net.graph.node)) / 8
        return net.MatMul(x, weights.astype(dtype).astype(np.float32))

    return dense


def in_blocks(net, x, width, depth=DEPTH):
    y = linear(net, x, width, depth)
    (level,) = (x for x in net.graph.node[-1].attribute if x.name == "accuracy_level")
    level.i = 0
    return y


@pytest.mark.parametrize(
    ("build", "layer", "rows", "kernels", "norms"),
    [
        (gate, stored_as(np.float32), (1, 1), 2, 2),
        (three_widths, stored_as(np.float16), (3, 1), 1, 1),
        (three_widths, in_blocks, (1, 2), 1, 1),
        (partner_is_reversed, stored_as(np.float32), (1, 1), 0, 0),
        (strided_rows, stored_as(np.float32), (2, 2), 1, 0),
        (gate, stored_as(np.float32), (1, 5), 0, 0),
    ],
)
def test_float_projections_of_few_rows_are_joined(build, layer, rows, kernels, norms, monkeypatch):
    net, x = Net(), normal(*rows, DEPTH)
    model = net.model(*build(net, net.input("x", x.shape), layer))
    session = load(model)
    joining = "joined_matmul", "decoding_matmul"
    details = [task.detail for task in session.explain().tasks if task.engine in joining]
    assert (len(details), sum("after a norm" in x for x in details)) == (kernels, norms)
    monkeypatch.setattr(costs, "gain", lambda *_: None)
    for ours, same in zip(run(session, x=x), run(load(model, threads=1), x=x), strict=True):
        np.testing.assert_array_equal(ours, same)


def test_integer_projections_of_few_rows_are_joined():
    net, random = Net(), np.random.default_rng(0)
    x, data = net.input("x", [2, 75], np.uint8), random.integers(0, 256, (2, 75), np.uint8)
    weights = [random.integers(-128, 128, (75, width), np.int8) for width in (300, 70)]
    session = net.session(*(net.MatMulInteger(x, w) for w in weights))
    assert engines(session).count("joined_matmul") == 1 and "matmul" not in engines(session)
    for got, w in zip(run(session, x=data), weights, strict=True):
        np.testing.assert_array_equal(got, data.astype(np.int32) @ w)


def test_a_norm_after_the_product_of_a_plain_vector():
    sessions = []
    for shape in ([DEPTH], [1, DEPTH]):
        net = Net()
        sessions.append(net.session(norm(net, linear(net, net.input("x", shape), 40), 40)))
    (y,), (row,) = run(sessions[0], x=normal(DEPTH)), run(sessions[1], x=normal(DEPTH)[None])
    np.testing.assert_array_equal(y, row[0])
