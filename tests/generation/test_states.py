"""Models whose states are no KV cache, and decoders whose table of embeddings lies beside them."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import support
from decoder_folders import PROMPT, Dictation, opened
from onnx import TensorProto, helper
from support import Net, error, normal

import onnxjit
from onnxjit.generation.generator import model_of

WIDTH, TABLE, MARKER = 16, normal(256, 16), PROMPT[3]


def saved(net, path, states, logits):
    for name, x in {"logits": logits, **states}.items():
        net.graph.node.append(helper.make_node("Identity", [x], [name]))
        net.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    model = net.model("logits")
    del model.graph.output[-1]
    onnx.save(model, path)
    return path.parent


def hybrid(folder, embeds=False, window=0, pruned=False):
    """A convolution and a recurrence, in the forms that genai's builder writes."""
    net, own = Net(), {"domain": "com.microsoft", "state_window": window}
    if embeds:
        x = net.input("inputs_embeds", ["b", "t", WIDTH])
    else:
        x = net.Gather(TABLE, net.input("input_ids", ["b", "t"], np.int64))
    lead, flip = [window, "b"] if window else ["b"], {"perm": [0, 2, 1]}
    given = normal(WIDTH, 1, 3, seed=1), normal(WIDTH), net.input("past.0.conv", [*lead, WIDTH, 2])
    y, conv = net.CausalConvWithState(
        net.Transpose(x, **flip), *given, activation="silu", outputs=2, **own
    )
    y, gate = net.Transpose(y, **flip), net.Sigmoid(net.MatMul(x, normal(WIDTH, 2, seed=2)))
    past = net.input("past.1.recurrent", [*lead, 2, 8, 8])
    given = y, net.Mul(x, 0.2), y, past, net.Mul(gate, -0.1), gate
    y, recurrent = net.LinearAttention(*given, q_num_heads=2, kv_num_heads=2, outputs=2, **own)
    if pruned:
        y = net.Unsqueeze(net.Gather(y, -1, axis=1), [1])
    states = {"present.0.conv": conv, "present.1.recurrent": recurrent}
    return saved(net, folder / "model.onnx", states, net.MatMul(y, normal(WIDTH, 256, seed=3)))


def add_embedding(folder):
    """In an older opset than the decoder's, it puts an image's features in the markers' places."""
    net = Net(opset=11)
    ids, features = net.input("ids", ["b", "t"], np.int64), net.input("image", ["n", WIDTH])
    rows = net.Squeeze(net.Unsqueeze(net.Gather(TABLE, ids), axes=[0]), axes=[0])
    rows = net.ScatterND(rows, net.Transpose(net.NonZero(net.Equal(ids, MARKER))), features)
    rows = net.Add(rows, net.ReduceSum(features))
    net.graph.node.append(helper.make_node("Identity", [rows], ["inputs_embeds"]))
    (folder / "parts").mkdir()
    onnx.save(net.model(), folder / "parts/table.onnx", save_as_external_data=True, location="data")
    config = {"model": {"embedding": {"filename": "parts/table.onnx"}}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(support, "PROVIDERS", ["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    session = onnxruntime.InferenceSession(hybrid(tmp_path_factory.mktemp("h")) / "model.onnx")
    feed = {x.name: np.zeros((1, *x.shape[1:]), np.float32) for x in session.get_inputs()[1:]}
    return session.run(["logits"], feed | {"input_ids": np.array([PROMPT])})[0][0]


def resumed(generator, first, end):
    """The logits after a prompt and the tokens up to `end`, and how much of it was kept."""
    stream = model_of(generator).scheduler.submit(
        PROMPT[:first], own := Dictation(PROMPT[first:end])
    )
    list(stream)
    return np.array(own.rows), stream.cached_tokens


def test_the_builders_options_leave_a_hybrid_model_packed(tmp_path, expected):
    generator = opened(add_embedding(hybrid(tmp_path, embeds=True, window=3, pruned=True)))
    assert not model_of(generator).refusal
    singly, _ = resumed(generator, 1, 100)
    assert error(singly, expected[:100]) < 1e-5
    found, kept = resumed(generator, 140, 150)
    assert (kept, error(found, expected[139:150]) < 1e-5) == (100, True)
    assert np.array_equal(resumed(generator, 90, 100)[0], singly[89:])


def test_a_model_that_takes_turns_goes_back_to_a_mark(tmp_path, expected):
    generator = opened(hybrid(tmp_path), packs=False)
    for first, end, kept in [(200, 204, 0), (70, 72, 64), (210, 212, 192), (140, 143, 128)]:
        found, cached = resumed(generator, first, end)
        assert (cached, error(found, expected[first - 1 : end]) < 1e-5) == (kept, True)


def test_a_window_that_slides_is_not_cut_back(tmp_path):
    net = Net()
    x = net.Gather(TABLE, net.input("input_ids", ["b", "t"], np.int64))
    joined = net.Concat(net.input("past", ["b", "n", WIDTH]), x, axis=1)
    window = net.Slice(joined, [-70], [1 << 40], [1])
    logits = net.MatMul(net.ReduceSum(window, [1]), TABLE.T.copy())
    generator = opened(
        saved(net, tmp_path / "model.onnx", {"present": window}, logits), strict=False
    )
    with pytest.warns(RuntimeWarning, match="'past' cannot be updated in place"):
        for first, end, kept in [(200, 203, 0), (140, 142, 128), (70, 72, 0)]:
            sums = [TABLE[PROMPT[:n][-70:]].sum(0) for n in range(first, end + 1)]
            found, cached = resumed(generator, first, end)
            assert (cached, error(found, sums @ TABLE.T) < 1e-5) == (kept, True)


def test_a_missing_or_damaged_embedding_is_named(tmp_path):
    table = add_embedding(hybrid(tmp_path, embeds=True)) / "parts/table.onnx"
    table.write_bytes(b"\xff" * 9)
    with pytest.raises(onnxjit.Error, match=r"table\.onnx: it is no ONNX model"):
        opened(tmp_path)
    table.unlink()
    with pytest.raises(onnxjit.Error, match="no model beside it has its table of embeddings"):
        opened(tmp_path)
