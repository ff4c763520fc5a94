"""Proposals from n-grams, and how many of them a step verifies."""

import random
from statistics import fmean

import pytest
from toy_decoders import ToyPacked, ToyWriter

from onnxjit.generation.scheduling.proposals import Proposer
from onnxjit.generation.scheduling.speculation import Speculation


def steps_for(prompt, answer, row_cost=0.1, sequences=1):
    """The rows of each step that writes a given answer, where a further row takes so much time."""
    speculation, tokens, steps = Speculation(), list(prompt), []
    proposer, whole = Proposer(tokens), prompt + answer
    while left := whole[len(tokens) :]:
        proposer.update()
        offers = [(proposer, min(len(left) - 1, 15), []) for _ in range(sequences)]
        speculation.propose(sequences, offers)
        steps.append(rows := sum(1 + len(proposal) for *_, proposal in offers))
        speculation.observe(rows, 1 + (rows - 1) * row_cost)
        pairs = enumerate(zip([*offers[0][2], None], left, strict=False))
        tokens += left[: 1 + next(i for i, (guess, token) in pairs if guess != token)]
    return steps


def words(count, seed, vocabulary=200):
    return random.Random(seed).choices(range(vocabulary), k=count)


def test_an_edited_text_takes_few_steps():
    edited = [x + (i % 40 == 39) for i, x in enumerate(words(400, 0))]
    steps = steps_for(words(400, 0), edited)
    assert len(steps) < 400 / 5 and max(steps) <= 16 and sum(steps) < 400 * 1.4


def test_it_backs_off_where_proposals_fail():
    steps = steps_for(words(400, 0, vocabulary=50), words(800, 1, vocabulary=50))
    assert sum(steps[:20]) > 25 and sum(steps[-400:]) < 420


def test_dear_rows_and_a_full_batch_make_proposals_shorter():
    edited = [x + (i % 8 == 7) for i, x in enumerate(words(800, 0))]
    cheap, dear = (steps_for(words(800, 0), edited, cost) for cost in (0.03, 0.8))
    batch = steps_for(words(800, 0), edited, 0.25, sequences=8)
    assert fmean(cheap) > 1.3 * max(fmean(dear), fmean(batch) / 8)


def test_a_match_that_reaches_the_end_repeats():
    assert Proposer([9, 1, 2, 3, 1, 2, 3]).proposal(7) == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize("has_slots", [False, True])
def test_no_proposal_passes_the_last_token_or_the_pool(has_slots):
    model, prompt = ToyPacked(has_slots), list(range(11)) * 25
    pieces = list(model.scheduler(8, speculate=True).submit(prompt, ToyWriter(238, jumps=0)))
    assert pieces == model.expected(prompt, ToyWriter(238, jumps=0))
    assert sum(map(sum, model.steps)) == 8 * 64 and len(model.steps) < 238 / 2
