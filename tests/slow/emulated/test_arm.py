"""The CPU's engines on AArch64, for three generations of instructions: `make test-arm`."""

import platform

import numpy as np
import pytest
from support import Net, assert_close, engines, error, in_bfloat16, load, normal, unfused_result

from onnxjit.api.explain import Stage
from onnxjit.compiler import target
from onnxjit.system import host
from onnxjit.tools.stages import lines_of

FEATURES = {"neon": ["dotprod", "i8mm", "bf16"], "dotprod": ["i8mm", "bf16"], "i8mm": []}
"""Each generation, with the features that it lacks."""


@pytest.fixture
def features(request, monkeypatch):
    """QEMU has them all. Older processors are made by leaving some out."""
    assert platform.machine() == "aarch64"
    found = host.arm_features() | dict.fromkeys(FEATURES[request.param], False)
    monkeypatch.setattr(host, "arm_features", lambda: found)
    monkeypatch.setattr(target, "host_target", target.host_target.__wrapped__)
    return request.param


def on(*names):
    return pytest.mark.parametrize("features", names, indirect=True)


def agrees(net, **feed):
    session = load(model := net.model())
    assert_close(session.run(None, feed), unfused_result(model, feed), floor=1)
    return session


def source_of(session):
    return "\n".join(lines_of(session, None, Stage.source))


@on("neon")
def test_a_convolutional_network(features):
    net = Net()
    y = net.Relu(net.Conv(net.input("x", [1, 3, 62, 62]), normal(72, 3, 3, 3) / 5, pads=[1] * 4))
    y = net.Conv(y, normal(72, 1, 3, 3) / 3, group=72, strides=[2, 2])
    y = net.Conv(net.Conv(y, normal(16, 72, 1, 1) / 8), normal(32, 16, 3, 3) / 12)
    y = net.MaxPool(net.Conv(y, normal(32, 4, 3, 3) / 6, group=8), kernel_shape=[2, 2])
    net.Conv(net.Tanh(y), normal(5, 32, 1, 1))
    used = engines(agrees(net, x=normal(1, 3, 62, 62)))
    assert {"band", "winograd", "grouped", "pool", "conv"} <= set(used)


@on("neon")
def test_attention_and_few_rows(features):
    net = Net()
    q = net.MatMul(x := net.input("x", ["t", 64]), normal(64, 64) / 8)
    net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(x))), x)
    for rows in (3, 37):
        assert engines(agrees(net, x=normal(rows, 64) / 3))[-2:] == ["matmul", "attention"]


@on(*FEATURES)
def test_int8(features):
    net, random = Net(), np.random.default_rng(0)
    form = np.float32(2**-4), np.uint8(100)

    def conv(x, *shape, **attributes):
        w = random.integers(-127, 127, shape, np.int8)
        return net.QLinearConv(x, *form, w, np.float32(2**-9), np.int8(0), *form, **attributes)

    y = conv(net.input("x", [1, 24, "h", 9], np.uint8), 40, 24, 3, 3, pads=[1] * 4)
    y = net.Reshape(conv(y, 40, 1, 3, 3, group=40, pads=[1] * 4), [-1, 360])
    net.MatMulInteger(y, random.integers(-128, 127, (360, 21), np.int8), form[1])
    for height in (1, 11):
        session = agrees(net, x=random.integers(0, 255, (1, 24, height, 9), np.uint8))
    source = source_of(session)
    assert ["sdot" in source, "smmla" in source] == [features == x for x in ("dotprod", "i8mm")]


@on("neon", "dotprod")
def test_blocks_of_four_bits(features):
    net, random = Net(), np.random.default_rng(0)
    weights = random.integers(0, 256, (21, 2, 16), np.uint8), normal(21, 2)
    form = {"K": 64, "N": 21, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
    net.MatMulNBits(net.input("x", ["rows", 64]), *weights, **form)
    x = random.integers(-127, 128, (9, 64)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding changes nothing
    assert ("sdot" in source_of(agrees(net, x=x / 128))) == (features == "dotprod")


@on("i8mm")
@pytest.mark.parametrize(("depth", "instruction"), [(64, "bfmmla"), (34, "bfdot")])
def test_half(features, depth, instruction):
    net, b = Net(), normal(depth, 45)
    net.MatMul(net.input("a", ["rows", depth]), b)
    session = net.session(precision="half")
    for a in (normal(rows, depth) for rows in (1, 3, 29)):
        assert error(session.run(None, {"a": a})[0], in_bfloat16(a) @ in_bfloat16(b)) < 1e-6
    assert instruction in source_of(session)


@on("i8mm")
def test_half_attention(features):
    net, feed = Net(), {"x": normal(2, 37, 40) / 3}
    x = net.input("x", [2, "t", 40])
    net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    session = net.session(precision="half")
    assert error(session.run(None, feed)[0], unfused_result(net.model(), feed)[0]) < 1e-2
    assert engines(session) == ["half_attention"] and "bfdot" in source_of(session)
