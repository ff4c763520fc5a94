"""The math library and casts, against float64 NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import Net, apply, as_held, run

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 3e38, -3e38]


def samples(dtype):
    random = np.random.default_rng(0)
    wide = random.choice([-1, 1], 4000) * 10 ** random.uniform(-37, 38, 4000)
    parts = [SPECIAL, np.linspace(-12, 12, 20001), np.linspace(-750, 750, 9001), wide]
    return as_held(np.concatenate(parts).astype(dtype))


def assert_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    finite &= as_held(rounded) == rounded
    unit = np.abs(np.spacing(rounded[finite])).astype(np.float64)
    assert (np.abs(actual[finite] - exact[finite]) / unit).max() <= ulps


FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 3),
    "Tanh": (np.tanh, 6),
    "Erf": (np.vectorize(math.erf), 12),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 3),
    "Softplus": (lambda x: np.logaddexp(0, x), 6),
    **{
        f"A{name}": (getattr(np, f"arc{name}"), 6)
        for name in ("tan", "sin", "cos", "sinh", "cosh", "tanh")
    },
    "Sinh": (np.sinh, 5),
    "Cosh": (np.cosh, 5),
    "Sin": (np.sin, 1),
    "Cos": (np.cos, 1),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in FUNCTIONS for dtype in (np.float32, np.float64)],
)
@np.errstate(all="ignore")
def test_functions(name, dtype, any_device):
    x, (exact, ulps) = samples(dtype), FUNCTIONS[name]
    if name in ("Sin", "Cos") and (any_device != "cpu" or dtype == np.float64):
        ulps = 4  # as OpenCL bounds the driver's own
        x = np.append(x, (np.pi / 2 * np.arange(0, 3e6, 997), 10 ** np.linspace(0, 308, 3010)))
        x = x.astype(dtype)
    assert_ulps(apply(name, x), exact(x.astype(np.float64)), ulps)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32])
def test_short_integers_divide_exactly(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, low + 1, -7, -1, 0, 1, 2, 3, 7, high // 3, high - 1, high]).astype(
        dtype
    )
    a, b = (x.astype(np.int64) for x in np.meshgrid(values, values))
    exact = np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))
    np.testing.assert_array_equal(
        apply("Div", a.astype(dtype), b.astype(dtype)), exact.astype(dtype)
    )


@np.errstate(all="ignore")
def test_powers(any_device):
    values = [*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 2.5, 10, -7, 1.0001, 100, 16777217]
    base, exponent = (as_held(np.array(x, np.float32)) for x in np.meshgrid(values, values))
    exact, ulps = np.power(base.astype(np.float64), exponent), 1 if any_device == "cpu" else 16
    assert_ulps(apply("Pow", base, exponent), exact, ulps)
    whole = apply("Pow", np.array([2, -3, 7, -1, 5]), np.array([62, 3, 0, -3, -1]))
    assert whole.tolist() == [2**62, -27, 1, -1, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_the_remainder_of_floats_is_exact(dtype, any_device):
    a, b = samples(dtype)[::7], np.random.default_rng(0).permutation(samples(dtype))[::7]
    a, b = (
        np.append(x, y.ravel())
        for x, y in zip((a, b), np.meshgrid(*[as_held(dtype(SPECIAL))] * 2), strict=True)
    )
    np.testing.assert_array_equal(as_held(apply("Mod", a, b, fmod=1)), as_held(np.fmod(a, b)))


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
@np.errstate(all="ignore")
def test_every_8_bit_float_converts_exactly_and_ties_go_to_even(name):
    every = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{name}"))
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(cast(every, np.float32), wide)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate(
        [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e9])]
    )
    np.testing.assert_array_equal(
        cast(x, every.dtype, saturate=0).astype("f4"), x.astype(every.dtype).astype("f4")
    )


def cast(x, dtype, **options):
    return apply("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **options)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@np.errstate(all="ignore")
def test_every_half_converts_exactly_and_ties_go_to_even(half, any_device):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(cast(every, np.float32), wide)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate(
        [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520, 1e6]]
    )
    x = x.astype(np.float32)
    np.testing.assert_array_equal(cast(x, half).astype("f4"), x.astype(half).astype("f4"))


TYPES = ["bool", "int8", "uint8", "int16", "uint32", "int32", "int64", "uint64", "f2", "f4", "f8"]


@pytest.mark.parametrize("source", TYPES)
@np.errstate(all="ignore")
def test_a_cast_is_the_same_in_a_kernel_as_when_folded(source, any_device):
    x = np.array([*SPECIAL, 0.7, -0.7, 200.5, -200.5, 70000, 3e9, -3e9, 1e19, 2e19]).astype(source)
    types = [name for name in TYPES if name != "f8" or "webgpu" not in any_device]
    net, codes = Net(), [helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in types]
    net.input("x", x.shape, x.dtype)
    results = run(net.session(*(net.Cast("x", to=code) for code in codes)), x=x)
    for target, result in zip(types, results, strict=True):
        np.testing.assert_array_equal(result, cast(x, target, constants=[0]), target)
