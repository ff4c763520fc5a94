"""Resize where a coordinate falls exactly between two pixels, and Resize of integers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from support import Net, apply, check, one_node, onnxruntime_result, run

HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF if new > 1 else 0,
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "tf_half_pixel_for_nn": lambda i, old, new: (i + HALF) * old / new,
}
ROUNDINGS = {
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}
SIZES = [(14, 19), (7, 2), (20, 6), (26, 28), (224, 19), (100, 15), (1, 5), (6, 1), (30_000, 1_400)]


def ramp(size):
    return np.arange(size, dtype=np.float32)


def resized_like(**attributes):
    net = Net()
    sizes = net.Shape(net.input("like", ["new"]))
    net.Resize(net.input("x", ["old"]), "", "", sizes, **attributes)
    return net.model()


@pytest.mark.parametrize(("coordinates", "rounding"), [*itertools.product(COORDINATES, ROUNDINGS)])
def test_a_tie_is_decided_exactly_at_any_size(coordinates, rounding):
    model = resized_like(coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    session = check(model, {"x": ramp(3), "like": ramp(4)})
    for old, new in SIZES:
        exact = (ROUNDINGS[rounding](COORDINATES[coordinates](i, old, new)) for i in range(new))
        (y,) = run(session, x=ramp(old), like=ramp(new))
        assert y.tolist() == [min(max(index, 0), old - 1) for index in exact]


def test_floor_picks_the_pixels_that_onnxruntime_picks():
    model = resized_like(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    session = check(model, {"x": ramp(14), "like": ramp(4)})
    for old, new in SIZES:
        feed = {"x": ramp(old), "like": ramp(new)}
        assert run(session, **feed)[0].tolist() == onnxruntime_result(model, feed)[0].tolist()


def test_a_tie_survives_the_rounding_of_a_scale_or_a_crop():
    assert apply("Resize", ramp(14), "", [19 / 14])[9] == 6
    upward = {"nearest_mode": "round_prefer_ceil", "coordinate_transformation_mode": "asymmetric"}
    assert apply("Resize", ramp(7), "", [2 / 7], **upward).tolist() == [0, 4]
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    assert apply("Resize", ramp(6), [0.1, 0.9], "", [5], **crop).tolist() == [0, 1, 2, 3, 4]


def test_a_kept_aspect_ratio_is_exact():
    x = np.tile(ramp(14), (28, 1))
    y = apply("Resize", x, "", "", [99, 19], keep_aspect_ratio_policy="not_larger")
    assert (y.shape, y[0, 9]) == ((38, 19), 6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_linear_interpolation_of_integers_truncates(dtype):
    x = (np.arange(24) ** 2 * 7).astype(dtype).reshape(1, 2, 3, 4)
    check(*one_node("Resize", x, "", [1.0, 1.0, 2.0, 4.0], mode="linear"))
    flat = np.full((5, 7), 101, dtype)
    assert (apply("Resize", flat, "", "", [13, 29], mode="linear") == 101).all()


def test_cubic_interpolation_of_integers_rounds_and_saturates():
    edge = np.array([0, 0, 255, 255], np.uint8)
    exact = apply("Resize", edge.astype(np.float32), "", [3.0], mode="cubic")
    assert exact.min() < -1 and exact.max() > 256
    y = apply("Resize", edge, "", [3.0], mode="cubic")
    assert y.tolist() == exact.round().clip(0, 255).tolist()
