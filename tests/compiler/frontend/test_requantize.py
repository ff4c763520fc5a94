"""Quantized models stay on bytes between their layers."""

import numpy as np
import pytest
from support import Net, engines, load, normal, onnxruntime_result, run

from onnxjit.api.explain import Stage
from onnxjit.tools.stages import lines_of


def network(stored, zero):
    net, random = Net(), np.random.default_rng(0)

    def through_bytes(x, scale, shift=0):
        form = np.float32(scale), stored(zero + shift)
        return net.DequantizeLinear(net.QuantizeLinear(x, *form), *form)

    def conv(x, *shape, **attributes):
        scales = np.float32(random.uniform(0.001, 0.002, shape[0]))
        w = net.DequantizeLinear(random.integers(-60, 60, shape, np.int8), scales, axis=0)
        return net.Conv(x, w, normal(shape[0]) / 9, **attributes)

    x = through_bytes(net.input("x", ["n", 8, 13, 11]), 0.03)
    a = through_bytes(conv(x, 24, 8, 1, 1), 0.011, 3)
    b = through_bytes(conv(a, 24, 1, 3, 3, group=24, pads=[1] * 4), 0.007)
    c = through_bytes(net.Add(through_bytes(conv(b, 24, 24, 1, 1), 0.005), a), 0.013)
    d = through_bytes(net.MaxPool(c, kernel_shape=[3, 3], pads=[1] * 4), 0.013)
    e = through_bytes(net.AveragePool(c, kernel_shape=[3, 3], pads=[1] * 4), 0.009, 1)
    f = through_bytes(net.Concat(d, e, b, axis=1), 0.013)
    net.QuantizeLinear(conv(f, 8, 72, 1, 1), np.float32(0.02), stored(zero))
    return net.model()


@pytest.mark.parametrize(("stored", "zero"), [(np.uint8, 120), (np.uint8, 0), (np.int8, -9)])
def test_depthwise_pools_adds_and_concatenations_work_on_bytes(stored, zero, cpu_and_gpu):
    session, x = load(model := network(stored, zero)), normal(2, 8, 13, 11)
    steps = run(session, x=x)[0].astype(int) - onnxruntime_result(model, {"x": x})[0]
    assert np.abs(steps).max() <= 1 and np.mean(steps != 0) < 0.02
    assert {"depthwise", "pool"} <= set(engines(session))
    types, stored_types = {}, set()
    for line in map(str.split, lines_of(session, None, Stage.fused)):
        if line[0].startswith("v") and line[0].endswith(":"):
            types[line[0][:-1]] = line[1]
        elif line[0].startswith("m") and line[-2] == "=":
            stored_types.add(types[line[-1]])
    assert stored_types <= {"uint8", "int8", "int16"} and "uint8" in stored_types


@pytest.mark.parametrize("stored", [np.uint8, np.int8, np.uint16, np.int16])
def test_ties_go_to_even_before_an_odd_zero_point_is_added(stored):
    net, limits = Net(), np.iinfo(stored)
    net.QuantizeLinear(net.input("x", [8]), np.float32(2), stored(7))
    x = np.float32([1, 3, 5, -1, -3, 1e30, -np.inf, np.nan])
    assert run(net.session(), x=x)[0].tolist() == [7, 9, 9, 7, 5, limits.max, *[limits.min] * 2]


def test_the_scale_of_a_mask_does_not_overflow():
    net = Net()
    mask = net.DequantizeLinear(net.input("mask", [2], np.uint8), np.float32(1e36), np.uint8(255))
    x = net.DequantizeLinear(net.input("x", [2], np.uint8), np.float32(0.001))
    net.QuantizeLinear(net.Add(x, mask), np.float32(0.0001), np.uint8(10))
    assert run(net.session(), mask=np.uint8([255, 0]), x=np.uint8([5, 5]))[0].tolist() == [60, 0]
