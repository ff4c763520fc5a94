"""The small form of `make test-converted`, and proof that its checks can fail."""

import numpy as np
import onnx
import pytest
import support
from families import FAMILIES
from support import normal

from converted import engines, layers, verdict
from converted.conversions import CONVERSIONS, DoesNotApply, Subject, convert, operators_of
from converted.verdict import Outcome, check, judge
from onnxjit.compiler import target

CASES = {
    ("resnet", "float16"): "",
    ("resnet", "dynamic"): "ConvInteger MatMulInteger",
    ("resnet", "qoperator"): "QGemm QLinearAdd QLinearGlobalAveragePool",
    ("resnet", "qdq_optimized"): "NhwcMaxPool",
    ("resnet", "optimized_extended"): "FusedConv",
    ("mobilenet", "float16_keep_io"): "Cast",
    ("mobilenet", "qdq_uint8"): "QuantizeLinear",
    ("mobilenet", "qdq_int8"): "QuantizeLinear",
    ("mobilenet", "qoperator"): "QLinearConv",
    ("mobilenet", "optimized_all"): "",
    ("unet", "qoperator"): "QLinearAveragePool QLinearConcat QLinearLeakyRelu QLinearSigmoid",
    ("unet", "qdq_uint16"): "QuantizeLinear",
    ("unet", "optimized_extended"): "QuickGelu",
    ("ocr", "qoperator"): "QLinearMul QLinearSoftmax",
    ("ocr", "bnb4_fp4"): "MatMulBnb4",
    ("ocr", "optimized_extended"): "FusedMatMul",
    ("lstm", "float16"): "",
    ("lstm", "dynamic"): "DynamicQuantizeLSTM",
    ("lstm", "nbits4_qdq"): "DequantizeLinear",
    ("bert", "qdq_int8"): "QuantizeLinear",
    ("bert", "nbits4_gather"): "GatherBlockQuantized",
    ("bert", "optimized_extended"): "Attention LayerNormalization",
    ("bert", "transformer"): "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization",
    ("bert", "transformer_float16"): "Attention",
    ("bert", "transformer_dynamic"): "QAttention QEmbedLayerNormalization",
    ("vit", "preprocessed"): "",
    ("vit", "qoperator"): "QLinearMatMul QLinearSoftmax",
    ("vit", "transformer"): "Gelu SkipLayerNormalization",
    ("decoder", "float16"): "",
    ("decoder", "nbits4"): "MatMulNBits",
    ("decoder", "nbits8_level4"): "MatMulNBits",
    ("decoder", "bnb4_nf4"): "MatMulBnb4",
    ("decoder", "transformer_dynamic"): "MatMulInteger SkipSimplifiedLayerNormalization",
}
"""Each family and conversion that is tried, with operators that the tool must have written."""


@pytest.fixture
def subject_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the tools leave files in the working folder

    def make(family):
        model, feed, transformer = FAMILIES[family]()
        onnx.save(model, path := tmp_path / "source.onnx")
        return Subject(path, list(map(feed, range(4))), transformer)

    return make


def verdict_on(subject, name):
    path, feeds = convert(subject, name, subject.path.parent), subject.feeds
    source = engines.run_onnxruntime(subject.path, feeds) if CONVERSIONS[name].rounds else None
    return check(path, feeds, engines.run_onnxruntime(path, feeds), source, support.PROVIDERS)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_converted_model_agrees_with_onnx_runtime(subject_of, tmp_path, family, name):
    subject = subject_of(family)
    assert set(CASES[family, name].split()) <= operators_of(convert(subject, name, tmp_path))
    found = verdict_on(subject, name)
    assert found.outcome is Outcome.PASSED, found.detail


def test_every_family_and_conversion_has_a_case():
    assert list(map(set, zip(*CASES, strict=True))) == [set(FAMILIES), set(CONVERSIONS)]


def test_a_tool_that_changes_nothing_does_not_count(subject_of, tmp_path):
    with pytest.raises(DoesNotApply):
        convert(subject_of("mobilenet"), "nbits4", tmp_path)


def test_a_slight_fault_in_one_layer_is_found(subject_of, monkeypatch):
    """One scale is 2% off, which hides among the errors of quantization in the whole model."""

    def run_with_fault(model, feeds, providers):
        model = onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())
        node = next(x for x in model.graph.node if x.op_type == "QLinearLeakyRelu")
        scale = next(x for x in model.graph.initializer if x.name == node.input[1])
        wrong = np.float32(1.02) * onnx.numpy_helper.to_array(scale)
        model.graph.initializer.append(onnx.numpy_helper.from_array(wrong, "wrong"))
        node.input[1] = "wrong"
        return engines.run_onnxjit(model.SerializeToString(), feeds, providers)

    monkeypatch.setattr(verdict, "run_onnxjit", run_with_fault)
    monkeypatch.setattr(layers, "run_onnxjit", run_with_fault)
    found = verdict_on(subject_of("unet"), "qoperator")
    assert found.outcome is Outcome.FAILED
    assert "Layer by layer" in found.detail


@pytest.mark.parametrize("should_round", [True, False])
@pytest.mark.parametrize("rounds", [True, False])
def test_a_device_has_one_reference(subject_of, monkeypatch, should_round, rounds):
    def run_like_onnx_runtime(path, feeds, _):
        with monkeypatch.context() as patched:
            patched.setattr(engines, "rounds_to_int8", lambda *_: rounds)
            return engines.run_onnxruntime(engines.without_rounding(path, None) or path, feeds)

    monkeypatch.setattr(verdict, "run_onnxjit", run_like_onnx_runtime)
    monkeypatch.setattr(engines, "rounds_to_int8", lambda *_: should_round)
    found = verdict_on(subject_of("decoder"), "nbits8_level4")
    assert (found.outcome is Outcome.PASSED) == (rounds == should_round), found.detail


def test_which_devices_must_round(monkeypatch):
    def widths(features, providers=None, block=32):
        chosen = target.describe("x86_64-unknown-linux-gnu", "", features)
        monkeypatch.setattr(target, "host_target", lambda: chosen)
        return [bits for bits in (4, 8) if engines.rounds_to_int8(bits, block, providers)]

    vnni = "+ssse3,+avxvnni"
    assert [widths(x) for x in (vnni, "+ssse3", "+dotprod", "")] == [[4, 8], [4], [4], []]
    assert not widths(vnni, [(support.OPENCL, {})]) and not widths(vnni, block=16)


_SOURCE, _NOISE, _OTHER_NOISE = (normal(4, 500, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    ("ours", "theirs", "rounds", "outcome"),
    [
        (_SOURCE + 5e-4 * _NOISE, _SOURCE, False, Outcome.PASSED),
        (_SOURCE + 2e-3 * _NOISE, _SOURCE, False, Outcome.FAILED),
        (_SOURCE.astype(np.float64), _SOURCE, False, Outcome.FAILED),
        (_SOURCE[:, 1:], _SOURCE, False, Outcome.FAILED),
        (_SOURCE + 0.01 * _NOISE, _SOURCE + 0.01 * _OTHER_NOISE, True, Outcome.PASSED),
        (_SOURCE + 0.015 * _NOISE, _SOURCE + 0.01 * _OTHER_NOISE, True, Outcome.FAILED),
        (0 * _SOURCE, _NOISE, True, Outcome.RUINED),
        (np.nan * _SOURCE, _NOISE, True, Outcome.FAILED),
    ],
)
def test_outputs_are_judged(ours, theirs, rounds, outcome):
    source = {"y": _SOURCE} if rounds else None
    assert judge({"y": ours}, {"y": theirs}, source).outcome is outcome


@pytest.mark.parametrize(
    ("steps", "share", "scale", "outcome"),
    [
        (1, 0.01, 1, Outcome.PASSED),
        (2, 0.01, 1, Outcome.FAILED),
        (1, 0.03, 1, Outcome.FAILED),
        (0, 0, 1.01, Outcome.FAILED),
    ],
)
def test_layers_are_judged(steps, share, scale, outcome):
    found = layers.Layers({"a": 0, "b": steps}, share, {"y": scale * _SOURCE}, {"y": _SOURCE})
    assert verdict.judge_layers(found).outcome is outcome
