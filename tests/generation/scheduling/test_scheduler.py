"""Requests beside each other: whatever the others do, each gets the pieces that it gets alone."""

import gc
import itertools
import os
import queue
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from toy_decoders import POISON, ToyPacked, ToyTurns, ToyWriter

import onnxjit
from onnxjit.generation.scheduling.request import AHEAD

MODELS = {
    "pages": ToyPacked,
    "slots": lambda: ToyPacked(has_slots=True),
    "two floors": lambda: ToyPacked(has_slots=True, thresholds=[150]),
    "turns": ToyTurns,
    "marks": lambda: ToyTurns(has_marks=True, thresholds=[150]),
    "square": lambda: ToyTurns(is_square=True),
}
every_model = pytest.mark.parametrize("new_model", MODELS.values(), ids=MODELS)
both_kinds = pytest.mark.parametrize("new_model", [ToyPacked, ToyTurns])


def text(length, seed=0):
    return random.Random(seed).choices(range(11), k=length)


class Interrupter:
    """Raises Ctrl-C at one of the places where the interpreter looks for signals."""

    def __init__(self, place):
        self._places = itertools.count(-place)

    def __enter__(self):
        sys.setprofile(self._look)

    def _look(self, frame, event, _):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        is_ours = file != __file__ and ("scheduling" in file or "toy_" in file)
        is_finalizer = name in ("close", "wake", "<genexpr>")  # which would swallow it
        if (
            is_ours
            and not is_finalizer
            and event in ("call", "c_return")
            and not next(self._places)
        ):
            raise KeyboardInterrupt

    def __exit__(self, kind, *_):
        sys.setprofile(None)
        return kind is KeyboardInterrupt


def check_random_use(model, seed, actions):
    rng = random.Random(seed)
    pages = rng.choice([5, 7, 12, 100])
    scheduler = model.scheduler(pages, rng.choice([2, pages]), True, rng.choice([2, 64]))
    texts, live = [text(250, seed)], []
    for _ in range(actions):
        if not live or (len(live) < 7 and rng.random() < 0.25):
            start = rng.choice(texts)[: rng.choice([0, 63, 64, 128, 250, rng.randrange(250)])]
            prompt = (start + text(rng.choice([0, 1, 9, 70]), rng.random()))[:250] or [1]
            writer = ToyWriter(rng.randint(1, 70), rng.choice([0.02, 0.3]))
            expected = model.expected(prompt, writer.anew())
            texts.append(prompt + [x.token for x in expected])
            live.append((scheduler.submit(prompt, writer, rng.random() < 0.2), iter(expected)))
        stream, expected = live[index := rng.randrange(len(live))]
        if (chance := rng.random()) < 0.04:
            del live[index], stream
            continue
        for _ in range(rng.choice([1, 1, 5, 40])):
            piece = ...
            with Interrupter(rng.randrange(400) if chance > 0.9 else -1):
                piece = next(stream, None)
            if piece is not ...:
                assert piece == next(expected, None)
            if piece is None:
                del live[index]
                break
    for stream, expected in live:
        assert list(stream) == list(expected)
    assert not scheduler.step() and scheduler.census() == (0, 0, 0)
    if isinstance(model, ToyPacked):
        assert max(map(len, model.written)) <= pages


@every_model
@pytest.mark.parametrize("seed", range(2))
def test_random_use(new_model, seed):
    check_random_use(new_model(), seed, 100)


@pytest.mark.parametrize("name", ["slots", "marks"])
def test_an_interruption_anywhere_spoils_nobody(name):
    prompts, model = [text(66), text(66), text(3)], MODELS[name]()
    expected = [model.expected(x, ToyWriter(3)) for x in prompts]
    for place in itertools.count(step=3):
        scheduler = model.scheduler(4, speculate=True)
        streams, found = [scheduler.submit(x, ToyWriter(3)) for x in prompts], [[], [], []]
        with Interrupter(place):
            for stream in streams:
                stream.watch(bool)
            for stream, pieces in zip(streams * 3, found * 3, strict=True):
                pieces.append(next(stream))
        if all(len(x) == 3 for x in found):
            break
        assert [x + list(stream) for x, stream in zip(found, streams, strict=True)] == expected
    assert place > 300


def test_interleaved_streams_share_their_steps():
    scheduler = (model := ToyPacked()).scheduler()
    streams = [scheduler.submit(text(5, i), ToyWriter(100)) for i in range(8)]
    assert len(list(zip(*streams, strict=True))) == 100
    assert len(model.steps) == 107


@both_kinds
def test_threads_get_their_own_pieces_from_shared_steps(new_model):
    scheduler, barrier = (model := new_model()).scheduler(), threading.Barrier(8)

    def answer(seed):
        pieces = []
        for piece in scheduler.submit(text(5, seed), ToyWriter(100)):
            if len(pieces) % 25 == 0:  # so that no thread is far behind on a busy machine
                barrier.wait(60)
            pieces.append(piece)
        return pieces

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(answer, range(8)))
    assert found == [model.expected(text(5, i), ToyWriter(100)) for i in range(8)]
    assert len(model.steps) <= (200 if new_model is ToyPacked else 800)


def test_a_paused_stream_runs_a_bounded_way_ahead_and_an_unread_one_not_at_all():
    scheduler = (model := ToyPacked()).scheduler()
    paused, unread = (scheduler.submit([1], ToyWriter(500)) for _ in range(2))
    next(paused)
    list(scheduler.submit([2], ToyWriter(200)))
    assert (len(paused.take()), len(unread.take()), len(model.steps)) == (AHEAD, 0, 201)


def test_a_long_prompt_is_read_between_the_tokens_of_others():
    scheduler = (model := ToyPacked()).scheduler()
    next(scheduler.submit(text(600), ToyWriter(1)))
    assert model.steps == [[256], [256], [88]]
    next(decoding := scheduler.submit([1], ToyWriter(30)))
    (long := scheduler.submit(text(900, 1), ToyWriter(1))).watch(bool)
    model.steps.clear()
    next(decoding)
    assert next(scheduler.submit(text(9, 2), ToyWriter(1))) and not long.take()
    assert model.steps == [[1, 32], [1, 32], [1, 23, 9]]


@both_kinds
def test_a_large_request_is_not_overtaken_for_ever(new_model):
    scheduler, order = new_model().scheduler(6), []
    prompts = [text(5, 1), text(345), *(text(5, i) for i in range(2, 9))]
    streams = [scheduler.submit(x, ToyWriter(20)) for x in prompts]
    for number, stream in enumerate(streams):
        stream.watch(lambda number=number: order.append(number))
    while scheduler.step():
        pass
    assert list(dict.fromkeys(order))[:2] == [0, 1] and len(order) == 20 * len(prompts)


@both_kinds
def test_a_muted_stream_keeps_pace_with_one_that_is_read_at_once(new_model):
    scheduler = new_model().scheduler()
    muted, eager = (scheduler.submit([i], ToyWriter(100)) for i in range(2))
    muted.mute(True)
    muted.watch(bool)
    assert len(list(eager)) == 100 and len(muted.take()) >= 99


@both_kinds
def test_two_streams_that_do_not_fit_together_are_not_read_again_for_each_token(new_model):
    scheduler = (model := new_model()).scheduler(5)
    streams = [scheduler.submit(text(200, i), ToyWriter(100)) for i in range(2)]
    assert len(list(zip(*streams, strict=True))) == 100
    assert sum(map(sum, model.steps)) < 2 * 300 * (1 + 100 / AHEAD)


@both_kinds
def test_an_error_ends_only_its_own_request(new_model):
    scheduler = (model := new_model()).scheduler(6)
    cases = [
        ([1], ToyWriter(9, fails_at=4), ArithmeticError, "writer has failed", 5),
        ([2, POISON], ToyWriter(9), onnxjit.Error, "run has failed", 0),
        (text(385), ToyWriter(9), onnxjit.Error, "385 tokens, but cache_bytes has room for 384", 0),
        (text(382), ToyWriter(9), onnxjit.Error, "385 tokens, but cache_bytes has room for 384", 3),
        ([3], ToyWriter(9), ZeroDivisionError, "division", 1),
    ]
    streams = [scheduler.submit(*case[:2]) for case in cases]
    for stream in streams:
        stream.watch(bool if stream is not streams[-1] else lambda: 1 / 0)
    assert list(scheduler.submit([4], ToyWriter(40))) == model.expected([4], ToyWriter(40))
    for stream, (*_, kind, cause, count) in zip(streams, cases, strict=True):
        assert len(list(itertools.islice(stream, count))) == count
        with pytest.raises(kind, match=cause):
            next(stream)
        assert not list(stream)


def test_a_stream_may_be_collected_but_not_read_inside_a_step():
    scheduler = (model := ToyPacked()).scheduler()
    next((cycle := [scheduler.submit([1], ToyWriter(99))])[0])
    cycle.append(cycle)
    other, inner = scheduler.submit([2], ToyWriter(2)), scheduler.submit([3], ToyWriter(2))
    del cycle

    def on_step():
        gc.collect()
        with pytest.raises(onnxjit.Error, match="from inside one of its own steps"):
            next(inner)

    model.on_step = on_step
    assert list(other) == model.expected([2], ToyWriter(2))
    assert scheduler.census().running == 0


@both_kinds
def test_one_thread_serves_watched_streams(new_model):
    scheduler, news = (model := new_model()).scheduler(), queue.SimpleQueue()
    (thread := threading.Thread(target=scheduler.run)).start()
    try:
        left = scheduler.submit([1], ToyWriter(10_000))
        stream, pieces = scheduler.submit([2], ToyWriter(200, fails_at=1)), []
        left.watch(left.close)
        stream.watch(lambda: news.put(None))
        with pytest.raises(ArithmeticError):
            while not news.get(timeout=60):
                pieces += stream.take()
        assert pieces == model.expected([2], ToyWriter(200))[:-1]
    finally:
        scheduler.stop()
        thread.join()
    assert scheduler.census() == (0, 0, 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_another_threads_step():
    scheduler, barrier = (model := ToyPacked()).scheduler(), threading.Barrier(2)
    expected = model.expected([1], ToyWriter(9))
    stream = scheduler.submit([1], writer := ToyWriter(9))
    write = writer.write
    writer.write = lambda row: (write(row), barrier.wait(60), barrier.wait(60))[0]
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, stream)
        barrier.wait(60)
        if not (child := os.fork()):
            try:
                os._exit(list(stream) != expected)
            finally:
                os._exit(2)
        barrier.wait(60)
    assert first.result() == expected[0] and os.waitpid(child, 0)[1] == 0
