"""The error of each kind of product on the layers of trained models, with their own activations."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxjit
from bench.models import model_path
from bench.workloads import EVERY
from onnxjit.compiler.kernels.engine import EngineChoice
from onnxjit.compiler.target import host_target
from onnxjit.execution.tuning_results import StoredTuning

MOST_ROWS, MOST_COLUMNS, LAYERS = 200, 3072, 13


def matrix(node, weights):
    """The weights of a matmul or a pointwise convolution, as `[depth, columns]`."""
    w = numpy_helper.to_array(weights)
    if node.op_type == "Conv":
        return w[:, :, 0, 0].T if w.shape[2:] == (1, 1) else None
    return w.T if any(x.name == "transB" and x.i for x in node.attribute) else w


@functools.lru_cache(1)
def layers_of(name):
    """The rows and the weights of some layers, from the first to the last."""
    model = onnx.load(model_path(EVERY[name].model))
    constants = {x.name: x for x in model.graph.initializer}
    nodes = (x for x in model.graph.node if x.op_type in ("MatMul", "Gemm", "Conv"))
    found = [(x, matrix(x, constants[x.input[1]])) for x in nodes if x.input[1] in constants]
    found = [(node, w) for node, w in found if w is not None and min(w.shape) >= 64]
    found = found[:: -(len(found) // LAYERS | 1)]
    names = list({node.input[0] for node, _ in found})
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names)
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    given, layers = dict(zip(names, peer.run(names, EVERY[name].feed(0)), strict=True)), []
    for node, w in found:
        x = np.moveaxis(given[node.input[0]], 1 if node.op_type == "Conv" else -1, -1)
        layers.append((x.reshape(-1, len(w))[:MOST_ROWS], w[:, :MOST_COLUMNS]))
    return layers


def session_of(w, precision):
    ports = [[helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)] for x in "xy"]
    ports[0] = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", len(w)])]
    node, weights = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array(w, "w")
    model = helper.make_model(helper.make_graph([node], "layer", *ports, [weights]))
    options = onnxjit.SessionOptions(strict=True, precision=precision)
    return onnxjit.InferenceSession(model.SerializeToString(), options)


@pytest.mark.skipif(not host_target().has("avx2"), reason="these products take AVX2")
@pytest.mark.parametrize(
    ("engine", "precision", "bar"),
    [("paired_matmul", "float32", 1e-5), ("int16_matmul", "half", 2e-3)],
)
@pytest.mark.parametrize("name", ["minilm_batch", "distilbert", "distilgpt2", "vit", "resnet50"])
def test_the_worst_row(name, engine, precision, bar, monkeypatch):
    """Each layer also runs with a few features, and one element, made hundreds of times larger."""
    monkeypatch.setenv("ONNXJIT_CACHE", "off")
    monkeypatch.setattr(StoredTuning, "__call__", lambda *_: EngineChoice(engine))
    errors = []
    for x, w in layers_of(name):
        louder, session = x.copy(), session_of(w, precision)
        louder[:, 5::191] *= 300
        louder[0, 1] = 1e4 * np.abs(x).max()
        for rows in (x, louder):
            (got,), wanted = session.run(None, {"x": rows}), rows.astype(np.float64) @ w
            sizes = np.linalg.norm(wanted, axis=1)
            errors.append((np.linalg.norm(got - wanted, axis=1) / np.where(sizes, sizes, 1)).max())
    print(f"\n{name}, {engine}: median {np.median(errors):.1e}, worst {max(errors):.1e}")
    assert len(errors) >= LAYERS and max(errors) < bar
