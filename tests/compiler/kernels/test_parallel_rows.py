"""What a GPU's threads share within one row gives the results that the steps have in order."""

import numpy as np
import pytest
from support import CPU, Net, assert_close, load, normal, run


@pytest.fixture(params=["cuda", "large-gpu"], autouse=True)
def gpu(request, use_device):
    use_device(request.param)


def agree(model, feeds, tolerance=0):
    session, reference = load(model), load(model, providers=[CPU])
    for feed in feeds:
        assert_close(run(session, **feed), run(reference, **feed), tolerance)
    return session


def test_long_rows_take_several_work_groups():
    net = Net()
    x, whole = net.input("x", [2, "n"]), net.input("whole", ["n", 8], np.int64)
    outputs = [net.Softmax(x), net.ReduceSum(whole, [0]), net.ReduceMax(net.Greater(x, 4.0))]
    outputs += [net.CumSum(net.Abs(x), 1, reverse=1), net.CumSum(whole, 0, exclusive=1)]
    sizes = (1, 70, 20_011)
    feeds = [{"x": normal(2, n), "whole": (normal(n, 8) * 1e12).astype(np.int64)} for n in sizes]
    session = agree(net.model(*outputs), feeds, 1e-5)
    assert sum("for each row" in task.detail for task in session.explain().tasks) >= 5


def test_sorting_keeps_ties_in_order_and_nan_on_top():
    net = Net()
    x, k = net.input("x", [2, "n"]), net.input("k", [1], np.int64)
    outputs = [net.TopK(x, k, largest=largest, outputs=2)[1] for largest in (0, 1)]
    feeds = []
    for n, count in ((1, 1), (32, 32), (33, 5), (257, 257), (2100, 40)):
        feeds.append({"x": np.round(normal(2, n) * 9), "k": np.array([count])})
        feeds[-1]["x"][0, ::31] = np.nan
    agree(net.model(*outputs), feeds)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatters_give_the_bits_of_updates_in_order(reduction):
    net, random = Net(), np.random.default_rng(0)
    data, updates = net.input("data", [9, 6]), net.input("updates", ["n", 6])
    rows, cells = net.input("rows", ["n", 1], np.int64), net.input("cells", ["n", 6], np.int64)
    outputs = (
        net.ScatterND(data, rows, updates, reduction=reduction),
        net.ScatterElements(data, cells, updates, reduction=reduction),
    )
    feeds = [
        {"data": normal(9, 6), "updates": normal(n, 6)}
        | {"rows": random.integers(-9, 9, (n, 1)), "cells": random.integers(-3, 8, (n, 6))}
        for n in (3, 17, 300)
    ]
    session = agree(net.model(*outputs), feeds)
    feeds[-1]["rows"][200] = 9
    with pytest.raises(ValueError, match="9"):
        run(session, **feeds[-1])


def test_suppression_over_several_blocks_of_boxes():
    net = Net()
    boxes, scores = net.input("boxes", [1, "n", 4]), net.input("scores", [1, 2, "n"])
    net.NonMaxSuppression(boxes, scores, net.input("most", [1], np.int64), [0.3], [-1.0])
    feeds = [
        {"boxes": normal(1, n, 4), "scores": normal(1, 2, n), "most": np.array([most])}
        for n, most in ((5, 9), (600, 1000), (600, 7))
    ]
    agree(net.model(), feeds)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (2, 2)])
def test_windows_that_share_their_loads(stride, dilation):
    net, window = Net(), {"strides": [1, stride], "dilations": [1, dilation]}
    x = net.input("x", [1, 12, 5, "w"])
    conv = net.Conv(x, normal(12, 1, 3, 3), group=12, pads=[1, 2, 1, 0], **window)
    pool = net.MaxPool(x, kernel_shape=[2, 3], **window)
    agree(net.model(conv, pool), [{"x": normal(1, 12, 5, w)} for w in (5, 14)], 1e-5)
