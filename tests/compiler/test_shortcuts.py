"""No engine and no rewrite shows but in the last digits of an output's own sum.

Each product runs on every engine that offers to take it, so a new engine is held to this too.
`ONNXJIT_TEST_SEEDS=20` tries more numbers.
"""

import itertools
import os
from typing import NamedTuple

import numpy as np
import pytest
from hard_numbers import INPUTS, LARGEST, LEAST, WEIGHTS, draw, judge
from support import Net, as_held, engines, flushes, load, normal, one_node, onnxruntime_result, run

from onnxjit.compiler.kernels.cpu.microkernels.scaled.shorts import ShortTile
from onnxjit.compiler.kernels.cpu.winograd import forms as winograd
from onnxjit.compiler.kernels.cpu.winograd.toom_cook import growth
from onnxjit.compiler.kernels.engine import EngineChoice
from onnxjit.compiler.target import host_target
from onnxjit.devices.cpu.amx import matrix_unit
from onnxjit.execution.tuning_results import StoredTuning

SEEDS = range(int(os.environ.get("ONNXJIT_TEST_SEEDS", "1")))
BAR, FMA_BAR = 1e-5, 3e-6
PAIRS_BAR = 2.0**-15
"""The worst case of three bfloat16 products, where one term makes up a sum."""


def convolution(x, w, pads=0, strides=1, dilations=1, group=1):
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0)] * 2 + [(pads, pads)] * rank)
    x, w = x.reshape(len(x), group, -1, *x.shape[2:]), w.reshape(group, -1, *w.shape[1:])
    counts = [n - (t - 1) * dilations for n, t in zip(x.shape[3:], w.shape[3:], strict=True)]
    total = 0
    for tap in np.ndindex(w.shape[3:]):
        starts = (t * dilations for t in tap)
        under = x[(..., *(slice(t, t + n, strides) for t, n in zip(starts, counts, strict=True)))]
        total = total + np.einsum("ngc...,gfc->ngf...", under, w[(..., *tap)])
    return total.reshape(len(x), -1, *total.shape[3:])


def transposed_convolution(x, w, strides, dilations=1):
    spans = [(n - 1) * strides + 1 for n in x.shape[2:]]
    sizes = (n + (t - 1) * dilations for n, t in zip(spans, w.shape[2:], strict=True))
    total = np.zeros((len(x), len(w), *sizes))
    for tap in np.ndindex(w.shape[2:]):
        starts = (t * dilations for t in tap)
        reached = (slice(t, t + n, strides) for t, n in zip(starts, spans, strict=True))
        total[(..., *reached)] += np.einsum("nc...,fc->nf...", x, w[(..., *tap)])
    return total


class Product(NamedTuple):
    x: tuple
    w: tuple
    build: object
    """Takes the net, the input's name, and a function that makes an operand of an array."""
    reference: object
    fed: bool = False


def conv(x, w, fed=False, **how):
    rank = len(x) - 2
    given = {k: v if k == "group" else [v] * rank * (1 + (k == "pads")) for k, v in how.items()}
    return Product(
        x, w, lambda net, x, w: net.Conv(x, w, **given), lambda *z: convolution(*z, **how), fed
    )


def conv_transpose(x, w, **how):
    def build(net, x, w):
        turned = net.Transpose(w, perm=[1, 0, 2, 3])
        return net.ConvTranspose(x, turned, **{k: [v, v] for k, v in how.items()})

    return Product(x, w, build, lambda *z: transposed_convolution(*z, **how))


def matmul(rows, fed=False):
    def build(net, x, w):
        return net.MatMul(x, net.Transpose(w))

    return Product((rows, 80), (40, 80), build, lambda x, w: np.einsum("rk,fk->rf", x, w), fed)


def padded_conv(net, x, w):
    return net.Conv(net.Pad(x, [0, 0, 1, 1] * 2), w)


def joined(net, x, w):
    """Two products of one input, each of which gives half of the result."""
    first, second = (net.MatMul(x, net.Transpose(z)) for z in (w, net.Neg(w)))
    return net.Where(np.arange(64) % 2 == 0, first, net.Neg(second))


def band(net, x, w):
    return net.MaxPool(net.Conv(x, w), kernel_shape=[1, 1], strides=[2, 2])


IMAGE = 1, 32, 14, 17
PRODUCTS = {
    "matmul": matmul(33),
    "fed matmul": matmul(33, fed=True),
    "few rows": matmul(3),
    "joined": matmul(2)._replace(w=(64, 80), build=joined),
    "3x3": conv(IMAGE, (24, 32, 3, 3), pads=1),
    "3x3 by 2": conv(IMAGE, (16, 32, 3, 3), pads=1, strides=2),
    "2x2": conv(IMAGE, (16, 32, 2, 2)),
    "5x5": conv((1, 20, 12, 13), (16, 20, 5, 5), pads=2),
    "line of 3": conv((2, 32, 70), (32, 32, 3), pads=1),
    "dilated line of 7": conv((1, 40, 90), (16, 40, 7), pads=9, dilations=3),
    "shallow": conv((1, 3, 14, 17), (16, 3, 3, 3), pads=1, strides=2),
    "after a Pad": conv(IMAGE, (24, 32, 3, 3), pads=1)._replace(build=padded_conv),
    "grouped": conv(IMAGE, (32, 4, 3, 3), pads=1, group=8),
    "wide groups": conv((2, 48, 9, 10), (40, 24, 3, 3), pads=1, group=2),
    "depthwise": conv(IMAGE, (32, 1, 3, 3), pads=1, group=32),
    "band": conv((1, 4, 64, 64), (64, 4, 1, 1), strides=2)._replace(build=band),
    "3x3 transposed by 2": conv_transpose((1, 16, 7, 8), (8, 16, 3, 3), strides=2),
    "5x5 transposed by 3": conv_transpose((1, 4, 5, 6), (4, 4, 5, 5), strides=3),
    "1x1 transposed by 2": conv_transpose((1, 4, 5, 6), (4, 4, 1, 1), strides=2),
    "dilated transposed": conv_transpose((1, 4, 5, 6), (4, 4, 3, 3), strides=2, dilations=3),
}

ON_OTHER_DEVICES = {
    "amx": ["matmul", "fed matmul", "3x3", "grouped"],
    "cuda": ["matmul", "fed matmul", "few rows", "3x3"],
    "discrete-gpu": ["matmul", "3x3", "depthwise", "1x1 transposed by 2"],
}
"""These compile slowly. Under `--on`, the device takes every product."""


@pytest.fixture
def every_engine(monkeypatch, use_device):
    """Gives a session of the model for each engine that can take one of its problems."""

    def sessions(model, device):
        if device == "amx":
            monkeypatch.setenv("ONNXJIT_AMX", "1")
            monkeypatch.setenv("ONNXJIT_AMX", "1" if matrix_unit(True) else "emulated")
        elif device != "cpu":
            use_device(device)
        offered, tried, wanted = {}, set(), None

        def choose(_, menu):
            offered.update(names := menu.applicable())
            return EngineChoice(wanted if wanted in names else None)

        monkeypatch.setattr(StoredTuning, "__call__", choose)
        while True:
            yield (session := load(model))
            tried |= {wanted, *engines(session)}
            if (wanted := next((x for x in offered if x not in tried), None)) is None:
                return

    return sessions


def bars(session):
    """The error that an output may have, and that of a subnormal input."""
    plan = str(session.explain())
    if "bfloat16 products" in plan or "tensor_" in plan:
        return PAIRS_BAR, 2.0**-140
    return BAR if "winograd" in plan or "paired" in plan else FMA_BAR, 0


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", x) for x in PRODUCTS] + [(d, x) for d, xs in ON_OTHER_DEVICES.items() for x in xs],
)
def test_products(device, name, every_engine, pytestconfig):
    product, reached = PRODUCTS[name], set()
    for seed, (number, kind) in itertools.product(SEEDS, enumerate(WEIGHTS)):
        net, w = Net(), as_held(draw(WEIGHTS, kind, product.w, seed))
        right = net.input("w", w.shape) if product.fed else net.constant(w)
        model = net.model(product.build(net, net.input("x", product.x), right))
        # The usual weights meet every input, and so does each engine of the 3x3 window on the CPU.
        is_whole = not number or (device, name) == ("cpu", "3x3") or seed
        for session in every_engine(model, device):
            reached |= set(engines(session))
            for inputs in INPUTS if is_whole else list(INPUTS)[number % 3 :: 3]:
                x = as_held(draw(INPUTS, inputs, product.x, seed))
                (got,) = run(session, x=x, **({"w": w} if product.fed else {}))
                try:
                    judge(got, product.reference, x, w, *bars(session))
                except AssertionError as error:
                    error.add_note(f"{kind} weights, {inputs} inputs, on {engines(session)}")
                    raise
    assert pytestconfig.getoption("--on") or reached >= REACHED.get((device, name), set())


@pytest.mark.skipif(not host_target().has("avx2"), reason="int16 products take AVX2")
@pytest.mark.parametrize(("taps", "strides"), [((3, 3), 1), ((3, 3), 2), ((3,), 1)])
def test_winograd_in_int16_with_the_patch_that_rounds_most(taps, strides, monkeypatch):
    """The depth is two chunks, of which the last is not whole."""
    product = conv((1, 263, *[13] * len(taps)), (70, 263, *taps), pads=1, strides=strides)

    def choose(_, menu):
        if "int16_winograd" not in menu.applicable():
            return EngineChoice()
        patches = winograd.costs(menu.problem, ShortTile, menu.target)
        worst = max(patches, key=lambda x: growth(winograd.form_of(menu.problem, x).transforms))
        return EngineChoice("int16_winograd", {"outputs": worst})

    monkeypatch.setattr(StoredTuning, "__call__", choose)
    net, w = Net(), draw(WEIGHTS, "scaled features", product.w)
    product.build(net, net.input("x", product.x), net.constant(w))
    session = net.session(precision="half", providers=["CPUExecutionProvider"])
    assert "int16_winograd" in engines(session)
    for inputs in ("rectified", "masked", "outliers", "huge", "not finite", "scales on axis 1"):
        x = draw(INPUTS, inputs, product.x)
        judge(run(session, x=x)[0], product.reference, x, w, 1e-3)
    x = draw(INPUTS, "normal", product.x)
    wanted = product.reference(x.astype(np.float64), w)
    errors = np.linalg.norm(run(session, x=x)[0] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert 1e-5 < errors.max() < 1e-3


REACHED = {
    **{("cpu", x): {"winograd", "conv"} for x in ("3x3", "3x3 by 2", "2x2", "5x5", "line of 3")},
    ("cpu", "wide groups"): {"winograd"},
    **{("cpu", x): {x} for x in ("grouped", "depthwise", "band")},
    ("cpu", "joined"): {"joined_matmul"},
    ("amx", "matmul"): {"amx_matmul"},
    ("amx", "3x3"): {"amx_conv"},
    ("cuda", "matmul"): {"tensor_matmul", "matmul"},
    ("cuda", "few rows"): {"few_rows"},
    ("cuda", "3x3"): {"tensor_conv", "conv"},
}
"""The engines that the products are there for."""


@pytest.mark.parametrize(
    ("device", "queries"), [("cpu", 1), *((x, 40) for x in ("cpu", *ON_OTHER_DEVICES))]
)
def test_attention(device, queries, every_engine):
    """The weights of a row reach from 1 down to subnormal numbers, and some are masked."""
    net, keys = Net(), 300 if queries == 1 else 70
    q, k = normal(1, 2, queries, 16) / 2, normal(1, 2, keys, 16, seed=1) / 2
    bias = -np.abs(normal(queries, keys) * 40).clip(0, 95)
    bias[normal(queries, keys, seed=2) > 1] = -np.inf
    feed = {"q": q, "k": k, "bias": bias, "v": k}
    for name, value in feed.items():
        net.input(name, value.shape)
    scores = net.MatMul("q", net.Mul(net.Transpose("k", perm=[0, 1, 3, 2]), 0.25))
    net.MatMul(net.Softmax(net.Add(scores, "bias")), "v")
    powers = np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) / 4 + bias)
    weights = powers / powers.sum(-1, keepdims=True)
    for session in every_engine(net.model(), device):
        bar, least = bars(session)
        least = 2.0**-126 if flushes() else least
        for seed, inputs in itertools.product(SEEDS, INPUTS):
            v = draw(INPUTS, inputs, k.shape, seed)
            v[0, 0, :, 0] = -LARGEST / 2 if inputs == "huge" else v[0, 0, :, 0]
            (got,) = run(session, **feed | {"v": v})
            # A score near -95 is rounded by 4e-6, and a halved subnormal weight to a step.
            slack = 2 * (least + LEAST) * (weights > 0) / (bar + 2e-5)
            with np.errstate(invalid="ignore"):
                wanted = np.einsum("bhqk,bhkd->bhqd", weights, v)
                own = np.einsum("bhqk,bhkd->bhqd", weights + slack, np.abs(v))
                is_near = np.abs(got - wanted) <= (bar + 2e-5) * own + keys * (LEAST + least)
            is_right = np.where(np.isfinite(wanted), is_near, ~np.isfinite(got))
            assert is_right.all(), (inputs, engines(session), got[~is_right], wanted[~is_right])


EDGES = np.float32([0, 1e-45, 1e-39, 2e-38, 1e-20, 0.3, 1, 7, 1e13, 1e20, LARGEST, np.inf, np.nan])
ARITHMETIC = {
    **{f"Pow {n}": ("Pow", n, None) for n in (0.5, 1, 2, 3)},
    **{f"Div {n}": ("Div", n, None) for n in (1, 0.25, 2.0**90, 3)},
    "Mul 1": ("Mul", 1, None),
    "Add 0": ("Add", 0, None),
    "Tanh of Div": ("Div", 3, "Tanh"),
}


@pytest.mark.parametrize("folded", [False, True])
def test_rewritten_arithmetic(folded, cpu_and_gpu):
    net, x = Net(), as_held(np.concatenate([EDGES, -EDGES]))
    operand = net.constant(x) if folded else net.input("x", x.shape)
    outputs = [getattr(net, op)(operand, float(n)) for op, n, _ in ARITHMETIC.values()]
    thens = [then for *_, then in ARITHMETIC.values()]
    outputs = [net.Tanh(y) if then else y for y, then in zip(outputs, thens, strict=True)]
    results = run(net.session(*outputs), **({} if folded else {"x": x}))
    functions = {"Pow": np.power, "Div": np.divide, "Mul": np.multiply, "Add": np.add}
    for got, (name, (op, n, then)) in zip(results, ARITHMETIC.items(), strict=True):
        with np.errstate(all="ignore"):
            wanted = functions[op](x.astype(np.float64), np.full(x.shape, float(n)))
            wanted = (np.tanh(wanted) if then else wanted).astype(np.float32)
        np.testing.assert_allclose(as_held(got), as_held(wanted), 1e-6, LEAST, err_msg=name)
        assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all(), name


@pytest.mark.parametrize(
    ("mode", "scale", "antialias"),
    [("linear", 0.3, 1), ("linear", 0.75, 1), ("linear", 3, 1), ("cubic", 0.3, 1)],
)
def test_a_resize_keeps_to_its_window(mode, scale, antialias):
    how = {"mode": mode, "antialias": antialias, "constants": [2], "symbolic": True}
    basis = np.eye(40, dtype=np.float32)[:, None, None]
    model, feed = one_node("Resize", basis, "", np.float32([1, 1, 1, scale]), **how)
    weights, session = onnxruntime_result(model, feed)[0][:, 0, 0].T, load(model)
    for bad in (np.nan, np.inf, -LARGEST):
        got = run(session, x0=np.where(basis, np.float32(bad), 1))[0][:, 0, 0].T
        np.testing.assert_allclose(got[weights == 0], 1, rtol=1e-6)
        assert not (np.abs(got[np.abs(weights) > 1e-5]) < 1e30).any()


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_sample_beyond_the_edge_reads_the_edge_alone(padding):
    x, grid = np.float32([[[[1, np.nan, np.nan, 4]]]]), np.float32([[[[-0.9, 0], [0.9, 0]]]])
    model, feed = one_node("GridSample", x, grid, padding_mode=padding)
    assert run(load(model), **feed)[0].ravel().tolist() == [1, 4]


def test_the_last_pixel_of_a_linear_resize_keeps_its_infinity():
    x = np.float32([[[[1, 2, np.inf]]]])
    model, feed = one_node("Resize", x, "", np.float32([1, 1, 1, 2]), mode="linear", constants=[2])
    assert run(load(model), **feed)[0].ravel().tolist() == [1, 1.25, 1.75, *[np.inf] * 3]


@pytest.mark.parametrize("operator", ["MultiHeadAttention", "Attention", "GroupQueryAttention"])
def test_a_row_with_every_key_masked_leaves_the_others_alone(operator, any_device):
    """Two causal layers give left-padded tokens what they give those tokens alone."""
    net, how = Net(), {"num_heads": 2, "domain": "com.microsoft"}
    y, bias = net.input("x", [1, "t", 32]), net.input("bias", [1, 2, "t", "t"])
    for _ in range(2):
        if operator == "MultiHeadAttention":
            y = net.MultiHeadAttention(y, y, y, "", "", bias, unidirectional=1, **how)
        elif operator == "Attention":
            weights = normal(32, 96) / 6, normal(96)
            y = net.Attention(y, *weights, "", "", bias, unidirectional=1, **how)
        else:
            total = net.Cast(net.Shape("x", start=1, end=2), to=6)
            lengths = net.Sub(total, np.int32(1)), total
            given = y, y, y, "", "", *lengths, "", "", "", bias
            y, *_ = net.GroupQueryAttention(*given, kv_num_heads=2, outputs=3, **how)
    session, x, mask = net.session(y), normal(1, 24, 32), np.zeros((1, 2, 24, 24), np.float32)
    mask[..., :4] = -np.inf
    (padded,) = run(session, x=x, bias=mask)
    (alone,) = run(session, x=x[:, 4:], bias=mask[..., 4:, 4:])
    assert not padded[:, :4].any()
    np.testing.assert_allclose(padded[:, 4:], alone, atol=1e-4, equal_nan=False)
