"""Quantized layers are exact with each processor's instructions for bytes."""

import numpy as np
import pytest
from support import Net, assert_close, run, unfused_result, without_features

from onnxjit.compiler import target

HOST = target.host_target()
NEWER = {"avx512bw": "avx512v avxvnni", "avx2": "avx512 avxvnni", "sse4.1": "avx fma f16c"}
"""For an x86 processor with no more than a feature, how the names of those that it lacks begin."""


@pytest.fixture(params=["host", *filter(HOST.has, NEWER)])
def processor(request, monkeypatch):
    without_features(monkeypatch, NEWER.get(request.param, ""))
    return request.param


def test_sums_never_saturate(processor):
    """Weights of each spread have a few of the largest, and meet rows of the largest bytes."""
    random, net = np.random.default_rng(0), Net()
    x, products = net.input("x", ["n", 204], np.uint8), []
    for spread, most in (9, 64), (99, 64), (9, 128), (33, 128):
        w = random.normal(0, spread, (204, 40)).clip(-most, most - 1)
        w[8:16, 3], w[70:72, 21], w[200:, 39], w[130:136, 17] = -most, most - 1, most - 1, 43
        products.append(net.MatMulInteger(x, w.astype(np.int8)))
    feed = {"x": random.choice(np.uint8([0, 254, 255, 255]), (9, 204))}
    feed["x"][0] = 255
    session = net.session(*products)
    assert_close(run(session, **feed), unfused_result(net.model(*products), feed))
    assert processor == "host" or all("x4, int8" in x.detail for x in session.explain().tasks)


@pytest.mark.parametrize("stored", [np.uint8, np.int8])
def test_activations_and_residuals_of_every_byte(processor, stored):
    """Scales are powers of two, so that no rounding depends on an FMA."""
    net, low = Net(), np.iinfo(stored).min

    def through_bytes(x, scale, zero):
        form = np.float32(scale), stored(low + zero)
        return net.DequantizeLinear(net.QuantizeLinear(x, *form), *form)

    x = net.input("x", ["n", 48], stored)
    y = net.DequantizeLinear(x, np.float32(2**-4), stored(low + 101))
    w = net.DequantizeLinear(np.eye(48, dtype=np.int8)[::-1] * 3, np.float32(0.5))
    z = through_bytes(net.MatMul(y, w), 2**-4, 131)
    results = through_bytes(net.Mul(z, net.Sigmoid(z)), 2**-5, 9), net.Add(z, y), net.Tanh(y)
    outputs = [net.QuantizeLinear(x, np.float32(2**-4), stored(low + 77)) for x in results]
    feed = {"x": (np.arange(48 * 23) * 7).astype(stored).reshape(-1, 48)}
    assert_close(run(net.session(*outputs), **feed), unfused_result(net.model(*outputs), feed))


@pytest.mark.parametrize(("outputs", "channels"), [(4, 36), (2, 36), (4, 116)])
def test_winograd_is_exact_at_the_largest_sums(processor, outputs, channels, prefer_engines):
    """With 116 channels of the largest weights, a patch of 4×4 would overflow, and is refused."""
    prefer_engines("winograd", **({"outputs": outputs} if channels < 100 else {}))
    random, net = np.random.default_rng(0), Net()
    w = random.choice(np.int8([-128, 127, 5]), (20, channels, 3, 3))
    w[0], w[1], w[2] = -128, 127, np.outer([1, -1, 1], [127, -127, 127])
    net.ConvInteger(
        net.input("x", ["n", channels, "h", "w"], np.uint8), w, np.uint8(7), pads=[1] * 4
    )
    x = random.choice(np.uint8([0, 255]), (2, channels, 9, 14))
    x[1] = 255
    session = net.session()
    assert_close(run(session, x=x), unfused_result(net.model(), {"x": x}))
    details = [task.detail for task in session.explain().tasks if task.engine == "winograd"]
    assert not HOST.is_x86 or f"F({outputs if channels < 100 else 2},3)" in details[0]
