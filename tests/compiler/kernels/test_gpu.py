"""Each GPU engine with each kind of knobs, at ragged sizes that are small enough to simulate."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
from support import SHAPES, Net, assert_close, check, engines, normal, run

import onnxjit
from onnxjit.api.state import state_of
from onnxjit.compiler.kernels.gpu.gemm import tile_rules
from onnxjit.compiler.kernels.gpu.gemm.tiling import Form
from onnxjit.devices.base import Traits
from onnxjit.devices.opencl import program
from onnxjit.plan.dims import evaluate, symbol


@pytest.fixture(params=SHAPES)
def any_knobs(request, use_device):
    use_device(request.param)


def test_image_engines(any_knobs):
    net = Net()
    y = net.Conv(net.input("x", ["n", 3, "h", "w"]), normal(10, 3, 3, 3), normal(10), pads=[1] * 4)
    z = net.Conv(net.Relu(y), normal(10, 1, 3, 3), group=10, pads=[1] * 4)
    z = net.Add(net.Conv(z, normal(10, 5, 2, 3), group=2, pads=[1, 1, 0, 1]), y)
    z = net.MaxPool(z, kernel_shape=[4, 3], strides=[2, 2], pads=[1, 0, 1, 1])
    session = check(net.model(z, net.GlobalAveragePool(z)), {"x": normal(2, 3, 5, 7)})
    assert {"map", "conv", "depthwise", "pool", "rows"} == set(engines(session))


def test_text_engines(any_knobs):
    net = Net()
    x = net.Gather(normal(9, 12), net.input("ids", ["n", "t"], np.int64))
    x = net.LayerNormalization(x, normal(12))
    q = net.Gelu(net.MatMul(x, normal(12, 12)))
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(x, perm=[0, 2, 1]))), x)
    session = check(net.model(y, net.CumSum(y, 1)), {"ids": np.arange(38).reshape(2, 19) % 9})
    assert {"rows", "matmul", "attention"} <= {x.removeprefix("flash_") for x in engines(session)}


@pytest.mark.parametrize(
    ("device", "knobs"),
    [
        ("discrete-gpu", {"tile": "1x4/1x1", "split": 1}),
        ("discrete-gpu", {"tile": "32x64/4x16", "split": 2}),
        ("cuda", {"tile": "32x32/32x8", "split": 2, "stages": 4}),
        ("cuda", {"tile": "128x128/16x16", "split": 1}),
        ("mobile-gpu", {"tile": "16x16/4x4"}),
    ],
    ids=str,
)
def test_any_tiling_is_right(device, knobs, use_device, prefer_engines):
    use_device(device)
    prefer_engines("matmul", **knobs)
    net, a, b = Net(), normal(35, 21), normal(21, 67)
    left, right = net.input("a", [None, 21]), net.input("b", [21, None])
    turned = net.Transpose(net.input("c", [None, 21]))
    session = net.session(*(net.MatMul(left, x) for x in (b, right, turned)))
    assert_close(run(session, a=a, b=b, c=b.T.copy()), [a @ b] * 3)


def test_more_sizes_than_fit_among_the_arguments(use_device):
    use_device("opencl")
    net, random = Net(), np.random.default_rng(0)
    shapes = [[[1, 3][bit] for bit in random.integers(0, 2, 6)] for _ in range(36)]
    net.Sum(*(net.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    session = check(net.model(), {f"x{i}": normal(*s, seed=i) for i, s in enumerate(shapes)})
    assert not state_of(session).variants.latest.plan.devices[1].module.functions[0].by_value


def test_positions_keep_64_bits(any_knobs):
    net = Net()
    count = net.Squeeze(net.Shape(net.input("x", ["n"])))
    net.Range(net.Mul(count, 1 << 33), net.Mul(count, 1 << 34), 1 << 33)
    assert run(net.session(), x=normal(5))[0].tolist() == [n << 33 for n in range(5, 10)]


def test_signed_integers_wrap(any_knobs):
    net, x = Net(), np.int32([2**31 - 1, -(2**31), 5])
    net.Greater(net.Add(net.input("x", ["n"], np.int32), np.int32(1)), "x")
    assert run(net.session(), x=x)[0].tolist() == [False, True, True]


def test_each_run_takes_the_tile_and_the_split_for_its_size():
    gpu, rows = Traits("opencl", 40, 1024, 48 << 10, True, 16, False, True, False), symbol("rows")

    def choose(count, **changed):
        traits, sizes = dataclasses.replace(gpu, **changed), tile_rules.Sizes(1, rows, 512)
        every = tile_rules.tilings(traits, Form.FMA, np.dtype("f4"), sizes)
        rungs = tile_rules.ladder(traits, Form.FMA, every, sizes, 64)
        (tile,) = (x for x, takes in rungs if evaluate(takes, {"rows": count}))
        parts = tile_rules.usual_parts(traits, Form.FMA, sizes.tiles(tile), 64)
        return tile.height, tile.width, evaluate(parts, {"rows": count})

    assert [choose(n) for n in (4096, 512, 64, 8)] == [
        (128, 128, 1),
        (64, 64, 1),
        (64, 64, 5),
        (32, 32, 2),
    ]
    assert sum(choose(4096, shared_bytes=16 << 10)[:2]) <= 120


@pytest.mark.skipif("OCLGRIND_LOG" not in os.environ, reason="only under Oclgrind")
@pytest.mark.parametrize(
    ("body", "words"), [("x[0] = 1;", "data race"), ("x[get_global_id(0)] = 1;", "Invalid write")]
)
def test_the_simulator_does_report_faults(body, words):
    x = onnxjit.devices.get("opencl:0").zeros(3, np.int32)
    module = onnxjit.devices.Module(f"kernel void bad(global int *x) {{ {body} }}")
    module["bad"](x, grid=1, block=4).wait()
    log = Path(os.environ["OCLGRIND_LOG"])
    assert words in log.read_text()
    log.write_text("")


def test_a_kernel_that_allows_only_a_small_group_gets_one(use_device, monkeypatch, compiles):
    use_device("discrete-gpu")
    monkeypatch.setattr(program.Program, "_most_threads", lambda *_: 32)
    net = Net()
    net.Softmax(net.MatMul(net.input("x", ["rows", 70]), normal(70, 600) / 8))
    session = check(net.model(), {"x": normal(90, 70)})
    _, device = state_of(session).variants.latest.plan.devices
    assert max(x.group for x in device.module.functions) == 32 and len(compiles) == 2
