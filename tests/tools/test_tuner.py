"""The tuner and what it stores. A made-up clock decides who wins, so no test depends on speed."""

import json
from collections import Counter

import numpy as np
import pytest
from support import Net, assert_close, check, engines, load, normal, onnxruntime_result, run

import onnxjit
from onnxjit.compiler.kernels.cpu.microkernels.base import Use
from onnxjit.compiler.kernels.cpu.microkernels.scaled.paired import PairedTile
from onnxjit.compiler.kernels.cpu.winograd import engine as winograd
from onnxjit.execution import tuning_results
from onnxjit.tools import tuner

FEED = {"x": normal(1, 8, 6, 7)}


@pytest.fixture
def model():
    net = Net()
    y = net.Relu(net.Conv(net.input("x", ["n", 8, 6, 7]), normal(16, 8, 3, 3), pads=[1] * 4))
    net.MatMul(net.Flatten(y), normal(672, 4))
    return net.model()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path))
    return tuning_results.folder()


@pytest.fixture(autouse=True)
def winograd_is_fastest(monkeypatch):
    def timed(self, variants):
        tasks = variants.latest.plan.segments[0].tasks
        return Counter({task.problem: 1 if task.engine == "winograd" else 2 for task in tasks})

    monkeypatch.setattr(tuner.Tuner, "_timed", timed)
    monkeypatch.setattr(tuner, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(PairedTile, "uses", Use(0))  # so that the first trial is Winograd's


def tune_once(model, folder):
    """Interrupts it after the first trial."""

    def interrupt(tried, won):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (one := tuner.Tuner(load(model), FEED, folder)).run(600, interrupt)
    return one


def test_later_loads_use_the_winners(model, folder, monkeypatch):
    assert "winograd" not in engines(load(model))
    (one := tuner.Tuner(load(model), FEED, folder)).run(600, lambda *_: None)
    assert one.finished and sorted(x.share for x in one.problems.values()) == [0.5, 1]
    assert "winograd" in engines(check(model, FEED))
    monkeypatch.setenv("ONNXJIT_CACHE", "off")
    assert "winograd" not in engines(load(model))


def test_an_interrupted_tuning_keeps_what_it_found(model, folder):
    assert not tune_once(model, folder).finished
    assert "winograd" in engines(load(model))


def test_no_trial_starts_after_the_budget(model, folder):
    (one := tuner.Tuner(load(model), FEED, folder)).run(0, pytest.fail)
    assert not one.finished and not folder.exists()


def test_a_fast_candidate_with_a_wrong_result_is_left_out(model, folder, monkeypatch):
    def spoiled(weights, *form):
        return transformed(weights * np.float32(1.01), *form)

    transformed = winograd.transformed_weights
    monkeypatch.setattr(winograd, "transformed_weights", spoiled)
    tried = [x for one in tune_once(model, folder).problems.values() for x in one.tried]
    assert {pick.engine: share for pick, share in tried} == {"winograd": None, "matmul": 1}
    assert "winograd" not in engines(check(model, FEED))


def test_a_file_of_format_1_is_read(model, folder):
    tune_once(model, folder)
    (path,) = folder.iterdir()
    assert json.loads(path.read_text())["format"] == tuning_results.FORMAT == 1
    path.write_text('{"format": 1, "engine": "winograd", "knobs": {"outputs": 3}}')
    assert any("F(3,3)" in task.detail for task in check(model, FEED).explain().tasks)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not JSON"),
        (b"\xff\x00" * 9, "not JSON"),
        (b"[" * 50000, "recursion"),
        (b"[]", "lacks"),
        (b'{"format": 2}', "later onnxjit"),
        (b'{"format": 1, "engine": "warp", "knobs": {}}', "'warp'"),
        (b'{"format": 1, "engine": "conv", "knobs": {"tile": [1]}}', "cannot be"),
    ],
    ids=range(7),
)
def test_a_bad_file_costs_a_warning_and_no_result(content, words, model, folder):
    tune_once(model, folder)
    (path,) = folder.iterdir()
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=f"is ignored.*{words}"):
        session = load(model)
    assert_close(run(session, **FEED), onnxruntime_result(model, FEED))
    assert path.read_bytes() == content


def test_a_folder_that_cannot_be_made_is_named(model, folder):
    folder.write_text("")
    with pytest.raises(onnxjit.Error, match="ONNXJIT_CACHE"):
        tuner.Tuner(load(model), FEED, folder).run(600, lambda *_: None)
