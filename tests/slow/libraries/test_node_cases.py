"""ONNX's node tests give the bits of Python's sessions from a library, or are refused at export."""

import collections
import warnings

import numpy as np
import onnx
import pytest
from c_client import Api
from onnx.backend.test.case.node import collect_testcases
from typer.testing import CliRunner

import onnxjit
from onnxjit.cli.main import app

with warnings.catch_warnings(action="ignore"):
    CASES = sorted(collect_testcases(None), key=lambda case: case.name)
SHARDS, STRIDE = 4, 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(shard, tmp_path, monkeypatch):
    """A third of the cases, with their own feeds."""
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    outcomes = collections.Counter()
    for case in CASES[STRIDE * shard :: STRIDE * SHARDS]:
        model, inputs = tmp_path / "model.onnx", case.data_sets[0][0]
        if not all(
            isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" for x in inputs
        ):
            continue
        onnx.save(case.model, model)
        feed = {x.name: np.asarray(y) for x, y in zip(case.model.graph.input, inputs, strict=False)}
        np.savez(tmp_path / "feed.npz", **feed)
        command = ["export", model, "-o", out := tmp_path / case.name]
        done = CliRunner().invoke(
            app, list(map(str, command + ["-i", tmp_path / "feed.npz"] * bool(feed)))
        )
        if isinstance(done.exception, onnxjit.Error) and "Cannot export" in str(done.exception):
            outcomes["refused"] += 1
            continue
        assert not done.exception, (case.name, done.exception)
        python = onnxjit.InferenceSession(model)
        expected, again = (python.run(None, feed) for _ in range(2))
        with Api(out / "libonnxruntime.so").session(model) as session:
            for got, wanted, other in zip(session.run(feed), expected, again, strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
                is_random = "bernoulli" in case.name or wanted.tobytes() != other.tobytes()
                assert is_random or got.tobytes() == wanted.tobytes(), case.name
        outcomes["same"] += 1
    print(outcomes)
    assert outcomes["same"] > 10 * outcomes["refused"]
