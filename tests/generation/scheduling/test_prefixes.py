"""What is kept, who shares it, and what goes first."""

import random

import pytest
from toy_decoders import ToyPacked, ToyTurns, ToyWriter

both_kinds = pytest.mark.parametrize("new_model", [ToyPacked, ToyTurns])


def text(length, seed=0):
    return [20 + seed, *random.Random(seed).choices(range(11), k=length - 1)]


def asked(scheduler, prompt, most=1, scope=None):
    """How much of the prompt was cached, and the whole text."""
    stream = scheduler.submit(prompt, ToyWriter(most), scope)
    answer = [piece.token for piece in stream]
    return stream.cached_tokens, prompt + answer


@pytest.mark.parametrize(
    ("model", "cached"),
    [
        (ToyPacked(), [329, 299, 296, 100, 100]),
        (ToyPacked(has_slots=True), [329, 292, 292, 0, 100]),
        (ToyTurns(), [256, 256, 256, 64, 64]),
    ],
    ids=["pages", "slots", "turns"],
)
def test_what_a_chat_reads_again(model, cached):
    scheduler, prompt = model.scheduler(), text(300)
    whole = asked(scheduler, prompt, 30)[1]
    asked(scheduler, text(300, 1), 30)
    prompts = {
        "the next turn": whole + text(20, 2),
        "another answer": prompt,
        "a turn whose template spells the opening differently": prompt[:-4] + text(50, 3),
        "the same system prompt": prompt[:100] + text(50, 4),
        "and once more": prompt[:100] + text(50, 5),
    }
    assert [asked(scheduler, x)[0] for x in prompts.values()] == cached


@pytest.mark.parametrize("model", [ToyPacked(), ToyPacked(True), ToyTurns(), ToyTurns(True)])
def test_eight_users_at_once_read_their_system_prompt_once(model):
    scheduler = model.scheduler()
    streams = [scheduler.submit(text(650) + text(9, i), ToyWriter(50)) for i in range(1, 9)]
    for stream in streams:
        stream.watch(bool)
    next(streams[-1])
    assert [x.cached_tokens for x in streams] == [0, *[640] * 7]
    if isinstance(model, ToyPacked):
        assert len(model.written[0]) == 10 + 8


@both_kinds
def test_a_scope_keeps_its_prefixes_to_itself(new_model):
    scheduler = new_model().scheduler()
    cached = [
        asked(scheduler, text(130), scope=x)[0] // 64 for x in ("a", "b", None, "a", "b", None)
    ]
    assert cached == [0, 0, 0, 2, 2, 2]
    streams = [scheduler.submit(text(500, 1), ToyWriter(9), scope) for scope in "ab"]
    list(zip(*streams, strict=True))
    assert [x.cached_tokens for x in streams] == [0, 0]


@both_kinds
def test_the_least_recently_used_prefix_goes_first(new_model):
    scheduler = new_model().scheduler(9)
    cached = [asked(scheduler, text(192, seed))[0] >= 128 for seed in (0, 1, 2, 0, 3, 0, 2, 1)]
    assert cached == [False, False, False, True, False, True, True, False]


@pytest.mark.parametrize("has_slots", [False, True])
def test_kept_prefixes_alone_do_not_fill_the_pool_but_the_last_one_stays(has_slots):
    scheduler = (model := ToyPacked(has_slots)).scheduler(1000, kept=8)
    for seed in range(40):
        asked(scheduler, text(100, seed))
    assert max(map(len, model.written)) <= 8 + 3
    assert asked(scheduler, asked(scheduler, text(2000, 50))[1])[0] == 2000
