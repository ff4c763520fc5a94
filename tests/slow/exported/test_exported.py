"""Files that other libraries export give those libraries' results: `make test-exported`."""

import numpy as np
import pytest

import onnxjit
from bench.models import model_path
from bench.pipelines import RECIPES, Size, assert_predicts
from bench.workloads import LOOPS


def load(model):
    return onnxjit.InferenceSession(model, onnxjit.SessionOptions(strict=True))


@pytest.mark.parametrize("name", RECIPES)
def test_a_classical_model(name):
    trained = RECIPES[name].train(Size(rows=1500, features=12, trees=60))
    assert_predicts(load(trained.model), trained, counts=(1000, 13, 1, 0))


@pytest.mark.parametrize("name", sorted({x.model for x in LOOPS.values() if "loop" not in x.model}))
def test_a_loop_from_keras_or_pytorch(name):
    session = load(path := model_path(name))
    with np.load(path.with_suffix(".npz")) as saved:
        arrays = list(saved.values())
    for x, expected in zip(arrays[::2], arrays[1::2], strict=True):
        (got,) = session.run(None, {"x": x})
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
    assert "loop" in {task.engine for task in session.explain().tasks}
