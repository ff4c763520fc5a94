"""The engines on tensor cores. Operands are small whole numbers, so every sum is exact."""

import ml_dtypes
import numpy as np
import pytest
import support
from support import CUDA, Net, assert_close, engines, load, normal, one_node, run

import onnxjit
from onnxjit import fused_conv
from onnxjit.compiler.kernels.gpu import warps
from onnxjit.compiler.render import cubins
from onnxjit.devices.device import backend_of

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
KINDS = [("cuda:0", F16), ("cuda:0", BF16), ("cuda:0", F32), ("cuda:1", F16)]


def whole(*shape, dtype=F32, seed=0):
    return np.round(2 * normal(*shape, seed=seed)).astype(dtype)


def on(name, dtype=F16, **options):
    if dtype != F16 and backend_of(support.device(name)).traits.architecture < 80:
        pytest.skip("this GPU's tensor cores take only float16")
    return [
        (CUDA, {"device_id": support.device(name).name[5:], "use_tf32": dtype == F32} | options)
    ]


def products(dtype):
    """With a weight, a fed operand and a transposed one, and an epilogue."""
    net, b, bias = Net(), whole(45, 67, dtype=dtype), whole(67, dtype=dtype)
    left, right = net.input("a", [None, 45], dtype), net.input("b", [45, None], dtype)
    turned = net.Transpose(net.input("c", [None, 45], dtype))
    outputs = [net.Relu(net.Add(net.MatMul(left, x), bias)) for x in (b, right, turned)]
    a = whole(135, 45, dtype=dtype)
    sums = (a.astype(F32) @ b.astype(F32)).astype(dtype)
    expected = np.maximum(sums.astype(F32) + bias.astype(F32), 0).astype(dtype)
    assert np.abs(sums.astype(F32)).max() < 200  # which bfloat16 holds exactly
    return net.model(*outputs), {"a": a, "b": b, "c": b.T.copy()}, expected


@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_matmul(name, dtype):
    model, feed, expected = products(dtype)
    session = load(model, providers=on(name, dtype))
    for y in run(session, **feed):
        np.testing.assert_array_equal(y, expected, strict=True)
    assert engines(session) == ["tensor_matmul"] * 3


@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_conv_at_every_knob(name, dtype, request):
    on(name, dtype)
    x, w, bias = whole(2, 20, 9, 8, dtype=dtype), whole(70, 20, 3, 2, dtype=dtype), whole(70)
    z = whole(2, 70, 5, 9)
    options = {"padding": 1, "stride": (2, 1), "activation": "relu", "out_dtype": F32}
    expected = fused_conv(x.astype(F32), w.astype(F32), bias, z, **options)(x.astype(F32), z)
    options |= {"device": name, "tf32": dtype == F32}
    plan = fused_conv(x, w, bias, z, **options)
    assert [engine.name for engine in plan.engines] == ["tensor_conv", "conv"]
    np.testing.assert_array_equal(plan(x, z), expected)
    tiles = plan.engines[0].knobs["tile"]
    assert len(tiles) > 3
    for tile in tiles[1:] if request.config.getoption("--every-knob") else tiles[-1:]:
        plan = fused_conv(x, w, bias, z, **options, engine="tensor_conv", knobs={"tile": tile})
        np.testing.assert_array_equal(plan(x, z), expected)


@pytest.mark.parametrize("shape", warps._SHAPES, ids=str)
def test_any_tiling_is_right(shape, monkeypatch):
    monkeypatch.setattr(warps, "ranked", lambda *_, **__: [warps.WarpTiling(*shape)])
    a, b = whole(3, 131, 70, dtype=F16), whole(3, 70, 133, dtype=F16)
    model, feed = one_node("MatMul", a, b)
    np.testing.assert_array_equal(run(load(model, providers=on("cuda:0")), **feed)[0], a @ b)


@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_attention(name, dtype):
    net = Net()
    q, k, v = (net.input(x, ["b", 2, "t" if x == "q" else "keys", 24], dtype) for x in "qkv")
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), dtype(0.125))
    net.MatMul(net.Softmax(scores), v)
    session = net.session(providers=on(name, dtype))
    for queries, keys in ((37, 50), (1, 3)):
        feed = {"q": whole(2, 2, queries, 24, dtype=dtype)}
        feed |= {x: whole(2, 2, keys, 24, dtype=dtype, seed=n) for n, x in enumerate("kv", 1)}
        q, k, v = (x.astype(np.float64) for x in feed.values())
        weights = np.exp(q @ k.swapaxes(2, 3) / 8)
        expected = (weights / weights.sum(-1, keepdims=True) @ v).astype(F32)
        tolerance = 1e-2 if dtype == BF16 else 1e-3  # of the values that rounded weights mix
        assert_close([run(session, **feed)[0].astype(F32)], [expected], tolerance, floor=1)
    assert engines(session) == ["tensor_attention"]


@pytest.mark.parametrize(
    ("operator", "more"),
    [
        ("MultiHeadAttention", {"num_heads": 2, "domain": "com.microsoft"}),
        ("Attention", {"q_num_heads": 2, "kv_num_heads": 2, "opset": 23}),
    ],
)
def test_attention_operators_in_float16(operator, more):
    operands = (normal(2, 19, 32, seed=seed, dtype=F16) for seed in range(3))
    model, feed = one_node(operator, *operands, **more)
    session = load(model, providers=on("cuda:0"))
    expected = run(load(model, providers=[support.CPU]), **feed)
    assert_close(run(session, **feed), expected, 1e-3, floor=1)
    assert "tensor_attention" in engines(session)


def test_float32_is_rounded_only_on_request():
    a = np.full((16, 8), 1 + 2**-11 + 2**-20, F32)
    model, feed = one_node("MatMul", a, np.eye(8, dtype=F32), constants=[1])
    for wanted, engine, value in ((0, "matmul", a[0, 0]), (1, "tensor_matmul", 1 + 2**-10)):
        session = load(model, providers=on("cuda:0", F32, use_tf32=wanted))
        assert (run(session, **feed)[0] == value).all() and engines(session) == [engine]
    with pytest.raises(onnxjit.Error, match="TF32, which has not been asked for"):
        fused_conv(normal(1, 8, 6), normal(4, 8, 3), device="cuda:0", engine="tensor_conv")


def test_nan_and_infinity_stay_in_their_rows():
    a = whole(20, 19, dtype=F16)
    a[3, 18], a[19, 0] = np.nan, np.inf
    model, feed = one_node("MatMul", a, np.ones((19, 5), F16), constants=[1])
    (y,) = run(load(model, providers=on("cuda:0")), **feed)
    np.testing.assert_array_equal(y, a @ np.ones((19, 5), F16))


def test_turing_takes_bfloat16_without_tensor_cores(emulated):
    a, b = whole(9, 21, dtype=BF16), whole(21, 7, dtype=BF16)
    model, feed = one_node("MatMul", a, b)
    session = load(model, providers=on("cuda:1"))
    np.testing.assert_array_equal(run(session, **feed)[0], a @ b)
    assert engines(session)[-1] == "matmul"


@pytest.mark.parametrize(("architecture", "dtype"), [(75, F16), (80, BF16), (90, F16), (90, F32)])
def test_the_largest_tile_does_not_spill(architecture, dtype, monkeypatch):
    made, compile_cubins = [], cubins.compile_cubins
    monkeypatch.setattr(
        cubins, "compile_cubins", lambda *a: made.extend(compile_cubins(*a)) or made
    )
    monkeypatch.setattr(warps, "ranked", lambda *_, **__: [warps.WarpTiling(*warps._SHAPES[-1])])
    x = np.moveaxis(whole(1, 30, 30, 64, dtype=dtype), -1, 1)
    w, device = whole(128, 64, 3, 3, dtype=dtype), f"cuda:sm_{architecture}"
    fused_conv(x, w, whole(128), padding=1, activation="gelu", device=device, tf32=True)
    (cubin,) = made
    assert cubin.registers > 64 and cubin.shared == 16 << 10 and not cubin.spilled
