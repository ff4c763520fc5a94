"""The AMX engines: on the matrix unit where there is one, and otherwise with plain vectors."""

import dataclasses
import re

import llvmlite.binding as llvm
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
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.kernels.cpu.microkernels.amx import products as amx
from onnxjit.compiler.kernels.cpu.microkernels.amx.unit import TileShape, TileUnit
from onnxjit.compiler.target import describe
from onnxjit.devices.cpu.amx import matrix_unit
from onnxjit.storage.source import Source


@pytest.fixture(autouse=True)
def unit(monkeypatch):
    monkeypatch.setenv("ONNXJIT_AMX", "1")
    monkeypatch.setenv("ONNXJIT_AMX", "1" if matrix_unit(True) else "emulated")


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(amx, "_WORTHWHILE", np.inf)


def product(b, constant=True, **options):
    net = Net()
    right = b if constant else net.input("b", [None] * b.ndim)
    net.MatMul(net.input("a", [None] * (b.ndim - 1) + [b.shape[-2]]), right)
    session = net.session(**options)
    return session, lambda a: run(session, a=a, **({} if constant else {"b": b}))[0]


@pytest.mark.parametrize("form", ["three", "two", "half", "half-computed"])
@pytest.mark.parametrize(("depth", "columns"), [(18, 1), (32, 32), (78, 45), (330, 600)])
def test_matmul(form, depth, columns, always):
    b = normal(2, depth, columns)
    b[:, 0] /= 1000  # or a few bfloat16 numbers might be taken for whole ones
    b, precision = in_bfloat16(b) if form == "two" else b, "half" if "half" in form else "float32"
    session, multiply = product(b, "computed" not in form, precision=precision)
    for rows in (1, 16, 17, 300):
        a = normal(2, rows, depth)
        rounded = map(in_bfloat16, (a, b)) if precision == "half" else (a, b)
        assert error(multiply(a), np.matmul(*rounded, dtype=np.float64)) < 1e-5
    count = {"three": 3, "two": 2}.get(form, 1)
    last = session.explain().tasks[-1]
    assert last.engine == "amx_matmul" and f"{count} bfloat16 product" in last.detail


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 3, 19, 21), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((1, 70, 9, 10), (40, 70, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((2, 12, 11, 13), (18, 4, 3, 3), {"group": 3, "dilations": [1, 2]}),
        ((1, 32, 90), (16, 32, 5), {"strides": [2]}),
    ],
)
@pytest.mark.parametrize("constants", [(1, 2), (2,)])
def test_convolution(image, weights, attributes, constants, always):
    """Fed weights take the unit only under "half", so their operands are rounded beforehand."""
    operands, is_fed = (normal(*image), normal(*weights), normal(weights[0])), 1 not in constants
    operands = map(in_bfloat16, operands) if is_fed else operands
    model, feed = one_node("Conv", *operands, constants=constants, symbolic=True, **attributes)
    session = load(model, precision="half" if is_fed else "float32")
    (got,), (wanted,) = run(session, **feed), unfused_result(model, feed)
    assert error(got, wanted) < 1e-5 and "amx_conv" in engines(session)


@pytest.mark.parametrize("has_other_reader", [False, True])
def test_a_producer_splits_what_only_convolutions_read(has_other_reader, always):
    net, x = Net(), normal(2, 20, 9, 11)
    x[0, 3, 2, 2], x[1, 0, 7, 7] = np.inf, np.nan
    y = net.Conv(net.input("x", ["n", 20, 9, 11]), normal(20, 1, 1, 1), group=20)
    outputs = [net.Conv(y, normal(width, 20, 3, 3), pads=[1] * 4) for width in (24, 40)]
    outputs += [net.MaxPool(y, kernel_shape=[2, 2])] if has_other_reader else []
    session = net.session(*outputs)
    assert str(session.explain()).count("split by the producer") == 2 * (not has_other_reader)
    wanted = unfused_result(net.model(*outputs), {"x": x})
    assert np.isinf(wanted[0]).sum() == 9 * 24
    assert_close(run(session, x=x), wanted, 1e-4, floor=4)
    tiny = normal(2, 20, 9, 11) * 1e-36
    assert_close(
        run(session, x=tiny), unfused_result(net.model(*outputs), {"x": tiny}), 1e-4, 4e-36
    )


@pytest.mark.parametrize(("precision", "bar"), [("float32", 2e-5), ("half", 1e-2)])
def test_attention(precision, bar, always):
    net = Net()
    q, k, v = (net.input(name, [2, "t" if name == "q" else "keys", 40]) for name in "qkv")
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), 0.15)
    net.MatMul(net.Softmax(net.Add(scores, net.input("mask", ["t", "keys"]))), v)
    session = net.session(precision=precision)
    for queries, keys in ((1, 1), (33, 70), (400, 301)):
        feed = {"q": normal(2, queries, 40), "mask": np.zeros((queries, keys), np.float32)}
        feed |= {name: normal(2, keys, 40, seed=seed) for seed, name in enumerate("kv", 1)}
        feed["mask"][:, 1::3] = -np.inf
        assert error(run(session, **feed)[0], unfused_result(net.model(), feed)[0]) < bar
    assert engines(session) == ["amx_attention"]


def test_causal_attention_computes_tiny_sums_again_over_the_keys_that_it_sees(always):
    net = Net(opset=23)
    net.Attention(*(net.input(name, [1, 2, "t", 41]) for name in "qkv"), is_causal=1)
    feed = {name: normal(1, 2, 201, 41, seed=seed) for seed, name in enumerate("qkv")}
    feed["v"][0, 0] *= 1e-20
    (got,), (wanted,) = run(session := net.session(), **feed), unfused_result(net.model(), feed)
    assert error(got[0, 0] * 1e20, wanted[0, 0] * 1e20) < 2e-5 and error(got, wanted) < 2e-5
    assert engines(session)[-1] == "amx_attention"


@pytest.mark.parametrize("stored", [np.uint8, np.int8])
def test_integers_are_exact(stored, always):
    random, limits = np.random.default_rng(0), np.iinfo(stored)

    def integers(*shape):
        return random.integers(limits.min, limits.max, shape, stored, endpoint=True)

    net, feed = Net(), {"a": integers(37, 133), "x": integers(2, 72, 9, 6)}
    y = net.MatMulInteger(net.input("a", ["n", 133], stored), integers(133, 50), integers())
    x = net.input("x", ["m", 72, "h", "w"], stored)
    z = net.ConvInteger(x, integers(40, 72, 3, 3), stored(0), pads=[1, 2, 0, 1])
    session = net.session(y, z)
    assert_close(run(session, **feed), unfused_result(net.model(y, z), feed))
    assert {"amx_matmul", "amx_conv"} <= set(engines(session))


def block_product(bits, depth, zero_points):
    net, random, blocks = Net(), np.random.default_rng(0), -(-depth // 32)
    weights = [random.integers(0, 256, (150, blocks, 4 * bits), np.uint8), normal(150, blocks)]
    weights += [random.integers(0, 256, (150, -(-blocks * bits // 8)), np.uint8)] * zero_points
    form = {"K": depth, "N": 150, "bits": bits, "block_size": 32, "accuracy_level": 4}
    x = net.input("x", ["n", depth])
    net.Relu(net.MatMulNBits(x, *weights, domain="com.microsoft", **form))
    return net.model()


@pytest.mark.parametrize(
    ("bits", "depth", "zero_points"), [(4, 96, False), (4, 70, True), (2, 64, False), (8, 33, True)]
)
def test_block_quantized_weights_give_the_bits_of_vectors(bits, depth, zero_points, monkeypatch):
    tiles = load(model := block_product(bits, depth, zero_points))
    monkeypatch.setenv("ONNXJIT_AMX", "0")
    if engines(vectors := load(model)) != ["block_matmul"]:
        pytest.skip("The processor has no dot product for these weights.")
    assert engines(tiles) == ["amx_block_matmul"]
    for rows in (1, 4, 5, 16, 150):
        x = normal(rows, depth)
        np.testing.assert_array_equal(*(run(session, x=x)[0] for session in (tiles, vectors)))


@pytest.mark.parametrize("exact_weights", [True, False])
def test_infinities_and_nans_come_out_as_with_fma(exact_weights, always):
    a, b = normal(40, 150), in_bfloat16(normal(150, 70)) if exact_weights else normal(150, 70)
    a[1, 3], a[2, 4], a[2, 40], a[35, 0], a[5, 7] = np.inf, np.inf, -np.inf, np.nan, 0
    a[6], b[20] = np.where(np.arange(150) == 20, np.finfo(np.float32).max, 0), 0.25
    b[3, 9], b[0] = 0, b[0] / 1024
    (session, multiply), (_, plain) = (product(b, precision=x) for x in ("float32", "fma"))
    got, wanted = multiply(a), plain(a)
    assert np.isinf(wanted).sum() > 90 and np.isfinite(wanted[6]).all()
    assert_close([got], [wanted], 1e-4, floor=1)
    assert engines(session) == ["amx_matmul"]


@pytest.mark.parametrize("weights", ["fed", "selection", "whole", "sparse", "huge", "dead filter"])
def test_weights_that_pairs_would_round_keep_to_fma(weights, always):
    b = draw(WEIGHTS, weights.replace("fed", "normal"), (64, 128)).T
    assert engines(product(b, constant=weights != "fed")[0])[-1] == "matmul"


def test_the_bits_do_not_depend_on_the_threads(always):
    a, b = normal(300, 100), normal(100, 200)
    a[7, 7] = np.inf
    assert len({product(b, threads=n)[1](a).tobytes() for n in (1, 2, 7)}) == 1


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "precision", "engine"),
    [
        (128, 768, 768, "float32", "amx_matmul"),
        (128, 768, 768, "fma", "matmul"),
        (1, 768, 768, "float32", "matmul"),
        (4096, 4, 64, "float32", "matmul"),
        (4096, 256, 2, "half", "matmul"),
    ],
)
def test_fma_stays_where_the_unit_would_lose(rows, depth, columns, precision, engine, wide_vectors):
    model, _ = one_node("MatMul", normal(rows, depth), normal(depth, columns), constants=[1])
    assert engines(load(model, precision=precision))[-1] == engine


def test_it_is_off_by_default_and_a_wrong_switch_is_an_error(monkeypatch):
    model, _ = one_node("MatMul", normal(128, 256), normal(256, 256), constants=[1])
    monkeypatch.delenv("ONNXJIT_AMX")
    assert engines(load(model)) in (["matmul"], ["paired_matmul"])
    monkeypatch.setenv("ONNXJIT_AMX", "yes")
    with pytest.raises(onnxjit.Error, match="ONNXJIT_AMX must be 0, 1 or emulated"):
        load(model)


def tile_instructions(model):
    """Those of the kernels with their tiles, from right to left, and all the assembly."""
    features = "+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni,+avx512bf16,+ssse3"
    features += ",+amx-tile,+amx-bf16,+amx-int8"
    target = describe("x86_64-unknown-linux-gnu", "sapphirerapids", features)
    family = CpuFamily(dataclasses.replace(target, matrix_unit="amx"))
    site, stages = DeviceTarget("cpu", family), {}
    options = driver.CompileOptions([site], observe=stages.__setitem__)
    driver.compile_model(Model(Source(model.SerializeToString())), options)
    machine = llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, features)
    sources = stages["source"][0].sources()
    text = "".join(machine.emit_assembly(llvm.parse_assembly(x)) for x in sources)
    lines = re.findall(r"^\t((?:ldtile|tile|tdp)\w+)(.*)", text, re.MULTILINE)
    return " ".join(name + "".join(re.findall(r"%tmm(\d)", rest)) for name, rest in lines), text


def test_the_machine_code_for_block_quantized_weights():
    found, _ = tile_instructions(block_product(4, 96, zero_points=False))
    halves = "tilezero0 tileloadd3 tdpbssd320 tilezero1 tileloadd4 tdpbssd421"
    assert f"tileloadd2 {halves} tilestored0 tilestored1" in found


def test_the_configuration_has_the_layout_of_ldtilecfg():
    found = TileUnit((TileShape(16, 64), TileShape(8, 32))).configuration()
    assert len(found) == 64
    assert {at: x for at, x in enumerate(found) if x} == {0: 1, 16: 64, 18: 32, 48: 16, 49: 8}


def test_the_machine_code_of_the_main_loop():
    """Each product has the sums, the rows and the columns in the tiles that were loaded so."""
    model, _ = one_node("MatMul", normal(128, 256), normal(256, 256), constants=[1])
    found, text = tile_instructions(model)
    products = "tdpbf16ps640 tdpbf16ps741 tdpbf16ps652 tdpbf16ps753"
    rows, columns = "tileloaddt14 tileloaddt15", "tileloadd6 tileloadd7"
    assert f"{columns} {rows} {products} {rows} {products} {columns} {products}" in found
    assert found.count("ldtilecfg") == found.count("tilerelease") == 1 and "vcvtne" in text
