"""A session as a pickle: in other processes, without its files, and in later releases."""

import copy
import multiprocessing
import operator
import pickle
import threading
from pathlib import Path

import joblib
import numpy as np
import onnx
import pytest
from support import CPU, OPENCL, Net, assert_close, load, normal, run

import onnxjit
from onnxjit.api import pickling
from onnxjit.execution import custom_ops

X, W = normal(3, 40), normal(40, 50)


def model():
    net = Net()
    net.MatMul(net.input("x", ["n", 40]), W)
    return net.model()


def again(session):
    return pickle.loads(pickle.dumps(session))


@pytest.mark.parametrize("form", ["inline", "external", "saved"])
def test_it_needs_none_of_its_files(form, tmp_path):
    onnx.save(model(), path := tmp_path / "m.onnx", save_as_external_data=form != "inline")
    session = onnxjit.InferenceSession(path)
    if form == "saved":
        session.save(tmp_path / "m.plan")
        session = onnxjit.load(tmp_path / "m.plan")
    content = pickle.dumps(session)
    for file in tmp_path.iterdir():
        file.unlink()
    assert len(content) < 1.3 * W.nbytes
    for other in (first := pickle.loads(content), again(first), copy.deepcopy(first)):
        assert_close(run(other, x=X), [X @ W])
    assert run(again(first), x=X[:0])[0].shape == (0, 50)


def test_it_has_the_options_that_it_was_made_with_and_the_providers_that_it_has():
    options = onnxjit.SessionOptions(strict=True, intra_op_num_threads=1)
    options.add_free_dimension_override_by_name("n", 3)
    session = onnxjit.InferenceSession(model(), options)
    before = copy.deepcopy(options)
    options.strict = False
    options.add_free_dimension_override_by_name("n", 4)
    session.set_providers([(OPENCL, {"queues": 2})])
    assert again(session).get_session_options() == before
    assert again(session).get_inputs()[0].shape == [3, 40]
    assert again(session).get_providers() == [OPENCL, CPU]
    assert again(session).get_provider_options()[OPENCL]["queues"] == "2"


@pytest.mark.parametrize("pool", ["spawn", "joblib"])
def test_it_runs_in_other_processes(pool):
    session, jobs = load(model()), [(None, {"x": X[:n]}) for n in (1, 2, 3)]
    if pool == "joblib":
        # Arrays past this size reach the workers as mapped files.
        parallel = joblib.Parallel(2, max_nbytes=1000)
        results = parallel(joblib.delayed(session.run)(*job) for job in jobs)
    else:
        with multiprocessing.get_context(pool).Pool(2) as workers:
            results = workers.starmap(session.run, jobs)
    for (result,), job in zip(results, jobs, strict=True):
        np.testing.assert_array_equal(result, session.run(*job)[0])


def test_its_own_operators_go_along_and_no_others(monkeypatch):
    monkeypatch.setattr(custom_ops, "_registered", {})
    onnxjit.register_op("mine", "Flip", operator.neg)
    onnxjit.register_op("mine", "Unused", threading.Lock().acquire)
    net = Net()
    net.Flip(net.input("x", X.shape), domain="mine")
    content = pickle.dumps(net.session())
    custom_ops._registered.clear()
    assert_close(run(pickle.loads(content), x=X), [-X])


def test_attributes_of_the_callers_go_along():
    session = load(model())
    session.label = "mine"
    run(session, x=X)
    assert session.__getstate__()["attributes"] == {"label": "mine"} and again(session).label


def test_errors_wait_for_the_first_use(monkeypatch):
    session = load(model())
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", pickling.VERSION + 1)
        content = pickle.dumps(session)
    later = pickle.loads(content)
    with pytest.raises(onnxjit.Error, match="later release"):
        later.get_inputs()
    session.close()
    with pytest.raises(onnxjit.Error, match="closed"):
        pickle.dumps(session)


def test_an_error_comes_back_from_a_worker_as_it_was():
    with pytest.raises(onnxjit.Error) as caught:
        load(model()).run(None, {})
    assert (type(again(caught.value)), str(again(caught.value))) == (caught.type, str(caught.value))


@pytest.mark.parametrize("version", range(1, pickling.VERSION + 1))
def test_a_pickle_of_each_version_opens(version):
    session = pickle.loads(Path(__file__).with_name(f"pickle_version_{version}.bin").read_bytes())
    assert session.get_session_options().strict and session.get_inputs()[0].shape == [2]
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [-11, -22]
