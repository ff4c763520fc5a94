"""Numbers on which a shortcut would show, and the rule that every result is judged by.

Each function takes a random generator and a shape. Inputs have their features on axis 1 of an
image and on the last axis otherwise. Weights are made as `[filters, features, *taps]`.
"""

import numpy as np
from support import flushes

LARGEST, LEAST = float(np.finfo(np.float32).max), 2.0**-149


def _normal(random, shape):
    return random.standard_normal(shape)


def _with(*values, share=0.0):
    """Normal numbers, with these values in a few random places."""

    def make(random, shape):
        x = _normal(random, shape)
        count = int(share * x.size) or 2 * len(values)
        x.flat[random.choice(x.size, count, replace=False)] = np.resize(values, count)
        return x

    return make


def _scaled(axis, orders):
    """Normal numbers, whose scale differs by up to so many orders along an axis."""

    def make(random, shape):
        sizes = [n if a == axis % len(shape) else 1 for a, n in enumerate(shape)]
        return _normal(random, shape) * 10 ** random.uniform(-orders / 2, orders / 2, sizes)

    return make


def _blobs(random, shape):
    """Where a few boxes lie, which take all of the second axis."""
    found = np.zeros(shape, bool)
    for _ in range(3):
        box = [slice(*sorted(random.integers(0, n + 1, 2))) for n in shape]
        found[(slice(None), *box[1:]) if len(shape) < 3 else (..., *box[2:])] = True
    return found


def _lattice(random, shape):
    """One term in each window of three."""
    x = np.zeros(shape)
    x[(0, 0, *[slice(None, None, 3)] * (len(shape) - 2))] = 1
    return x


INPUTS = {
    "normal": _normal,
    "rectified": lambda random, shape: np.maximum(_normal(random, shape) - 1, 0),
    "mask": _blobs,
    "masked": lambda random, shape: _normal(random, shape) * _blobs(random, shape),
    "specks": lambda random, shape: random.random(shape) < 10 ** random.uniform(-3, -0.5),
    "lattice": _lattice,
    "whole": lambda random, shape: random.integers(-300, 300, shape),
    "large whole": lambda random, shape: (random.random(shape) < 0.004) * 1_234_567,
    "outliers": _with(30, -100, 300, -1e3, 65535),
    "huge": _with(1e6, -1e9, 1e20, -LARGEST, LARGEST / 3),
    "not finite": _with(np.inf, -np.inf, np.nan),
    "heavy tails": lambda random, shape: _normal(random, shape) ** 7,
    "tiny": lambda random, shape: np.exp(random.uniform(-86, -82, shape)),
    "subnormal": lambda random, shape: _normal(random, shape) * 1e-39,
    "small with outliers": lambda random, shape: _with(1e7)(random, shape) * 1e-25,
    "scales on axis 1": _scaled(1, 12),
    "scales on the last axis": _scaled(-1, 12),
}


def _selection(random, shape):
    x = np.zeros((shape[0], np.prod(shape[1:])))
    x[np.arange(len(x)), random.integers(0, x.shape[1], len(x))] = 1
    return x.reshape(shape)


def _blocks(random, shape):
    """Each half of the filters all but ignores a half of the features."""
    x = _normal(random, shape)
    x[::2, ::2] *= 1e-7
    x[1::2, 1::2] *= 1e-7
    return x


def _faint_tap(random, shape):
    x = _normal(random, shape)
    x[..., shape[-1] // 2] *= 1e-5
    return x


def _with_filter(make):
    """Normal weights, but for one filter."""

    def with_it(random, shape):
        x, number = _normal(random, shape), random.integers(shape[0])
        x[number] = make(random, shape)[number]
        return x

    return with_it


WEIGHTS = {
    "normal": lambda random, shape: _normal(random, shape) / 16,
    "ones": lambda random, shape: np.ones(shape),
    "box": lambda random, shape: np.full(shape, 1 / 64),
    "whole": lambda random, shape: random.integers(-100, 100, shape),
    "sparse": _with(0, share=0.8),
    "selection": _selection,
    "one selection": _with_filter(_selection),
    "dead filter": _with_filter(lambda random, shape: np.zeros(shape)),
    "faint filter": _with_filter(lambda random, shape: _normal(random, shape) * 1e-39),
    "huge": lambda random, shape: _normal(random, shape) * 1e30,
    "blocks": _blocks,
    "faint tap": _faint_tap,
    "scaled features": _scaled(1, 8),
    "scaled filters": _scaled(0, 8),
}


def draw(table, name, shape, seed=0):
    random = np.random.default_rng([seed, list(table).index(name), *shape])
    return table[name](random, shape).astype(np.float32)


def judge(got, product, x, w, bar, least_input=0.0):
    """Asserts that `got` is `product(x, w)`, which must be linear in each, as float64 gives it.

    Each output may be off by `bar` of its own sum of |x·w|, and by what underflows in float32.
    Where a direct sum in any order is exact, it must be exact. Infinity and NaN must be just where
    float64 has them. Only a sum that may overflow is let off. An engine that cannot hold subnormal
    inputs whole says with `least_input` how far off each may be.
    """
    x, w = x.astype(np.float64), w.astype(np.float64)
    sizes = np.abs(np.nan_to_num(x, posinf=0, neginf=0))
    with np.errstate(invalid="ignore"):
        wanted, own = product(x, w), product(sizes, np.abs(w))
        terms = product(np.sign(sizes), np.sign(np.abs(w)))
        underflow = np.finfo(np.float32).tiny if flushes() else LEAST
        allowed = bar * own + terms * underflow + least_input * product(np.sign(sizes), np.abs(w))
        if all((z == np.rint(z)).all() for z in (sizes, w * 64)):
            allowed[own < 2**18] = 0
        allowed[(terms == 1) & (product(np.sign(sizes), 1.0 * (w == 1)) == 1)] = 0
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        wrong = ~(same | (np.abs(got - wanted) <= allowed) | (own > LARGEST * 0.99))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} outputs are wrong. At {first}, {got[first]!r} "
            f"should be {wanted[first]!r}, within {allowed[first]:.1e}."
        )
