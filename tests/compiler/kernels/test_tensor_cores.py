"""The engines on tensor cores. Operands are small whole numbers, so every sum is exact."""

import emulator
import ml_dtypes
import numpy as np
import pytest
import support
from support import CUDA, Net, assert_close, engines, load, normal, one_node, run

import onnxjit
from onnxjit import fused_conv
from onnxjit.api.state import state_of
from onnxjit.compiler.render import cubins
from onnxjit.devices.device import backend_of
from onnxjit.tools.distance import distance
from onnxjit.tools.profile import profile

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
KINDS = [("cuda:0", F16), ("cuda:0", BF16), ("cuda:0", F32), ("cuda:1", F16), ("cuda:2", F16)]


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
    assert len(tiles) > 3 and tiles[0] == "auto"
    for tile in tiles[1:] if request.config.getoption("--every-knob") else tiles[-1:]:
        plan = fused_conv(x, w, bias, z, **options, engine="tensor_conv", knobs={"tile": tile})
        np.testing.assert_array_equal(plan(x, z), expected)


@pytest.mark.parametrize(
    ("tile", "more"),
    [
        ("16x32/1x4w", {"split": 2}),
        ("64x32/2x2w", {"stages": 2}),
        ("128x64/2x2w", {"split": 2, "stages": 3}),
        ("128x32/4x1w", {}),
        ("128x128/2x4w", {}),
        ("128x128/2x2w", {"stages": 4}),
    ],
    ids=str,
)
def test_any_tiling_is_right(tile, more, prefer_engines):
    prefer_engines("tensor_matmul", tile=tile, **more)
    a, b = whole(2, 131, 192, dtype=F16), whole(2, 192, 136, dtype=F16)
    model, feed = one_node("MatMul", a, b)
    expected = (a.astype(F32) @ b.astype(F32)).astype(F16)
    np.testing.assert_array_equal(run(load(model, providers=on("cuda:0")), **feed)[0], expected)


def hopper():
    """The emulator's, or a real one."""
    for name in (x for x in onnxjit.devices.available() if x.startswith("cuda")):
        if backend_of(support.device(name)).traits.architecture == 90:
            return name
    pytest.skip("this takes a GPU of sm_90")


@pytest.mark.parametrize(
    ("dtype", "tf32", "tile", "depth", "error"),
    [
        (F16, False, "128x128/8x1w", 192, 4e-4),
        (BF16, False, "128x32/4x1w", 96, 3e-3),
        (F32, True, "64x64/4x1w", 64, 5e-4),
        (F32, False, "64x128/4x1w", 40, 1e-5),
    ],
    ids=str,
)
def test_warpgroups(dtype, tf32, tile, depth, error, prefer_engines, monkeypatch):
    prefer_engines("tensor_matmul", tile=tile, split=2)
    sources, compile_cubins = [], cubins.compile_cubins
    monkeypatch.setattr(
        cubins, "compile_cubins", lambda *a: sources.extend(a[0]) or compile_cubins(*a)
    )
    a, b = normal(70, depth, dtype=dtype), normal(depth, 136, dtype=dtype)
    model, feed = one_node("MatMul", a, b, constants=[1])
    session = load(model, providers=on(hopper(), dtype, use_tf32=tf32))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert support.error(run(session, **feed)[0].astype(F32), exact) < error
    assert any("wgmma.mma_async" in source for source in sources)


def test_one_plan_takes_each_tile_and_a_split():
    net, w = Net(), whole(128, 136, dtype=F16)
    net.MatMul(net.input("x", ["n", 128], F16), w)
    session, details = net.session(providers=on("cuda:0")), set()
    units = backend_of(support.device("cuda:0")).traits.units
    for rows in (5, 64 * (units // 4) + 6, 128 * units + 1, 5):
        x = whole(rows, 128, dtype=F16)
        np.testing.assert_array_equal(run(session, x=x)[0], (x.astype(F32) @ w).astype(F16))
        details |= {
            t.task.detail.split(", ")[1] for t in profile(session, {"x": x}, [0]).timings[1:-1]
        }
    assert len(details) == 3 and len(state_of(session).variants.loaded) == 1


@pytest.mark.parametrize("name", ["cuda:0", "cuda:1", "cuda:2"])
def test_bytes_are_multiplied_exactly(name):
    random, net = np.random.default_rng(0), Net()
    x, w = (
        random.integers(0, 256, (2, 20, 6, 7), np.uint8),
        random.integers(-128, 128, (36, 20, 3, 3), np.int8),
    )
    net.ConvInteger(net.input("x", x.shape, np.uint8), w, np.uint8(9), pads=[1] * 4)
    session = net.session(providers=on(name))
    expected = run(load(net.model(), providers=[support.CPU]), x=x)[0]
    np.testing.assert_array_equal(run(session, x=x)[0], expected)
    assert "tensor_conv" in engines(session)


def test_bytes_that_are_kept_off_the_gpu():
    random, net = np.random.default_rng(0), Net()
    x, w = random.integers(0, 256, (9, 21), np.uint8), random.integers(-128, 128, (21, 40), np.int8)
    net.Neg(net.MatMulInteger(net.input("x", x.shape, np.uint8), w, np.uint8(9)))
    session = net.session(providers=[*on("cuda:0", exclude_ops="MatMulInteger"), support.CPU])
    np.testing.assert_array_equal(run(session, x=x)[0], (9 - x.astype(np.int32)) @ w)


def test_three_products_are_thirty_times_closer_than_tf32(prefer_engines):
    prefer_engines("tensor_matmul")
    a, b = normal(40, 512), normal(512, 24)
    a[1, 0], a[2, 3] = np.inf, np.nan
    model, feed = one_node("MatMul", a, b, constants=[1])
    with np.errstate(invalid="ignore"):
        exact = a.astype(np.float64) @ b
    pairs, tf32 = (
        distance(run(load(model, providers=on("cuda:0", F32, use_tf32=x)), **feed)[0], exact)
        for x in (0, 1)
    )
    assert 30 * pairs < tf32 < 1e-3 and 1e-6 < pairs < 1e-5


@pytest.mark.three_products
@pytest.mark.parametrize(
    ("architecture", "engine"), [(80, "tensor_conv"), (89, "conv"), (90, "tensor_conv")]
)
def test_three_products_are_the_default_where_they_are_faster(architecture, engine):
    plan = fused_conv(normal(1, 8, 6), normal(4, 8, 3), device=f"cuda:sm_{architecture}")
    assert plan.engines[0].name == engine


def test_main_loops_have_no_bank_conflicts_and_use_what_they_fetch(emulated):
    net = Net()
    x = net.MatMul(net.input("x", [2, 256, 64], F16), whole(64, 64, dtype=F16))
    net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    with emulator.counting() as counts:
        run(net.session(providers=on("cuda:0")), x=whole(2, 256, 64, dtype=F16))
    assert len(counts) == 2
    assert all(x.requests and not x.conflicts and x.used == x.fetched for x in counts.values())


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
    assert "tensor_flash_attention" in engines(session)


def test_float32_is_rounded_only_on_request():
    a = np.full((16, 8), 1 + 2**-11 + 2**-20, F32)
    model, feed = one_node("MatMul", a, np.eye(8, dtype=F32), constants=[1])
    for precision, value in (("fma", a[0, 0]), ("float32", 1 + 2**-10)):
        session = load(model, providers=on("cuda:0", F32), precision=precision)
        assert (run(session, **feed)[0] == value).all()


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
    x = np.moveaxis(whole(8, 60, 60, 64, dtype=dtype), -1, 1)
    w, device = whole(128, 64, 3, 3, dtype=dtype), f"cuda:sm_{architecture}"
    fused_conv(x, w, whole(128), padding=1, activation="gelu", device=device, tf32=True)
    (cubin,) = made
    assert cubin.registers > 64 and not cubin.spilled
