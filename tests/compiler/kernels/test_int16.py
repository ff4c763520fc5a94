"""The products of `"half"` on x86, which round both operands to int16."""

import numpy as np
import pytest
import support
from hard_numbers import INPUTS, WEIGHTS, draw
from support import Net, engines, load, normal, one_node, run, unfused_result, without_features

from onnxjit.compiler import target
from onnxjit.compiler.kernels.cpu.microkernels.scaled import shorts
from onnxjit.compiler.kernels.cpu.microkernels.scaled.computed import ComputedShorts

HOST = target.host_target()
pytestmark = pytest.mark.skipif(not HOST.has("avx2"), reason="int16 products take AVX2")

BAR = 3e-4


@pytest.fixture(autouse=True)
def on_the_processor(monkeypatch):
    monkeypatch.setattr(support, "PROVIDERS", ["CPUExecutionProvider"])


@pytest.fixture(autouse=True)
def int16_pays(monkeypatch):
    """Whichever processor runs the tests."""
    monkeypatch.setenv("ONNXJIT_AMX", "0")
    monkeypatch.setattr(shorts, "gain_of", lambda _: 2)
    monkeypatch.setattr(ComputedShorts, "fewest_tokens", staticmethod(lambda *_: 8))


@pytest.fixture(params=["paired", "plain", "avx2"] if HOST.has("avx512vnni") else ["plain"])
def processor(request, monkeypatch):
    monkeypatch.setattr(target.Target, "adds_beside_fma", request.param == "paired")
    if request.param == "avx2":
        without_features(monkeypatch, "avx512 avxvnni")
    return request.param


def worst_row(got, wanted):
    """The relative L2 error of the finite outputs. All others must be the same."""
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    got, wanted = (np.where(finite, x, 0).astype(float) for x in (got, wanted))
    sizes = np.linalg.norm(wanted, axis=-1)
    return (np.linalg.norm(got - wanted, axis=-1) / np.where(sizes > 0, sizes, 1e-300)).max()


def product(x, w):
    with np.errstate(invalid="ignore"):
        return x.astype(float) @ w


def matmul(w, rows="rows", **options):
    net = Net()
    net.MatMul(net.input("x", [rows, len(w)]), w)
    return net.session(precision="half", **options)


def test_the_worst_row_of_hard_inputs(processor):
    w = normal(301, 150) / 16
    session = matmul(w)
    assert engines(session) == ["int16_matmul"]
    assert ("paired" in str(session.explain())) == (processor == "paired")
    for name in INPUTS.keys() - {"subnormal"}:
        x = draw(INPUTS, name, (23, 301))
        x[3], x[5], x[7] = 0, normal(301) * 1e-30, normal(301) * 1e30
        assert worst_row(run(session, x=x)[0], product(x, w)) < BAR, name


def test_no_sum_overflows(processor):
    """Each row is a column, or its largest weight alone, so it meets that as fully as it can."""
    w = normal(256, 256) / 16
    w[range(128), range(128)] = np.linspace(-2, 2, 128)
    session, rows = matmul(w), [w.T, -w.T, np.eye(256, dtype=np.float32), np.sign(w.T)]
    x = np.concatenate([*rows, np.where(np.abs(w.T) > 0.15, w.T, 0)])
    assert engines(session) == ["int16_matmul"]
    assert worst_row(run(session, x=x)[0], product(x, w)) < 1e-3


@pytest.mark.parametrize("name", ["scaled features", "scaled filters", "dead filter", "sparse"])
def test_weights_of_very_different_scales(name):
    """Small weights may have large inputs, and a small filter counts as much as any."""
    w = draw(WEIGHTS, name, (150, 301)).T
    x = normal(23, 301) / (np.abs(w).mean(1) if name == "scaled features" else 1)
    session, filters = matmul(w), np.linalg.norm(w, axis=0) if name == "scaled filters" else 1
    assert engines(session) == ["int16_matmul"]
    assert worst_row(run(session, x=x)[0] / filters, product(x, w) / filters) < BAR


@pytest.mark.parametrize("name", ["ones", "selection", "whole"])
def test_weights_that_give_exact_sums_keep_them(name):
    w, x = draw(WEIGHTS, name, (150, 301)).T, draw(INPUTS, "whole", (23, 301))
    np.testing.assert_array_equal(run(matmul(w), x=x)[0], product(x, w))


def test_a_row_has_the_same_bits_in_any_batch_and_at_any_thread_count(processor):
    w, x = normal(530, 200), normal(140, 530)
    x[1, 7] = np.inf
    sessions = [matmul(w, threads=n) for n in (1, 3)]
    (whole,) = run(sessions[0], x=x)
    assert worst_row(whole, product(x, w)) < BAR
    for rows in (1, 2, 3, 4, 5, 9, 16, 140):
        for session in sessions:
            np.testing.assert_array_equal(run(session, x=x[:rows])[0], whole[:rows])
    np.testing.assert_array_equal(run(matmul(w, rows=1), x=x[:1])[0], whole[:1])


@pytest.mark.parametrize("depth", [24, 130])
def test_a_shallow_product_ends_in_registers_unless_a_row_is_not_finite(depth):
    net, w, bias, x = Net(), normal(depth, 200), normal(200), normal(41, depth)
    net.Relu(net.Add(net.MatMul(net.input("x", x.shape), w), bias))
    session = net.session(precision="half")
    assert engines(session) == ["int16_matmul"]
    (finite,) = run(session, x=x)
    x[9, 3] = np.inf
    (got,) = run(session, x=x)
    assert worst_row(got, np.maximum(product(x, w) + bias, 0)) < BAR
    np.testing.assert_array_equal(np.delete(got, 9, 0), np.delete(finite, 9, 0))


@pytest.mark.parametrize("rows", [1, 3])
def test_joined_projections_each_take_their_own_factors(rows):
    net, x = Net(), normal(rows, 200)
    normalized = net.LayerNormalization(net.input("x", x.shape), normal(200))
    gate, up = (draw(WEIGHTS, "scaled features", (260, 200), seed).T for seed in (0, 1))
    net.Mul(net.Relu(net.MatMul(normalized, gate)), net.MatMul(normalized, up))
    session = net.session(precision="half")
    assert engines(session) == ["joined_int16_matmul"]
    assert worst_row(run(session, x=x)[0], unfused_result(net.model(), {"x": x})[0]) < BAR


@pytest.mark.parametrize(("rows", "stored"), [(1, np.float32), (1, np.float16), (64, np.float32)])
def test_weights_take_two_bytes(rows, stored, tmp_path):
    w = normal(1024, 1024).astype(stored).astype(np.float32)
    matmul(w, rows).save(path := tmp_path / "half.plan")
    assert path.stat().st_size - w.nbytes < 2.1 * w.size  # the file also has the model


def test_each_expert_of_a_mixture():
    weights = normal(3, 200, 170) / 16, normal(3, 170, 200)
    x, logits = normal(21, 170), normal(21, 3)
    given = x, logits, weights[0], normal(3, 200), weights[1], normal(3, 170)
    model, feed = one_node("MoE", *given, constants=range(2, 6), k=1, domain="com.microsoft")
    session = load(model, precision="half")
    assert engines(session).count("int16_matmul") == 2
    assert worst_row(run(session, **feed)[0], unfused_result(model, feed)[0]) < 2 * BAR


@pytest.mark.parametrize(
    ("channels", "filters", "form"),
    [
        (70, 90, {"strides": [2, 2], "pads": [1] * 4}),
        (132, 140, {"group": 2, "dilations": [2, 1]}),
        (42, 200, {"group": 2, "strides": [2, 2], "pads": [1] * 4}),  # its taps are joined
    ],
)
def test_convolutions(channels, filters, form):
    x, w = normal(2, channels, 9, 7), normal(filters, channels // form.get("group", 1), 3, 2)
    x[0, 5, 4, 4], x[1, 9, 2, 2], x[1, :, 6:] = np.inf, np.nan, 0
    model, feed = one_node("Conv", x, w, constants=[1], **form)
    session = load(model, precision="half")
    assert "int16_conv" in engines(session)
    got, wanted = run(session, **feed)[0], unfused_result(model, feed)[0]
    assert worst_row(np.moveaxis(got, 1, -1), np.moveaxis(wanted, 1, -1)) < BAR


def attention(tokens="t", size=73, is_causal=False, turned=False):
    """With a mask that is fed, or a causal one. Turned values have their keys side by side."""
    net, shape = Net(opset=23), [1, 2, tokens, size]
    q, k = (net.input(name, shape) for name in "qk")
    v = net.input("v", [1, 2, size, tokens] if turned else shape)
    v = net.Transpose(v, perm=[0, 1, 3, 2]) if turned else v
    if is_causal:
        net.Attention(q, k, v, is_causal=1)
    else:
        scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), np.float32(0.12))
        net.MatMul(net.Softmax(net.Add(scores, net.input("mask", [tokens]))), v)
    return net


def attended(tokens, size=73):
    """Every fifth key is masked."""
    feed = {name: normal(1, 2, tokens, size, seed=seed) for seed, name in enumerate("qkv")}
    return feed | {"mask": np.where(np.arange(tokens) % 5 == 3, -np.inf, 0).astype(np.float32)}


def attention_error(net, session, feed, scales=1):
    with np.errstate(all="ignore"):
        return worst_row(
            run(session, **feed)[0] / scales, unfused_result(net.model(), feed)[0] / scales
        )


HARD_ATTENTION = [
    ("v", np.s_[..., 3, :], 1e30),
    ("v", np.s_[..., 8, 2], -3e38),
    ("k", np.s_[..., 3, :], 1e15),
    ("k", np.s_[..., 8, 2], 1e30),
    ("v", np.s_[...], 1e-30 * normal(150, 73)),
    ("v", np.s_[...], 1e30 * normal(150, 73)),
    ("mask", np.s_[:130], -80),
    *((name, np.s_[..., 20:140, :], 0) for name in "qkv"),
    *((name, np.s_[0, 1, n, 7], x) for name in "qkv" for n in (3, 140) for x in (np.inf, np.nan)),
    *(("mask", np.s_[9], x) for x in (np.inf, np.nan)),
]


@pytest.mark.parametrize("lacks", ["", "avx512 avxvnni"])
def test_attention(lacks, monkeypatch):
    without_features(monkeypatch, lacks)
    monkeypatch.setattr(target.Target, "adds_beside_fma", True)
    session = (net := attention()).session(precision="half")
    assert engines(session) == ["int16_attention"]
    assert attention_error(net, session, attended(7)) < 1e-6  # which is too short to round
    for tokens in (8, 33, 128, 301):
        assert 1e-5 < attention_error(net, session, attended(tokens)) < BAR
    for number, (name, where, x) in enumerate(HARD_ATTENTION):
        (feed := attended(150))[name][where] = x
        assert attention_error(net, session, feed) < 1e-3, number
    feed = attended(150)
    feed["q"], feed["k"] = feed["q"] * 1e25, feed["k"] * 1e-25
    assert attention_error(net, session, feed) < BAR
    feed, scales = attended(150), np.where(np.arange(73) == 5, 300, 1).astype(np.float32)
    assert attention_error(net, session, feed | {"v": feed["v"] * scales}, scales) < 1e-3


def test_attention_of_a_fixed_length_with_turned_values():
    net, feed = attention(277, 32, turned=True), attended(277, 32)
    feed["v"][..., 3, :] = 1e30
    feed["v"] = feed["v"].swapaxes(2, 3).copy()
    session = net.session(precision="half")
    assert engines(session) == ["int16_attention"] and attention_error(net, session, feed) < BAR


def test_causal_attention_has_the_same_bits_at_any_thread_count():
    net, feed = attention(is_causal=True), attended(301)
    del feed["mask"]
    feed["v"][..., 290, :] *= 1e20
    one, many = (net.session(precision="half", threads=n) for n in (1, 5))
    assert engines(one)[-1] == "int16_attention" and attention_error(net, one, feed) < BAR
    np.testing.assert_array_equal(run(one, **feed)[0], run(many, **feed)[0])
