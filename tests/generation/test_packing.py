"""Models that take many sequences in one row, beside ONNX Runtime reading each text by itself."""

import numpy as np
import onnx
import pytest
import support
from decoder_folders import PROMPT, opened, reference, seeded_decoder, stepped
from onnx import helper, numpy_helper
from support import error

from onnxjit.generation.generator import model_of
from onnxjit.generation.packing.model import PackedModel, Part


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(support, "PROVIDERS", ["CPUExecutionProvider"])


def edited(folder, edit, **form):
    model = onnx.load(seeded_decoder(folder, **form) / "model.onnx")
    edit(model.graph, [x for x in model.graph.node if x.op_type == "GroupQueryAttention"])
    onnx.save(model, folder / "model.onnx")
    return folder


def with_a_window_a_cap_and_sinks(graph, layers):
    graph.initializer.append(numpy_helper.from_array(support.normal(4), "sinks"))
    layers[0].attribute.append(helper.make_attribute("local_window_size", 70))
    layers[0].attribute.append(helper.make_attribute("softcap", 3.0))
    layers[1].input.extend(["", "", "sinks"])


@pytest.mark.parametrize(("int4", "tolerance"), [(False, 2e-5), (True, 2e-2)])
def test_one_plan_gives_the_same_bits_in_any_company(int4, tolerance, tmp_path, compiles):
    folder = edited(tmp_path, with_a_window_a_cap_and_sinks, int4=int4)
    model = PackedModel(model_of(opened(folder)).variants)
    model.reserve(5, 0)
    single = [model.step([Part([x], at, range(5), 1)]) for at, x in enumerate(PROMPT)]
    assert error(single := np.concatenate(single), reference(folder, PROMPT)) < tolerance
    model.reserve(11, 0)
    model.copy_page(1, 5)
    parts = [
        Part(PROMPT[100:116], 100, [0, 5], 16),
        Part(PROMPT[:290], 0, range(6, 11), 0),
        Part(PROMPT[200:203], 200, range(5), 2),
    ]
    assert np.array_equal(model.step(parts), single[[*range(100, 116), 201, 202]])
    assert np.array_equal(model.step([Part(PROMPT[290:], 290, range(6, 11), 10)]), single[290:])
    assert len(compiles) == 1


def with_a_bias(graph, layers):
    zeros = helper.make_node("Sub", ["attention_mask"] * 2, ["zeros"])
    floats = helper.make_node("Cast", ["zeros"], ["floats"], to=onnx.TensorProto.FLOAT)
    graph.node.extend([zeros, floats])
    layers[1].input.extend(["", "floats"])


def scaled_by_the_length(graph, layers):
    graph.node.append(helper.make_node("Cast", ["total"], ["length"], to=onnx.TensorProto.FLOAT))
    graph.node.append(helper.make_node("Mul", [layers[1].input[0], "length"], ["scaled"]))
    layers[1].input[0] = "scaled"


def with_one_scale_for_all_tokens(graph, layers):
    parts = ["codes", "scale", "zero"]
    graph.node.append(helper.make_node("DynamicQuantizeLinear", layers[1].input[:1], parts))
    graph.node.append(helper.make_node("DequantizeLinear", parts, ["rounded"]))
    layers[1].input[0] = "rounded"


def with_a_reserved_name(graph, layers):
    graph.node.append(helper.make_node("Identity", layers[1].input[:1], ["packed: tiles"]))
    layers[1].input[0] = "packed: tiles"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (with_a_bias, "is no plain causal attention"),
        (scaled_by_the_length, "reads 'attention_mask'"),
        (with_one_scale_for_all_tokens, "looks at all tokens together"),
        (with_a_reserved_name, "names that are kept"),
    ],
)
def test_a_model_whose_sequences_would_meet_is_not_packed(edit, reason, tmp_path):
    assert reason in model_of(opened(edited(tmp_path, edit))).refusal


def test_a_layer_may_read_the_cache_of_another(tmp_path):
    def sharing(graph, layers):
        first, second = layers
        graph.initializer.extend(
            numpy_helper.from_array(np.array(x), name)
            for name, x in {"start": [0], "end": [64], "axis": [2]}.items()
        )
        graph.initializer.append(numpy_helper.from_array(np.zeros((1, 0, 32), "f"), "none"))
        graph.node.append(
            helper.make_node("Slice", [second.input[0], "start", "end", "axis"], ["q"])
        )
        second.input[:5] = "q", "none", "none", *first.output[1:]
        for ports in (graph.input, graph.output):
            for port in [x for x in ports if ".1." in x.name]:
                ports.remove(port)

    folder = edited(tmp_path, sharing)
    assert not model_of(generator := opened(folder)).refusal
    assert error(stepped(generator, PROMPT[:80], 70), reference(folder, PROMPT[:80])[69:]) < 2e-5
