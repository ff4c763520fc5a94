"""The distribution of picked tokens, beside float64 and a full sort."""

import numpy as np
import pytest

import onnxjit
from onnxjit.generation.writing.options import Options
from onnxjit.generation.writing.writer import Request

LOGITS = np.random.default_rng(0).standard_normal(12).astype(np.float32)
WIDE = np.random.default_rng(1).standard_normal(5003).astype(np.float32)


def writer(prompt=(0,), **options):
    return Request(
        list(prompt), Options(max_new_tokens=None, **options), frozenset(), 9999
    ).writer()


def tokens(logits, count, **options):
    own = writer(**options)
    return [own.write(logits).token for _ in range(count)]


def probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order] - logits.max()).astype(float) / temperature)
    weights[((weights.cumsum() - weights) / weights.sum() >= top_p) | (weights < min_p)] = 0
    return np.bincount(order, weights / weights.sum(), logits.size)


@pytest.mark.parametrize("logits", [LOGITS, WIDE], ids=len)
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.5, "top_k": 4},
        {"temperature": 2, "top_p": 0.6},
        {"top_k": 6, "top_p": 0.8},
        {"top_k": 99, "top_p": 1e-9},
        {"temperature": 1e-300},
        {"temperature": 0.7, "min_p": 0.2},
        {"top_p": 0.7, "min_p": 0.3},
        {"top_k": 900, "min_p": 0.1},
    ],
    ids=str,
)
def test_tokens_are_as_frequent_as_sorting_makes_them(logits, options):
    expected = probabilities(logits, **options)
    found = np.bincount(tokens(logits, 2000, seed=0, **options), minlength=logits.size) / 2000
    assert not found[expected == 0].any()
    for order in (np.argsort(logits), slice(None)):
        assert np.abs((found - expected)[order].cumsum()).max() < 0.035


def test_a_seed_draws_by_the_running_sum_and_each_choice_has_its_own():
    fractions = 1 - np.random.default_rng(7).random(50)
    expected = probabilities(WIDE).cumsum().searchsorted(fractions).tolist()
    assert tokens(WIDE, 50, temperature=1, seed=7) == expected
    request = Request([0], Options(temperature=1, seed=7), frozenset(), 9)
    assert len({request.writer(n).write(WIDE).token for n in (0, 1, 2, 1)}) == 3


def test_a_new_writer_repeats_one_without_a_seed():
    first = writer(temperature=1)
    picked = [first.write(WIDE).token for _ in range(9)]
    second = first.anew()
    assert [second.write(WIDE).token for _ in range(9)] == picked != tokens(WIDE, 9, temperature=1)


def test_logits_that_are_not_finite():
    for temperature in (1, 1e300):
        assert set(tokens(np.float16([-np.inf, 0, -np.inf]), 50, temperature=temperature)) == {1}
    with pytest.raises(onnxjit.Error, match="logits hold nan"):
        writer().write(np.float32([0, np.nan]))


def test_penalties_and_their_order():
    prompt, counts, expected = [3, 6, 6, 9], np.zeros(12), []
    for _ in range(40):
        scores = LOGITS + np.bincount([4, 6, 7], [1.5, -0.4, -np.inf], 12)
        is_seen = np.isin(np.arange(12), prompt) | (counts > 0)
        scores = np.where(is_seen, np.where(scores < 0, scores * 1.7, scores / 1.7), scores)
        expected.append((scores - 0.3 * (counts > 0) - 0.2 * counts).argmax())
        counts[expected[-1]] += 1
    options = {"repetition_penalty": 1.7, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    (logits := LOGITS.copy()).flags.writeable = False
    biases = {4: 1.5, "6": -0.4, 7: -np.inf}
    assert tokens(logits, 40, prompt=prompt, logit_bias=biases, **options) == expected


@pytest.mark.parametrize(("logits", "top"), [(WIDE, 5), (LOGITS, 20), (WIDE, 0)])
def test_log_probabilities_are_the_models_own(logits, top):
    found = writer(logprobs=top, temperature=0.3, logit_bias={2: 99}).write(logits).logprob
    expected, order = np.log(probabilities(logits)), np.argsort(-logits)[:top]
    assert (found.token, found.logprob) == (2, pytest.approx(expected[2], abs=1e-5))
    assert [x.token for x in found.top] == order.tolist()
    assert [x.logprob for x in found.top] == pytest.approx(expected[order], abs=1e-5)
