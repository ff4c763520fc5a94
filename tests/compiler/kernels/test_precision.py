"""`precision`, and what becomes of subnormal numbers."""

import copy
import ctypes
import pickle
import platform

import numpy as np
import pytest
from hard_numbers import WEIGHTS, draw
from support import (
    Net,
    assert_close,
    engines,
    error,
    in_bfloat16,
    load,
    normal,
    one_node,
    run,
    unfused_result,
)

import onnxjit
from onnxjit.compiler import driver
from onnxjit.compiler.families.cpu import CpuFamily
from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.formats import Format
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.graph.primitives import Constant
from onnxjit.compiler.kernels.cpu import products
from onnxjit.compiler.kernels.cpu.microkernels.rounding import RoundingTile
from onnxjit.compiler.kernels.cpu.microkernels.scaled.computed import ComputedShorts
from onnxjit.compiler.target import Target, host_target
from onnxjit.storage.source import Source

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 flushes")
TINY = np.float32(1e-40)


@pytest.fixture
def dots(monkeypatch):
    """Takes bfloat16 products on the vector units, which are spelled out where there are none."""
    monkeypatch.setenv("ONNXJIT_AMX", "0")
    monkeypatch.setattr(
        products, "wanting", lambda form, x, _: form is Format.BFLOAT16 and x.depth % 2 == 0
    )


@pytest.mark.parametrize(("precision", "bar"), [("fma", 1e-6), ("float32", 1e-5), ("half", 4e-3)])
def test_the_error_of_one_product(precision, bar, any_device):
    a, b = normal(70, 512), normal(512, 96)
    model, feed = one_node("MatMul", a, b, constants=[1])
    assert error(run(load(model, precision=precision), **feed)[0], a.astype(float) @ b) < bar


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 18, 1), (5, 34, 17), (130, 900, 200)])
def test_half_rounds_the_operands_and_sums_in_float32(rows, depth, columns, dots, wide_vectors):
    a, b = normal(rows, depth), normal(depth, columns)
    model, feed = one_node("MatMul", a, b, constants=[1], symbolic=True)
    session = load(model, precision="half")
    assert_close(run(session, **feed), [in_bfloat16(a) @ in_bfloat16(b)], floor=depth**0.5)
    assert "bfloat16 products" in session.explain().tasks[-1].detail


def test_a_producer_writes_what_half_multiplies(dots):
    net = Net()
    y = net.Relu(net.Conv(net.input("x", ["n", 3, "h", "w"]), normal(20, 3, 1, 1)))
    y = net.Relu(net.Conv(y, normal(20, 1, 3, 3), group=20, pads=[1] * 4))
    y = net.Conv(net.Tanh(net.Conv(y, normal(12, 20, 1, 1))), normal(9, 6, 3, 3)[:8], group=2)
    net.Conv(y, normal(5, 8, 3, 3), pads=[1] * 4)
    feed, session = {"x": normal(2, 3, 17, 19) / 9}, net.session(precision="half")
    assert 1e-4 < error(run(session, **feed)[0], unfused_result(net.model(), feed)[0]) < 2e-2
    assert len(session.explain().tasks) <= len(net.session().explain().tasks)


@pytest.mark.parametrize("causal", [0, 1])
def test_half_rounds_the_operands_of_attention(causal, monkeypatch):
    monkeypatch.setenv("ONNXJIT_AMX", "0")

    def objection(*given, real=RoundingTile.objection):
        return "" if "the processor has no" in real(*given) else real(*given)

    monkeypatch.setattr(RoundingTile, "objection", objection)
    monkeypatch.setattr(RoundingTile, "pays", lambda *_: True)
    monkeypatch.setattr(ComputedShorts, "pays", lambda *_: False)
    net = Net(opset=23)
    net.Attention(*(net.input(name, [1, 2, "t", 41]) for name in "qkv"), is_causal=causal)
    session = net.session(precision="half")
    for tokens in (2, 33, 301):
        feed = {name: normal(1, 2, tokens, 41, seed=seed) for seed, name in enumerate("qkv")}
        assert 1e-4 < error(run(session, **feed)[0], unfused_result(net.model(), feed)[0]) < 1e-2
    assert "half_attention" in engines(session) and "attention" in engines(net.session())


def test_half_leaves_a_convolution_to_winograd_where_that_is_faster(monkeypatch, wide_vectors):
    monkeypatch.setenv("ONNXJIT_AMX", "0")
    monkeypatch.setattr(Target, "multiplies_bfloat16", True)
    model, _ = one_node("Conv", normal(1, 64, 56, 56), normal(64, 64, 3, 3), constants=[1])
    assert "winograd" in {task.engine for task in load(model, precision="half").explain().tasks}


@pytest.mark.parametrize(
    ("weights", "precision", "engine"),
    [("normal", "float32", "winograd"), ("normal", "fma", "conv")]
    + [(x, "float32", "conv") for x in ("ones", "whole", "sparse", "one selection", "blocks")]
    + [(x, "float32", "winograd") for x in ("dead filter", "faint filter", "scaled filters")],
)
def test_winograd_is_taken_for_trained_weights_alone(weights, precision, engine, wide_vectors):
    w = draw(WEIGHTS, weights, (64, 64, 3, 3))
    model, _ = one_node("Conv", normal(1, 64, 56, 56), w, constants=[1])
    assert any(x.endswith(engine) for x in engines(load(model, precision=precision)))


def test_half_takes_tensor_cores_and_fma_does_not(use_device):
    use_device("cuda")
    model, _ = one_node("MatMul", normal(64, 64), normal(64, 64), constants=[1])
    tf32 = [("CUDAExecutionProvider", {"use_tf32": "1"})]
    sessions = load(model, precision="half"), load(model, precision="fma", providers=tf32)
    assert ["tensor_matmul" in str(x.explain()) for x in sessions] == [True, False]


def test_the_precision_is_checked_and_travels_with_a_session(tmp_path, dots, compiles):
    model, feed = one_node("MatMul", normal(8, 32), normal(32, 8), constants=[1])
    with pytest.raises(onnxjit.Error, match=r"precision must be one of.*not 'fp16'"):
        load(model, precision="fp16")
    (session := load(model, precision="half")).save(path := tmp_path / "half.plan")
    compiles.clear()
    others = [onnxjit.load(path)]
    assert not compiles
    others += copy.copy(session), pickle.loads(pickle.dumps(session))
    (rounded,), (exact,) = (x.run(None, feed) for x in (session, load(model)))
    assert all((x.run(None, feed)[0] == rounded).all() for x in others) and (rounded != exact).any()


_SUMS = {
    "matmul": lambda net, x, t: net.MatMul(x, np.ones((30, 30), t)),
    "conv": lambda net, x, t: net.Conv(x, np.ones((16, 16, 1, 1), t)),
    "window": lambda net, x, t: net.Conv(x, np.ones((16, 16, 3, 3), t), pads=[1] * 4),
    "depthwise": lambda net, x, t: net.Conv(x, np.ones((16, 1, 3, 3), t), group=16, pads=[1] * 4),
}


@pytest.mark.parametrize("name", _SUMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_keep_subnormal_numbers(name, dtype):
    net, ones = Net(), np.ones((1, 16, 30, 30), dtype)
    _SUMS[name](net, net.input("x", ones.shape, dtype), dtype)
    session, least = net.session(), np.finfo(dtype).smallest_subnormal
    np.testing.assert_array_equal(run(session, x=ones * least)[0], run(session, x=ones)[0] * least)


def test_log_probabilities_do_not_underflow(any_device):
    net, x = Net(), np.full((8, 64), -84, np.float32)
    sums = net.MatMul(net.Exp(net.input("x", x.shape)), np.full((64, 64), 1 / 64, np.float32))
    shares = net.Softmax(net.input("logits", [2]))
    got = run(net.session(net.Log(sums), net.Log(shares)), x=x, logits=np.float32([0, -90]))
    assert_close(got, [x, np.float32([0, -90])])


@pytest.mark.parametrize(("x", "w"), [(1e-39, 1e30), (1e30, 1e-39)])
def test_a_subnormal_factor_counts(x, w, any_device):
    model, feed = one_node("MatMul", np.float32([[x]]), np.float32([[w]]), constants=[1])
    assert_close(run(load(model), **feed), [np.float32([[1e-9]])])


def dead_channels(outgoing, exposed=False):
    """Two layers, of whose channels in between the first has a filter of zeros and a tiny bias."""
    net, first, bias, second = Net(), normal(8, 8, 1, 1), normal(8), normal(5, 8, 3, 3)
    first[0], bias[0], second[:, 0] = 0, TINY, outgoing
    first[1], second[1] = first[1] * 1e-39, second[1] * (np.arange(8) < 1)[:, None, None]
    between = net.Tanh(net.Conv(net.input("x", ["n", 8, 6, 6]), first, bias))
    return net.model(net.Conv(between, second), *[between] * exposed)


def subnormal_constants(model):
    stages = {}
    options = driver.CompileOptions(
        [DeviceTarget("cpu", CpuFamily(host_target()))], observe=stages.__setitem__
    )
    driver.compile_model(Model(Source(model.SerializeToString())), options)
    values = [x.op.value for x in stages["simplified"].nodes() if isinstance(x.op, Constant)]
    return sum(np.count_nonzero((x != 0) & (np.abs(x) < 2.0**-126)) for x in values)


@pytest.mark.parametrize(
    ("outgoing", "exposed", "left"), [(TINY, False, 0), (1e30, False, 1), (TINY, True, 1 + 4 * 9)]
)
def test_dead_channels_are_cleared_only_where_nothing_can_tell(outgoing, exposed, left):
    model, x = dead_channels(outgoing, exposed), normal(3, 8, 6, 6)
    x[1, 3, 0, 0], x[2, 2] = np.inf, 1e37
    assert subnormal_constants(model) == left
    for got, wanted in zip(run(load(model), x=x), unfused_result(model, {"x": x}), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=1e-44)


def test_pruned_channels_are_dropped_and_still_hand_on_nan():
    net, x = Net(), normal(2, 8, 5, 5)
    weights = [normal(48, 8, 1, 1), normal(40, 48, 3, 3) / 8, normal(5, 40, 1, 1)]
    weights[0][::2], weights[1][3:33], y = 0, 0, net.input("x", ["n", 8, 5, 5])
    bias = -np.abs(normal(48))
    bias[[2, 4]] = 1  # these two are constant, but not 0
    y = net.Mul(net.Relu(net.Conv(y, weights[0], bias)), normal(48, 1, 1))
    net.Conv(net.Tanh(net.Conv(y, weights[1])), weights[2])
    x[1, 3, 0, 0] = np.inf
    session = load(net.model())
    assert_close(run(session, x=x), unfused_result(net.model(), {"x": x}))
    plan = str(session.explain())
    assert "×8×32" in plan and "×288×16" in plan and "×16×5" in plan


def test_the_greatest_of_a_window_is_exact():
    model, feed = one_node("MaxPool", np.full((1, 1, 4, 4), TINY), kernel_shape=[2, 2])
    assert (run(load(model), **feed)[0] == TINY).all()


@on_x86
@pytest.mark.parametrize("flushes", ["0", "1"])
def test_denormal_as_zero_covers_every_kernel_and_leaves_the_callers_mode(flushes):
    model, feed = one_node("Mul", np.full(100_000, TINY), np.float32(2), constants=[1])
    options = onnxjit.SessionOptions(intra_op_num_threads=2)
    options.add_session_config_entry("session.set_denormal_as_zero", flushes)
    session, libm = onnxjit.InferenceSession(model, options), ctypes.CDLL("libm.so.6")
    modes = [ctypes.create_string_buffer(8) for _ in range(2)]
    libm.fegetmode(modes[0])
    (got,) = session.run(None, feed)
    libm.fegetmode(modes[1])
    assert set(got.tolist()) == {0 if flushes == "1" else float(2 * TINY)}
    assert modes[0].raw[5] == modes[1].raw[5] and not (modes[0].raw[4] ^ modes[1].raw[4]) & 0xC0
