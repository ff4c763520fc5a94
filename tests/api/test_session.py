import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper
from support import Net, assert_close, load, normal, one_node

import onnxjit
from onnxjit.api.state import state_of

W = normal(3, 4)
X, IDS = normal(2, 3), np.array([0, 1])


@pytest.fixture
def model():
    net = Net()
    product = net.MatMul(net.input("x", ["batch", 3]), W, name="y")
    model = net.model(product, net.Neg(net.input("ids", [-1], np.int64), name="z"))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y:0", 1, ["batch", 4]))
    return model


def test_inputs_and_outputs_are_described_as_onnxruntime_does(model):
    session = load(model)
    described = [
        (p.name, p.type, p.shape) for p in session.get_inputs() + session.get_outputs()[:1]
    ]
    assert described == [
        ("x", "tensor(float)", ["batch", 3]),
        ("ids", "tensor(int64)", [None]),
        ("y:0", "tensor(float)", ["batch", 4]),
    ]


def test_a_float_in_a_list_rounds_no_large_integer():
    model, _ = one_node("Identity", np.zeros(2, np.int64))
    assert load(model).run(None, {"x0": [2**53 + 1, 1.0]})[0].tolist() == [2**53 + 1, 1]


def test_outputs_by_name_and_lists_as_inputs(model):
    session, feed = load(model), {"x": X.tolist(), "ids": [0, 1]}
    assert_close(session.run(None, feed), [X @ W, -IDS])
    assert_close(session.run([], feed), [X @ W, -IDS])
    assert_close(session.run(["z:0", "y:0"], feed), [-IDS, X @ W])


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (None, {"x": X}, r"\['ids'\] are missing"),
        (None, {"x": X, "ids": IDS, "extra": IDS}, "no input 'extra'"),
        (None, {"x": X, "idz": IDS}, r"no input 'idz'.*\['ids'\] are missing"),
        (None, {"x": X.astype(np.float64), "ids": IDS}, r"'x' must be tensor\(float\).*float64"),
        (None, {"x": X[0], "ids": IDS}, "'x' has shape.*rank 2"),
        (None, {"x": normal(2, 5), "ids": IDS}, "'x' has shape.*size 3 on axis 1"),
        (None, {"x": X, "ids": [0.5]}, "'ids' must be"),
        (None, {"x": X, "ids": None}, "'ids' must be"),
        (None, {"x": [[1.0], [1.0, 2.0]], "ids": IDS}, "'x' must be"),
        (None, [X, IDS], "must map input names"),
        (["nope"], {"x": X, "ids": IDS}, "no output 'nope'"),
        ("y:0", {"x": X, "ids": IDS}, "must be a list"),
    ],
)
def test_a_bad_call_is_explained_and_the_next_one_works(model, names, feed, words):
    session = load(model)
    with pytest.raises(onnxjit.Error, match=words) as caught:
        session.run(names, feed)
    assert isinstance(caught.value, ValueError)
    assert_close(session.run(None, {"x": X, "ids": IDS}), [X @ W, -IDS])


def test_providers(model):
    cpu, strict = "CPUExecutionProvider", onnxjit.SessionOptions(strict=True)
    for providers in (None, [], cpu, [cpu], [(cpu, {"unknown": 1})]):
        assert onnxjit.InferenceSession(model, strict, providers).get_providers() == [cpu]
    with pytest.warns(RuntimeWarning, match="QNNExecutionProvider.*runs on the CPU") as caught:
        onnxjit.InferenceSession(model, providers=["QNNExecutionProvider", cpu])
    assert caught[0].filename == __file__
    with pytest.raises(onnxjit.Error, match="QNNExecutionProvider"):
        onnxjit.InferenceSession(model, strict, ["QNNExecutionProvider", cpu])
    with pytest.raises(onnxjit.Error, match="must be a list"):
        onnxjit.InferenceSession(model, providers={cpu: {}})


@pytest.mark.parametrize("threads", [None, 1.5, "2"])
def test_a_bad_thread_count(model, threads):
    with pytest.raises(onnxjit.Error, match="intra_op_num_threads"):
        load(model, threads=threads)


def test_running_out_of_memory_is_an_error(monkeypatch):
    monkeypatch.undo()
    net = Net()
    net.Add(net.input("a", ["n", 1, 1]), net.Add(net.input("b", ["n", 1]), net.input("c", ["n"])))
    session = net.session()

    def feed(n):
        return {"a": normal(n, 1, 1), "b": normal(n, 1), "c": normal(n)}

    with pytest.raises(onnxjit.Error, match="Out of memory"):
        session.run(None, feed(100_000))
    assert_close(session.run(None, feed(3)), [sum(feed(3).values())])


@pytest.mark.real_memory
def test_concurrent_runs_get_the_bits_of_serial_ones():
    net = Net()
    y = net.input("x", ["n", 96])
    for seed in range(3):
        y = net.Softmax(net.MatMul(y, normal(96, 96, seed=seed)))
    session, feeds = net.session(threads=3), [{"x": normal(n, 96)} for n in (1, 0, 50, 333, 700)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0].tobytes(), feeds * 60))
    assert results == [session.run(None, feed)[0].tobytes() for feed in feeds] * 60


def test_a_dropped_session_frees_its_weights_at_once(model):
    gc.disable()
    try:
        session = load(model)
        session.run(None, {"x": X, "ids": IDS})
        weight = weakref.ref(state_of(session).variants.latest.weights[0][0].memory)
        del session
        assert weight() is None
    finally:
        gc.enable()


def test_importing_loads_no_compiler():
    script = "import sys, onnxjit; print({'onnx', 'llvmlite', 'ml_dtypes'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_runs_of_one_shape_stay_independent_and_checked():
    net = Net()
    picked = net.Gather(net.input("x", ["n", 3]), net.input("ids", ["m"], np.int64), name="rows")
    session = net.session(picked, net.Neg(picked, name="negative"))
    feeds = [{"x": normal(2, 3, seed=seed), "ids": IDS[::-1].copy()} for seed in range(3)]
    results = [session.run(None, feed) for feed in feeds]
    assert state_of(session).variants.run_unchecked(feeds[0]) is not None
    for feed, (rows, negative) in zip(feeds, results, strict=True):
        assert_close([rows, negative], [feed["x"][::-1], -feed["x"][::-1]])
    assert_close(session.run(["negative:0"], feeds[0]), results[0][1:])
    turned = np.asfortranarray(feeds[1]["x"])
    assert_close(session.run(None, feeds[1] | {"x": turned}), results[1])
    for bad, words in (
        ({"ids": np.array([0, 2])}, "index 2"),
        ({"x": X.view(np.int32)}, "int32"),
        ({"more": X}, "no input"),
    ):
        with pytest.raises(onnxjit.Error, match=words):
            session.run(None, feeds[0] | bad)
        assert_close(session.run(None, feeds[2]), results[2])
