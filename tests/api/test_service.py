"""A session inside a long-lived process: stopping runs, running out of memory, and exiting."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import support
from support import CPU, Net, assert_close, load, normal, one_node, run

import onnxjit
from onnxjit import stopping
from onnxjit.compiler.kernels import serial
from onnxjit.devices.cpu import abi, arrays


def endless(in_python=False):
    body = Net(prefix="b")
    body.input("i", [], np.int64)
    going, x = body.input("going", [], bool), body.input("v", [1])
    net = Net()
    net.Loop(
        net.input("most", [], np.int64),
        np.array(True),
        net.input("x", [1]),
        body=body.body(going, body.Neg(body.Cast(body.Cast(x, to=8), to=1) if in_python else x)),
    )
    return net.session(strict=not in_python, quiet=in_python)


@pytest.mark.parametrize("in_python", [False, True])
def test_terminate_stops_an_endless_loop_and_the_next_run_works(in_python):
    session, options, x = endless(in_python), onnxjit.RunOptions(), np.float32([2])
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(onnxjit.Error, match="terminate"):
        session.run(None, {"most": np.array(2**62), "x": x}, options)
    assert session.run(None, {"most": np.array(3), "x": x})[0] == -2


def test_arun_leaves_the_loop_free_and_cancelling_it_frees_its_thread():
    session, options, x = endless(), onnxjit.RunOptions(), np.float32([2])

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.arun(None, {"most": 2**62, "x": x}, options), 0.3)
        assert await session.arun(None, {"most": 3, "x": x}, options) == [-2]
        with pytest.raises(onnxjit.Error, match="'x'"):
            await session.arun(None, {"most": 3})
        asyncio.get_running_loop().call_later(0.1, setattr, options, "terminate", True)
        with pytest.raises(onnxjit.Error, match="terminate"):
            await session.arun(None, {"most": 2**62, "x": x}, options)

    asyncio.run(main())


def test_one_long_kernel_is_cut_into_pieces_between_which_it_stops(monkeypatch):
    monkeypatch.setattr(abi, "EFFORT_PER_PIECE", 100_000)
    net, x, w = Net(), normal(5000, 64), normal(64, 500)
    net.Softmax(net.MatMul(net.input("x", x.shape), w / 8), axis=0)
    # Only the caller reads the flag, and a worker could take most of its pieces.
    session, options = net.session(threads=1), support.Watched(4)
    expected = np.exp(x @ w / 8) / np.exp(x @ w / 8).sum(0, keepdims=True)
    with pytest.raises(onnxjit.Error, match="terminate"):
        session.run(None, {"x": x}, options)
    assert options.reads == 6  # Python reads it once more, for the error
    for _ in range(2):
        assert_close(run(session, x=x), [expected])


def long_sequences_of_steps():
    corners, scores = 40 * abs(normal(2, 700, 2)), normal(2, 3, 700)
    boxes = np.concatenate([corners, corners + 4], 2)
    limits = np.array([600]), np.float32([0.3])
    yield one_node("NonMaxSuppression", boxes, scores, *limits, symbolic=True)
    yield one_node("TopK", normal(6, 40_000), [700], symbolic=True, outputs=2)


@pytest.mark.parametrize(("model", "feed"), list(long_sequences_of_steps()))
def test_a_long_sort_or_suppression_can_be_stopped_on_the_way(model, feed, monkeypatch):
    monkeypatch.setattr(abi, "EFFORT_PER_PIECE", 100_000)
    monkeypatch.setattr(serial, "_PHASE_EFFORT", 400_000)
    with stopping.watching(options := support.Watched()):
        support.check(model, feed, providers=[CPU])
    assert options.reads > 20


@pytest.mark.real_memory
def test_running_out_of_memory_leaves_the_model_usable(any_device):
    net = Net()
    net.Exp(net.Expand(net.input("x", [1]), net.input("shape", [2], np.int64)))
    session, x = net.session(), np.float32([0])
    with pytest.raises(onnxjit.Error, match=r"memory|elements"):
        session.run(None, {"x": x, "shape": np.array([2**23, 2**23])})
    assert session.run(None, {"x": x, "shape": np.array([1, 2])})[0].tolist() == [[1, 1]]


@pytest.mark.real_memory
def test_a_large_output_is_reused_only_when_no_view_is_left_and_spares_stay_few():
    net = Net()
    net.Expand(net.input("x", [1]), net.input("shape", [1], np.int64))
    session = load(net.model(), providers=[CPU])

    def filled(value, count=1 << 19):
        return session.run(None, {"x": [value], "shape": [count]})[0]

    arrays.release()
    kept = filled(1)[5:], memoryview(filled(2))
    first = filled(3).ctypes.data
    assert filled(4).ctypes.data == first and filled(5).flags.writeable
    assert (kept[0] == 1).all() and (np.asarray(kept[1]) == 2).all()
    for count in range(1 << 19, 1 << 22, 1 << 18):
        filled(0, count)
    assert arrays._spares.size <= 2 * 4 << 22
    session.close()
    assert not arrays._spares.size and (kept[0] == 1).all()


def test_exit_is_clean_with_runs_in_flight(tmp_path):
    net = Net()
    net.MatMul(net.Relu(net.MatMul(net.input("x", [900, 900]), normal(900, 900))), normal(900, 900))
    onnx.save(net.model(), path := Path(tmp_path, "m.onnx"))
    script = f"""
import threading, numpy, onnxjit
session, feed = onnxjit.InferenceSession({str(path)!r}), {{"x": numpy.ones((900, 900), "f")}}
started = threading.Barrier(4)
def work():
    session.run(None, feed), started.wait()
    while True:
        session.run(None, feed)
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_enable_profiling_writes_the_runs_as_a_trace(tmp_path):
    net = Net()
    net.Neg(net.input("x", [3]), name="only")
    session = net.session(enable_profiling=True, profile_file_prefix=str(tmp_path / "own"))
    for _ in range(3):
        assert run(session, x=np.ones(3, np.float32))[0].tolist() == [-1] * 3
    path, again = Path(session.end_profiling()), session.end_profiling()
    spans = [x for x in json.loads(path.read_text()) if x["ph"] == "X"]
    assert path.parent == tmp_path and path.name.startswith("own_") and again == ""
    assert [x["args"]["nodes"] for x in spans] == [["only"]] * 3
    assert spans[0]["ts"] < spans[1]["ts"] < spans[2]["ts"]
