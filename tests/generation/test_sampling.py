import numpy as np
import pytest

import onnxjit
from onnxjit.generation.writing.sampling import Sampler

LOGITS = np.random.default_rng(0).standard_normal(12).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 4, 1), (2, 0, 0.6), (1, 6, 0.8), (1, 99, 1e-9), (1e-300, 0, 1)],
)
def test_tokens_are_as_frequent_as_sorting_makes_them(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp((LOGITS[order] - LOGITS.max()).astype(float) / temperature)
    weights[(weights.cumsum() - weights) / weights.sum() >= top_p] = 0
    expected = np.bincount(order, weights / weights.sum(), 12)
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    found = np.bincount([sampler.pick(LOGITS) for _ in range(4000)], minlength=12) / 4000
    assert not found[expected == 0].any() and np.abs(found - expected).max() < 0.025


def test_logits_that_are_not_finite():
    sampler = Sampler(1, 0, 1, seed=0)
    assert {sampler.pick(np.float16([-np.inf, 0, -np.inf])) for _ in range(50)} == {1}
    with pytest.raises(onnxjit.Error, match="logits hold nan"):
        sampler.pick(np.float32([0, np.nan]))
