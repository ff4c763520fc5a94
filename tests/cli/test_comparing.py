"""`diff` and `bench --against`."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import Net

import onnxjit
from onnxjit.api import alias
from onnxjit.cli import against
from onnxjit.execution import custom_ops

pytestmark = pytest.mark.real_memory

BENCH = "bench --against onnxruntime --seconds 0 --threads 1"


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    monkeypatch.setattr(custom_ops, "_registered", {})
    monkeypatch.setattr(against, "_PAUSE_SECONDS", 0)


def test_diff_finds_where_results_part_and_where_a_nan_starts(command):
    net = Net()
    y = net.Abs(net.Relu(net.input("x", [5, 40]), name="first"), name="second")
    net.Neg(net.Log(net.Sub(y, 1.0), name="culprit"))
    onnx.save(net.model(), "nan.onnx")
    error, shown = command("diff nan.onnx -d cpu -d opencl:0")
    assert not error and "agree on all 5" in shown and "No node makes an infinity" in shown
    assert "On opencl:0, the first NaN is at node 'culprit' (Log)" in shown
    onnxjit.register_op("", "Abs", lambda x: x * np.float32(1.01))
    error, shown = command("diff nan.onnx")
    assert error == 1 and "cpu and onnxruntime part ways at node 'second' (Abs)" in shown


def test_diff_looks_past_a_small_error_and_past_a_mask(command):
    net = Net()
    small = net.Abs(net.input("x", [5, 40]), name="small")
    masked = net.Add(small, np.float32([0] * 39 + [-np.inf]), name="mask")
    large = net.Neg(net.Exp(masked), name="large")
    net.Div(large, net.Relu(net.input("y", [5, 40])), name="overflow")
    onnx.save(net.model(), "inf.onnx")
    onnxjit.register_op("", "Abs", lambda x: np.abs(x) * np.float32(1.002))
    onnxjit.register_op("", "Neg", lambda x: x * np.float32(-1.5))
    error, shown = command("diff inf.onnx")
    assert error == 1 and "part ways at node 'small'" in shown
    assert re.search(r"largest jump is at node 'large' .*from \d.\de-03 .* to .* 5.\de-01", shown)
    assert "On cpu, the first infinity is at node 'overflow' (Div)" in shown
    onnx.save(net.model(masked), "mask.onnx")
    assert re.search("infinity is at node 'mask'.* the initializer", command("diff mask.onnx")[1])


def test_bench_against_onnx_runtime(command, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", "kept")
    error, shown = command(f"{BENCH} m.onnx --dim n=64 --dim m=30 --json")
    found = json.loads(shown)
    assert not error and found["agree"] and found["outputs"]["file:0"]["distance"] < 1e-6
    ours, theirs = found["engines"]["onnxjit"], found["engines"]["onnxruntime"]
    assert ours["version"] == onnxjit.__version__ != theirs["version"]
    for figures in (ours, theirs):
        assert 0 < figures["fastest"] <= figures["median"] <= figures["90th_percentile"]
        assert figures["first_start"] > 0 and figures["later_start"] > 0
    assert 2**20 < ours["later_memory"] < ours["first_memory"]  # only the first has the compiler
    assert not Path("kept").exists()


def test_bench_says_when_a_saved_plan_disagrees(command):
    net = Net()
    net.Add(net.RandomUniformLike(net.input("x", [400])), np.zeros(400, np.float32))
    onnx.save(net.model(), "noise.onnx", save_as_external_data=True, location="noise.data")
    command("compile noise.onnx -o noise.plan")
    Path("noise.data").unlink()
    error, shown = command(f"{BENCH} noise.plan --trust")
    assert not error and shown.startswith("The outputs DIFFER, 1 of 1")
    for label in ("median latency, ms", "first start, s", "peak memory later, MB"):
        assert re.search(rf"{label}( +[\d.]+){{3}}\n", shown)


def test_bench_says_when_onnx_runtime_refuses_the_model(command):
    net = Net()
    net.Erf(net.Neg(net.input("x", [4], np.uint8)))
    onnx.save(net.model(), "odd.onnx")
    error, _ = command(f"{BENCH} odd.onnx")
    assert re.match("Error: ONNX Runtime cannot run this model: .*Neg.*Without --against", error)


@pytest.mark.parametrize("line", [BENCH, "diff"])
def test_the_peer_must_be_the_real_one(line, command, monkeypatch):
    line += " m.onnx -i both.npz"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        assert "not installed: pip install onnxruntime" in command(line)[0]
        patch.setitem(sys.modules, "onnxruntime", type("Alias", (), {"__onnxjit__": "1"}))
        assert "compared with itself" in command(line)[0]
        patch.delitem(sys.modules, "onnxruntime")
        patch.syspath_prepend(alias.FOLDER)
        assert "compared with itself" in command(line)[0]


@pytest.mark.parametrize("line", ["run", BENCH])
def test_a_size_that_the_nodes_fix_needs_no_option(command, line):
    net = Net()
    past = net.input("past", ["batch", 2, "tokens", "head_size"])
    net.Concat(past, np.ones((1, 2, 1, 24), np.float32), axis=2)
    onnx.save(net.model(), "cache.onnx")
    assert not command(f"{line} cache.onnx --dim tokens=5")[0]
    assert "past [1, 2, 5, 24]" in command.told
