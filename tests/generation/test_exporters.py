"""The peculiar forms that exporters write, each made by altering a seeded model."""

import contextlib
import json

import numpy as np
import onnx
import pytest
from decoder_folders import PROMPT, opened, reference, seeded_decoder, stepped
from onnx import TensorProto, helper, numpy_helper
from support import Net, error

import onnxjit
from onnxjit.compiler.frontend.decoders.thresholds import length_thresholds
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.generation.generator import model_of
from onnxjit.storage.source import Source


@contextlib.contextmanager
def altered(folder):
    model = onnx.load(folder / "model.onnx")
    yield model.graph
    onnx.save(model, folder / "model.onnx")


def add(graph, operator, *inputs, output=None, **attributes):
    """Adds a node, whose inputs are names or constants, and returns its output's name."""
    names = []
    for x in inputs:
        names.append(x if isinstance(x, str) else f"added constant {len(graph.initializer)}")
        if not isinstance(x, str):
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), names[-1]))
    output = output or f"added {len(graph.node)}"
    graph.node.append(helper.make_node(operator, names, [output], **attributes))
    return output


def redirect(graph, old, new):
    for node in graph.node:
        node.input[:] = [new if x == old else x for x in node.input]


def width(graph, name):
    return add(graph, "Gather", add(graph, "Shape", name), 1)


def assert_steps(generator, folder, spans):
    """Reads each prompt and the tokens after it, with the cache that the last one has left."""
    for first, end in spans:
        found = stepped(generator, PROMPT[:end], first)
        expected = [reference(folder, PROMPT[:n])[-1] for n in range(first, end + 1)]
        assert error(found, np.array(expected)) < 2e-5


def test_a_windowed_cache_serves_texts_shorter_and_longer_than_its_window(tmp_path):
    plain, windowed = (seeded_decoder(tmp_path / x) for x in "ab")
    for folder in (plain, windowed):
        with altered(folder) as graph:
            node = next(x for x in graph.node if x.op_type == "GroupQueryAttention")
            form = {"local_window_size": 40, "sliding_window_cache": int(folder is windowed)}
            node.attribute.extend(helper.make_attribute(*x) for x in form.items())
    assert_steps(
        generator := opened(windowed, packs=False), plain, [(3, 5), (39, 43), (298, 300), (90, 92)]
    )
    plan = model_of(generator).variants.latest.plan
    assert plan.inputs["past_key_values.0.key"] == plan.outputs["present.0.key"]


def test_a_square_mask_takes_one_token_after_a_past_unless_it_is_packed(
    tmp_path, monkeypatch, compiles
):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    with altered(folder := seeded_decoder(tmp_path / "model", "concat")) as graph:
        redirect(graph, "causal", "square")
        steps = add(graph, "Range", 0, width(graph, "input_ids"), 1)
        square = add(graph, "LessOrEqual", steps, add(graph, "Unsqueeze", steps, [1]))
        add(graph, "Expand", square, add(graph, "Shape", "causal"), output="square")
    spans = [(290, 292), (299, 300), (20, 21), (280, 281)]
    assert_steps(opened(folder, packs=False), folder, spans)
    count = len(compiles)
    assert_steps(opened(folder, packs=False), folder, spans)
    assert len(compiles) == count
    assert_steps(generator := opened(folder), folder, spans[:1])
    assert model_of(generator).refusal in ("", "it runs on a GPU")


def test_long_rope_reads_the_text_again_past_the_original_context(tmp_path):
    with altered(folder := seeded_decoder(tmp_path)) as graph:
        is_long = add(graph, "Greater", width(graph, "attention_mask"), 280)
        for name in ("cos_cache", "sin_cache"):
            redirect(graph, name, f"chosen {name}")
            slower = add(graph, "Gather", name, np.arange(700) // 4)
            add(graph, "Where", is_long, slower, name, output=f"chosen {name}")
    assert_steps(
        opened(folder), folder, [(279, 282), (270, 271), (299, 300), (281, 282), (280, 280)]
    )


def test_long_rope_without_its_long_factors_ends_at_the_original_context(tmp_path):
    config = {"original_max_position_embeddings": 280, "rope_scaling": {"long_factor": [2] * 8}}
    (seeded_decoder(tmp_path, "concat") / "config.json").write_text(json.dumps(config))
    with pytest.raises(onnxjit.Error, match="300 tokens, but the model's context holds 280"):
        opened(tmp_path).generate(PROMPT)


@pytest.mark.parametrize(
    ("comparison", "added", "expected"),
    [("GreaterOrEqual", 0, 64), ("Greater", 1, 64), ("Less", 1, 63)],
)
def test_a_threshold_of_the_positions(comparison, added, expected):
    net = Net()
    largest = net.ReduceMax(net.input("position_ids", ["b", "t"], np.int64))
    getattr(net, comparison)(net.Add(largest, np.array(added)), np.array([64]))
    assert length_thresholds(Model(Source(net.model().SerializeToString()))) == (expected,)


def test_three_streams_of_positions(tmp_path):
    expected = reference(folder := seeded_decoder(tmp_path, "concat"), PROMPT[:9])[5:]
    with altered(folder) as graph:
        redirect(graph, "position_ids", "widths")
        add(graph, "Gather", "position_ids", 2, output="widths")
        port = next(x for x in graph.input if x.name == "position_ids")
        port.CopyFrom(helper.make_tensor_value_info(port.name, TensorProto.INT64, [3, "b", "t"]))
    assert error(stepped(opened(folder), PROMPT[:9], 6), expected) < 2e-5


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        ({"input_ids": 2, "encoder_hidden_states": 3}, "is an encoder-decoder"),
        ({"inputs_embeds": 3, "attention_mask": 2}, "exclude_embeds=false"),
        ({"input_ids": 2, "attention_mask": 4}, "'attention_mask' has the rank 4"),
        ({"input_ids": 2, "past.0.conv": 3}, "'past.0.conv' is no state"),
        ({"input_ids": 2}, "it has no KV cache"),
    ],
)
def test_a_model_of_another_kind_is_named_by_its_inputs(ranks, cause, tmp_path):
    net = Net()
    for name, rank in ranks.items():
        net.Neg(net.input(name, [1] * rank))
    onnx.save(net.model(), tmp_path / "model.onnx")
    with pytest.raises(onnxjit.Error, match=cause):
        onnxjit.Generator(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"is_encoder_decoder": true}'),
        ("genai_config.json", '{"model": {"encoder": {"filename": "encoder.onnx"}}}'),
    ],
)
def test_an_encoder_decoder_is_named_by_its_configuration(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(onnxjit.Error, match="is an encoder-decoder"):
        onnxjit.Generator(tmp_path)
