"""Paired products, in the form for each kind of AMD core. Any x86 with AVX2 can run them all."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from hard_numbers import INPUTS, WEIGHTS, draw, judge
from support import Net, check, engines, load, normal, one_node, run

from onnxjit.compiler import driver, target
from onnxjit.compiler.families.cpu import CpuFamily
from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.kernels.engine import EngineChoice
from onnxjit.compiler.render.objects import _Unit
from onnxjit.storage.source import Source

HOST, CPU = target.host_target(), ["CPUExecutionProvider"]
AVX2 = "+avx,+avx2,+fma,+f16c,+popcnt"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vbmi2"

pytestmark = pytest.mark.skipif(not HOST.has("avx2"), reason="paired products take AVX2")


def pretend(monkeypatch, cpu, lanes=16):
    """Makes the choices for that processor, with the instructions that this one has."""
    shaped = target.Target(HOST.triple, cpu, HOST.features, 4 * lanes, 2 * lanes)
    if lanes == 16 and not HOST.has("avx512f"):
        pytest.skip("this form takes AVX-512")
    monkeypatch.setattr(target, "host_target", lambda: shaped)


@pytest.fixture(params=[("znver4", 16), ("znver5", 16), ("znver3", 8)], ids=lambda x: x[0])
def form(request, monkeypatch, prefer_engines):
    pretend(monkeypatch, *request.param)
    prefer_engines("paired_matmul", "paired_conv")


def product(w, threads=2, **options):
    """The session for `x @ w` with any number of rows, and a function that runs it."""
    net = Net()
    net.MatMul(net.input("x", ["batch", "rows", len(w)]), w)
    session = load(net.model(), threads=threads, providers=CPU, **options)
    return session, lambda x: run(session, x=x[None].astype(np.float32))[0][0]


def worst_row(got, x, w):
    wanted = x.astype(np.float64) @ w
    return (np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


def test_each_output_is_near_its_own_sum(form):
    for kind in ("normal", "dead filter", "faint filter", "blocks", "scaled features"):
        w = draw(WEIGHTS, kind, (70, 515)).T
        session, multiply = product(w)
        assert engines(session) == ["paired_matmul"]
        for inputs in INPUTS:
            x = draw(INPUTS, inputs, (23, 515))
            judge(multiply(x), np.matmul, x, w, 3e-6)


def test_a_row_that_meets_only_the_smallest_weights_of_a_column(form):
    w = normal(256, 96)
    ranks = np.abs(w).argsort(0).argsort(0).T
    _, multiply = product(w)
    for count in (1, 8, 30, 60, 120):
        x = np.where(ranks < count, 1, 1e-9) * normal(96, 256, seed=count)
        judge(multiply(x), np.matmul, x.astype(np.float32), w, 1e-5)


def test_the_worst_row_of_layers_like_a_transformers(form):
    """A few features are far larger, and after a GELU nearly all are positive."""
    random = np.random.default_rng(0)
    w = (random.standard_t(4, (1536, 96)) / 30 + 0.005).astype(np.float32)
    _, multiply = product(w)
    for outlier in (1, 10, 100, 3000):
        x = random.standard_normal((40, 1536))
        x[20:] = np.maximum(x[20:] + 0.5, -0.17)
        x[::2, [77, 308, 1400]] *= outlier
        x[5, 900] = 50 * outlier
        assert worst_row(multiply(x), x.astype(np.float32), w) < 2e-6


def test_zeros_give_the_bias_and_a_one_gives_its_weights(form):
    net, w, bias = Net(), normal(200, 50), normal(50)
    net.Gemm(net.input("x", [12, 200]), w, bias)
    x = normal(12, 200)
    x[[3, 8]] = 0
    x[8, 150] = 1
    (got,) = run(load(net.model(), providers=CPU), x=x)
    assert (got[3] == bias).all() and (got[8] == w[150] + bias).all()


def test_a_row_has_the_same_bits_among_any_others(form):
    w, x = normal(400, 150), normal(131, 400)
    x[::5] = np.maximum(x[::5], 0)
    x[7, 7], x[60:70, 300], x[1, :40] = np.inf, 1e5, 1e8
    (_, multiply), (_, on_five) = product(w, 1), product(w, 5)
    whole = multiply(x)
    np.testing.assert_array_equal(on_five(x), whole)
    for rows in (slice(0, 1), slice(1, 3), slice(3, 7), slice(58, 75)):
        np.testing.assert_array_equal(multiply(x[rows]), whole[rows])


def test_weights_from_sixteen_bits_stay_so(form):
    w, x = normal(300, 100).astype(np.float16).astype(np.float32), normal(17, 300)
    x[4] = np.maximum(x[4], 0)
    session, multiply = product(w)
    assert "paired products, float16 weights" in session.explain().tasks[-1].detail
    judge(multiply(x), np.matmul, x, w, 3e-6)


@pytest.mark.parametrize(("channels", "group", "strides"), [(45, 1, 2), (1100, 1, 1), (64, 2, 1)])
def test_convolution(channels, group, strides, form):
    net, taps = Net(), 3 if channels < 1000 else 1
    how = {"pads": [taps // 2] * 4, "group": group, "strides": [strides] * 2}
    x = net.input("x", ["n", channels, "h", "w"])
    net.Relu(net.Conv(x, normal(82, channels // group, taps, taps), normal(82), **how))
    session = check(net.model(), {"x": normal(2, channels, 9, 7)}, floor=10, providers=CPU)
    assert "paired_conv" in engines(session)


@pytest.mark.parametrize(
    ("cpu", "weights", "shape", "precision", "engine"),
    [
        ("znver4", "normal", (128, 384, 384), "float32", "paired_matmul"),
        ("znver5", "normal", (128, 384, 384), "float32", "paired_matmul"),
        ("znver4", "normal", (128, 384, 384), "fma", "matmul"),
        ("icelake-server", "normal", (128, 384, 384), "float32", "matmul"),
        ("znver4", "normal", (1, 384, 384), "float32", "matmul"),
        ("znver4", "normal", (128, 32, 384), "float32", "matmul"),
        ("znver4", "normal", (128, 384, 32), "float32", "matmul"),
        *(
            ("znver4", kind, (128, 384, 384), "float32", "matmul")
            for kind in ("whole", "sparse", "box", "one selection", "huge", "heavy tails")
        ),
    ],
)
def test_where_it_is_the_default(cpu, weights, shape, precision, engine, monkeypatch):
    pretend(monkeypatch, cpu)
    rows, depth, columns = shape
    w = draw(INPUTS | WEIGHTS, weights, (columns, depth)).T
    model, _ = one_node("MatMul", normal(rows, depth), w, constants=[1])
    assert engines(load(model, precision=precision, providers=CPU)) == [engine]


def test_a_decoder_keeps_fma(monkeypatch):
    pretend(monkeypatch, "znver4")
    net = Net()
    y = net.MatMul(net.input("x", ["batch", "tokens", 384]), normal(384, 384))
    assert "paired_matmul" in engines(load(net.model(), providers=CPU))
    net.Concat(net.input("past", ["batch", "earlier", 384]), y, axis=1)
    assert "matmul" in engines(load(net.model(), providers=CPU))


@pytest.mark.parametrize(
    ("cpu", "features", "sums", "broadcasts"),
    [("znver4", AVX512, 18, 2), ("znver5", AVX512, 18, 18), ("znver3", AVX2, 8, 12)],
)
def test_the_inner_loop_has_no_copy_and_no_spill(cpu, features, sums, broadcasts):
    """It runs at its speed only in the order in which it is written."""
    chosen, stages = target.describe("x86_64-unknown-linux-gnu", cpu, features), {}
    model, _ = one_node("MatMul", normal(96, 384), normal(384, 384), constants=[1])
    options = driver.CompileOptions(
        [DeviceTarget("cpu", CpuFamily(chosen))],
        choose=lambda _: EngineChoice("paired_matmul"),
        observe=stages.__setitem__,
    )
    driver.compile_model(Model(Source(model.SerializeToString())), options)
    machine = llvm.Target.from_triple(chosen.triple).create_target_machine(cpu, features, opt=1)
    loops = []
    for source in stages["source"][0].sources():
        if "sideeffect" in source:
            unit = _Unit(source, chosen)
            text = machine.emit_assembly(unit.module)
            loops += [
                re.findall(r"^\t(v\w+)\t(.*)", x, re.M) for x in re.split(r"\n\.LBB|\n\tj", text)
            ]
    pairs = ["vaddps", "vaddps", "vfmadd231ps"] * sums
    loop = max(loops, key=lambda x: sum(name == "vaddps" for name, _ in x))
    names = [name for name, _ in loop]
    assert [x for x in names if x in pairs] == pairs + ["vfmadd231ps"] * sums
    assert names.count("vbroadcastss") == broadcasts and "vmovaps" not in names
    assert not any("%rsp" in operands for _, operands in loop)
