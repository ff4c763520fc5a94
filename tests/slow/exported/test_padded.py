"""Padding is skipped in text encoders as PyTorch exports them, and as ONNX Runtime fuses them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

import onnxjit
from bench.models import model_path

_WAYS = {
    "bert": "script-eager-mean script-sdpa-classes dynamo-sdpa-mean",
    "distilbert": "script-eager-bare script-sdpa-first dynamo-sdpa-max",
    "roberta": "script-eager-classes dynamo-eager-bare",
    "mpnet": "script-eager-max dynamo-eager-mean",
    "deberta": "script-eager-mean dynamo-eager-classes",
    "deberta2": "script-eager-classes dynamo-eager-bare",
    "t5": "script-eager-mean dynamo-eager-bare",
}
EXPORTS = [f"{family}-{way}" for family, ways in _WAYS.items() for way in ways.split()]


def feeds(session):
    random = np.random.default_rng(0)
    right = np.arange(41) < random.integers(2, 38, (4, 1))
    holes, empty = right & (random.random((4, 41)) < 0.7), right * np.arange(4)[:, None].clip(0, 1)
    for mask in (right, right[:, ::-1], holes, empty, np.ones((2, 7)), right[:1, :40]):
        ids = random.integers(2, 200, mask.shape)
        every = {"input_ids": ids, "attention_mask": np.int64(mask), "token_type_ids": 0 * ids}
        types = {x.name: np.int32 if "32" in x.type else np.int64 for x in session.get_inputs()}
        yield {name: every[name].astype(dtype) for name, dtype in types.items()}


def errors(path, skip_padding, reference=None):
    """The relative distance from ONNX Runtime for each feed, and what `explain` says."""
    options = onnxjit.SessionOptions(strict=True, skip_padding=skip_padding)
    ours, theirs = (
        onnxjit.InferenceSession(path, options),
        onnxruntime.InferenceSession(reference or path),
    )
    found = []
    for feed in feeds(theirs):
        got, wanted = (x.run(None, feed)[0] for x in (ours, theirs))
        if skip_padding and wanted.ndim == 3:
            wanted *= feed["attention_mask"][..., None]
        assert (np.isnan(got) == np.isnan(wanted)).all()
        got, wanted = np.nan_to_num(got), np.nan_to_num(wanted)
        found.append(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    return found, ours.explain().notes[0]


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export(name, skip_padding):
    found, note = errors(model_path(f"encoder_{name}"), skip_padding)
    assert max(found) < 2e-5
    is_packed = skip_padding or not name.endswith("bare")
    assert ("are not computed" if is_packed else "With skip_padding") in note


def fused(model, path, **choices):
    vars(options := FusionOptions("bert")).update(choices)
    (result := optimize_model(model, "bert", 12, 384, options, 0)).save_model_to_file(str(path))
    return {node.op_type for node in result.model.graph.node}


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
def test_a_fused_model(operator, tmp_path):
    choices = {"use_multi_head_attention": operator != "Attention"}
    operators = fused(str(model_path("minilm")), path := tmp_path / "fused.onnx", **choices)
    assert operators >= {operator, "EmbedLayerNormalization", "SkipLayerNormalization"}
    for skip_padding, expected in ((False, "skips them as keys"), (True, "are not computed")):
        found, note = errors(path, skip_padding)
        assert max(found) < 2e-5 and expected in note


def test_the_mask_of_older_exports_hides_the_keys_of_a_trained_model(tmp_path):
    model = onnx.load(model_path("minilm_mean"))
    constants = [*model.graph.initializer, *(x.t for n in model.graph.node for x in n.attribute)]
    scalars = (x for x in constants if x.data_type == onnx.TensorProto.FLOAT and not x.dims)
    (fill,) = (x for x in scalars if onnx.numpy_helper.to_array(x) < -1e30)
    fill.CopyFrom(onnx.numpy_helper.from_array(np.float32(-10000), fill.name))
    onnx.save(model, path := tmp_path / "older.onnx")
    found, note = errors(path, False)
    assert max(found) < 2e-5 and "are not computed" in note


@pytest.mark.parametrize("is_fused", [False, True])
def test_dynamic_int8_is_no_further_from_float32_under_the_option(is_fused, tmp_path):
    exact, path = model_path("minilm"), model_path("minilm_int8")
    if is_fused:
        fused(str(exact), exact := tmp_path / "fused.onnx")
        typed = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(exact, path := tmp_path / "int8.onnx", extra_options=typed)
        assert "QAttention" in {node.op_type for node in onnx.load(path).graph.node}
    (usual, _), (skipping, note) = (errors(path, x, exact) for x in (False, True))
    assert np.mean(skipping) < 1.2 * np.mean(usual) and "are not computed" in note
