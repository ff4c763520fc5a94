"""Products with a factor that is known to be 0 are left out, unless the weights would show that."""

import numpy as np
import pytest
from support import Net, assert_close, check, engines, normal, run, unfused_result


@pytest.mark.parametrize(
    ("spelling", "weight", "multiplies"),
    [("Equal", 1, False), ("OneHot", 1, False), ("Equal", np.inf, True), ("shuffled", 1, True)],
)
def test_one_hot_rows_pick_their_weights(spelling, weight, multiplies):
    net, w = Net(), normal(11, 20)
    w[3, 4] = weight
    x = net.input("x", ["n", 5], np.int64)
    if spelling == "OneHot":
        rows = net.OneHot(x, 11, np.float32([0, 1]))
    else:
        classes = np.roll(np.arange(11), spelling == "shuffled")
        rows = net.Cast(net.Equal(net.Unsqueeze(x, [2]), classes), to=1)
    session = net.session(net.Sigmoid(net.Add(net.MatMul(rows, w), normal(20))))
    feed = {"x": np.array([[0, 3, 10, 11, -1], [-11, -12, 2**63 - 1, -(2**63), 2**32]])}
    assert_close(run(session, **feed), unfused_result(net.model(), feed))
    assert (set(engines(session)) != {"map"}) == multiplies


@pytest.mark.parametrize(
    ("image", "group", "window", "weight", "kept"),
    [
        ((1, 2), 1, {"pads": [1] * 4, "strides": [1, 2]}, 1, "×32×"),
        ((5, 9), 1, {"pads": [6] * 4, "dilations": [6, 6]}, 1, "×48×"),
        ((1, 4), 16, {"pads": [1] * 4}, 1, "window 1×3"),
        ((1, 1), 1, {"pads": [1] * 4}, np.nan, "×144×"),
    ],
)
def test_taps_that_only_cover_padding_are_dropped(image, group, window, weight, kept):
    net, w = Net(), normal(16, 16 // group, 3, 3)
    w[1, 0, 0, 0] = weight
    net.Conv(net.input("x", ["n", 16, *image]), w, group=group, **window)
    session, feed = net.session(), {"x": normal(2, 16, *image)}
    assert_close(run(session, **feed), unfused_result(net.model(), feed), floor=1)
    assert any(kept in task.detail for task in session.explain().tasks)


@pytest.mark.parametrize(("pad", "positions"), [(0, 4), (1, 7)])
def test_positions_that_no_part_of_a_split_reads_are_not_computed(pad, positions):
    net = Net()
    y = net.Conv(net.input("x", [1, 16, 14]), normal(64, 16, 3), strides=[2], pads=[pad] * 2)
    net.Mul(*(net.Slice(net.Slice(y, [i], [i + 32], [1]), [1], [5], [2]) for i in (0, 32)))
    session = check(net.model(), {"x": normal(1, 16, 14)}, floor=1)
    assert any(task.detail.startswith(f"{positions}×48×64") for task in session.explain().tasks)
