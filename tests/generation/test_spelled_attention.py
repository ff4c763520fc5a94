"""Attention that a model spells out is packed if it can be proved causal, and otherwise refused."""

import json

import numpy as np
import onnx
import pytest
from decoder_folders import PROMPT, opened, stepped
from onnx import TensorProto, helper
from support import Net, error, normal, onnxruntime_result

from onnxjit.compiler.frontend.decoders.kv_caches import states_of
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.generation.generator import model_of
from onnxjit.generation.layout import Decoder
from onnxjit.generation.packing import ports
from onnxjit.generation.packing.model import packed_or
from onnxjit.storage.source import Change, Source

CONTEXT, HEADS, SHARED, SIZE = 100, 4, 2, 8
WIDTH, LOWEST = HEADS * SIZE, float(np.finfo(np.float32).min)
SLOPES = np.array([0.5, 0.25, 0.125, 0.0625], np.float32).reshape(HEADS, 1, 1)
TRIANGLE = np.tri(CONTEXT, dtype=bool)


class Spelled:
    """A decoder without `position_ids`. A layer may spell each step in its own way."""

    def __init__(self, *layers):
        n = self.net = Net()
        ids = n.input("input_ids", ["batch", "tokens"], np.int64)
        self.mask = n.input("attention_mask", ["batch", "total"], np.int64)
        self.tokens, self.past = n.Gather(n.Shape(ids), 1), n.Gather(n.Shape("past.0.key"), 2)
        self.total, self.outputs = n.Add(self.past, self.tokens), []
        self.rows = n.Unsqueeze(n.Range(self.past, self.total, 1), [1])
        self.columns = n.Range(0, self.total, 1)
        self.distance = n.Sub(self.rows, self.columns)
        x = n.Gather(normal(256, WIDTH), ids)
        for number, how in enumerate(layers):
            x = how.get("before", lambda _, x: x)(self, x)
            x = n.Add(x, self.attention(number, x, how))
        self.output(n.MatMul(x, normal(WIDTH, 256)), "logits")

    def output(self, x, name):
        self.net.graph.node.append(helper.make_node("Identity", [x], [name]))
        self.outputs.append(name)

    def vector(self, size):
        return self.net.Unsqueeze(size, [0])

    def attention(self, number, x, how):
        n = self.net

        def heads(count, seed):
            projected = n.MatMul(x, normal(WIDTH, count * SIZE, seed=seed + number) / 6)
            return n.Transpose(n.Reshape(projected, [0, 0, count, SIZE]), perm=[0, 2, 1, 3])

        def cached(kind, seed):
            past = n.input(f"past.{number}.{kind}", ["batch", SHARED, "past", SIZE])
            present = n.Cast(n.Concat(past, heads(SHARED, seed), axis=-2), to=TensorProto.FLOAT)
            self.output(how.get("kept", lambda _, x: x)(self, present), f"present.{number}.{kind}")
            return how.get("repeated", repeated_in_groups)(self, present)

        keys = n.Mul(n.Transpose(cached("key", 10), perm=[0, 1, 3, 2]), 0.5)
        scores = how.get("scores", selected)(self, n.MatMul(heads(HEADS, 20), keys))
        weights = how.get("weights", lambda _, x: n.Softmax(x))(self, scores)
        y = n.Transpose(n.MatMul(weights, cached("value", 30)), perm=[0, 2, 1, 3])
        return n.Reshape(y, [0, 0, WIDTH])

    def model(self):
        return self.net.model(*self.outputs)


def repeated_in_groups(m, x):
    spread = m.net.Expand(m.net.Unsqueeze(x, [2]), [1, 1, HEADS // SHARED, 1, 1])
    return m.net.Reshape(spread, [0, HEADS, -1, SIZE])


def where(seen, fill=-np.inf):
    return lambda m, x: m.net.Where(seen(m, m.net), x, fill)


def causal(m, n):
    return n.GreaterOrEqual(m.distance, 0)


selected = where(causal)


def band(window):
    return lambda m, n: n.And(causal(m, n), n.Less(m.distance, window))


def cut_from(table):
    def seen(m, n):
        starts, ends = (n.Concat(m.vector(m.past), [0], axis=0), n.Expand(m.total, [2]))
        return n.Slice(table, starts, ends)

    return seen


def added_to_padding(m, x):
    """A square of the step's own, after zeros for the past, and the mask's padding on top."""
    n, tokens = m.net, m.vector(m.tokens)
    square = n.Trilu(n.Expand(LOWEST, n.Concat(tokens, tokens, axis=0)), 1)
    zeros = n.Expand(0.0, n.Concat(tokens, m.vector(m.past), axis=0))
    padding = n.Mul(n.Sub(1.0, n.Cast(n.Unsqueeze(m.mask, [1, 2]), to=TensorProto.FLOAT)), LOWEST)
    return n.Max(n.Add(x, n.Add(n.Concat(zeros, square, axis=1), padding)), LOWEST)


def capped(m, x):
    return where(band(7))(m, m.net.Mul(m.net.Tanh(m.net.Div(x, 2.0)), 2.0))


def alibi(m, x):
    n = m.net
    places = n.Cast(n.Unsqueeze(n.CumSum(m.mask, 1), [1, 2]), to=TensorProto.FLOAT)
    return where(causal, LOWEST)(m, n.Add(x, n.Mul(places, SLOPES)))


def with_sinks(m, x):
    n = m.net
    sinks = n.Expand(normal(HEADS, 1, 1), n.Concat([1, 1], m.vector(m.tokens), [1], axis=0))
    return n.Slice(n.Softmax(n.Concat(x, sinks, axis=-1)), [0], [-1], [3])


def counted(m, x):
    """Adds a table's rows for the positions that the mask gives."""
    n = m.net
    positions = n.Slice(n.CumSum(m.mask, 1), m.vector(m.past), m.vector(m.total), [1])
    return n.Add(x, n.Gather(normal(CONTEXT + 1, WIDTH), positions))


def sliced(m, x):
    return m.net.Add(x, m.net.Slice(normal(CONTEXT, WIDTH), m.vector(m.past), m.vector(m.total)))


def cut_and_indexed(m, x):
    n = m.net
    table = n.Slice(normal(CONTEXT, WIDTH, seed=1), [0], m.vector(m.total))
    return n.Add(x, n.Gather(table, n.Squeeze(m.rows, [1])))


def in_turns(m, x):
    """The heads read the shared ones as 0, 1, 0, 1."""
    n = m.net
    return n.Reshape(n.Expand(n.Unsqueeze(x, [1]), [1, 2, 1, 1, 1]), [0, HEADS, -1, SIZE])


def edited(model, limit=CONTEXT):
    source = Source(model.SerializeToString())
    about = ports.About(source, Decoder("input_ids", "attention_mask", "logits"), None, limit)
    return Model(source.changed(packed_or(Change("nothing"), about)))


def settings(model):
    (node,) = (x for x in model.nodes if x.op_type == "PagedAttention")
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}


def logits_of(model, length):
    ids, empty = np.array([PROMPT[:length]]), np.zeros((1, SHARED, 0, SIZE), np.float32)
    feed = dict.fromkeys((x.name for x in model.graph.input), empty)
    feed |= {"input_ids": ids, "attention_mask": ids * 0 + 1}
    return onnxruntime_result(model, feed)[-1][0]


def test_the_logits_are_those_of_the_model_as_written(tmp_path):
    model = Spelled(
        {"before": counted, "scores": capped, "weights": with_sinks},
        {"before": sliced, "scores": alibi},
        {"before": cut_and_indexed, "scores": added_to_padding, "repeated": in_turns},
    ).model()
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    found = stepped(generator := opened(tmp_path), PROMPT[:CONTEXT], 60)
    assert error(found, logits_of(model, CONTEXT)[59:]) < 2e-5
    assert not model_of(generator).refusal


@pytest.mark.parametrize(("kind", "count"), [(TensorProto.FLOAT, 2), (TensorProto.FLOAT16, 0)])
def test_a_cache_that_is_cast_to_its_own_type_is_a_state(kind, count):
    model = Spelled({"kept": lambda m, x: m.net.Cast(m.net.Cast(x, to=kind), to=1)}).model()
    assert len(states_of(Model(Source(model.SerializeToString())))) == count


@pytest.mark.parametrize(
    ("scores", "limit", "window"),
    [
        (where(cut_from(TRIANGLE), -1e4), CONTEXT, -1),
        (where(cut_from(TRIANGLE & ~np.tri(CONTEXT, k=-9, dtype=bool))), CONTEXT, 9),
        (where(band(CONTEXT - 1)), CONTEXT, CONTEXT - 1),
        (where(band(CONTEXT)), CONTEXT, -1),
        (where(band(1)), CONTEXT, 1),
        (where(band(500_000)), 1 << 20, 500_000),
    ],
)
def test_the_window_is_found_at_any_length(scores, limit, window):
    found = settings(edited(Spelled({"scores": scores}).model(), limit))
    assert (found["local_window_size"], found["scale"]) == (window, 0.5)


def unmasked(m, x):
    return x


def merged(start, later):
    """The graph for the start of a text appends to no past."""
    outer, branches = Net(prefix="outer "), {}
    for name, scores in (("else_branch", start), ("then_branch", later)):
        graph = branches[name] = Spelled({"scores": scores}).model().graph
        for node in graph.node if name == "else_branch" else ():
            if node.op_type == "Concat" and node.input[0].startswith("past"):
                del node.input[0]
        inputs, names = graph.input[:], [x.name for x in graph.output]
        graph.ClearField("input")
    outer.graph.input.extend(inputs)
    switch = outer.input("use_cache_branch", [1], bool)
    outer.graph.node.append(helper.make_node("If", [switch], names, **branches))
    return outer.model(*names)


@pytest.mark.parametrize(
    ("start", "later", "refusal"),
    [
        (selected, unmasked, None),
        (where(band(9)), where(band(9)), None),
        (where(band(9)), unmasked, "its two branches attend in different ways"),
        (unmasked, selected, "is not causal"),
    ],
)
def test_the_branches_of_a_merged_decoder_must_agree(start, later, refusal):
    found = edited(merged(start, later)).interface.metadata.custom_metadata_map.get(ports.REFUSAL)
    assert refusal in found if refusal else found is None


def test_a_merged_decoder_that_takes_turns_updates_its_caches_in_place(tmp_path):
    onnx.save(merged(selected, unmasked), tmp_path / "decoder_model_merged.onnx")
    expected = logits_of(Spelled({}).model(), 12)[8:]
    assert error(stepped(opened(tmp_path, packs=False), PROMPT[:12], 9), expected) < 2e-5


def with_hole(row, column):
    table = TRIANGLE.copy()
    table[row, column] = False
    return table


def quantized(m, x):
    return m.net.DequantizeLinear(*m.net.DynamicQuantizeLinear(x, outputs=3))


def times(size):
    return lambda m, x: m.net.Mul(x, m.net.Cast(size(m), to=TensorProto.FLOAT))


_NOT_CAUSAL, _UNKNOWN, _TOGETHER = "is not causal", "cannot be shown", "several tokens together"
_REFUSED = {
    "no mask": ("scores", unmasked, _NOT_CAUSAL),
    "one key ahead": ("scores", where(lambda m, n: n.Greater(m.distance, -2)), _NOT_CAUSAL),
    "its own key hidden": ("scores", where(lambda m, n: n.Greater(m.distance, 0)), _UNKNOWN),
    "a prefix that all see": (
        "scores",
        where(lambda m, n: n.Or(causal(m, n), n.Less(m.columns, 2))),
        _NOT_CAUSAL,
    ),
    "the first keys beside a window": (
        "scores",
        where(lambda m, n: n.Or(band(9)(m, n), n.Equal(m.columns, 0))),
        _NOT_CAUSAL,
    ),
    "a window from the end of the step": (
        "scores",
        where(lambda m, n: n.And(causal(m, n), n.Greater(m.columns, n.Sub(m.total, 90)))),
        _NOT_CAUSAL,
    ),
    "chunks": (
        "scores",
        where(lambda m, n: n.And(causal(m, n), n.Equal(n.Div(m.rows, 16), n.Div(m.columns, 16)))),
        _UNKNOWN,
    ),
    "a hole in the last row": ("scores", where(cut_from(with_hole(99, 50))), _UNKNOWN),
    "a table that ends early": ("scores", where(cut_from(TRIANGLE[:99, :99])), "all lengths"),
    "a mild fill": ("scores", where(causal, -30.0), _UNKNOWN),
    "a fill before the cap": ("scores", lambda m, x: m.net.Tanh(selected(m, x)), _UNKNOWN),
    "a scale by the length": (
        "scores",
        lambda m, x: selected(m, times(lambda m: m.total)(m, x)),
        _UNKNOWN,
    ),
    "a scale for each head": ("scores", lambda m, x: selected(m, m.net.Mul(x, SLOPES)), "differ"),
    "a softmax over the queries": ("weights", lambda m, x: m.net.Softmax(x, axis=2), _UNKNOWN),
    "a cache that forgets": (
        "kept",
        lambda m, x: m.net.Slice(x, [-20], [CONTEXT], [2]),
        "no attention",
    ),
    "the length as a number": ("before", times(lambda m: m.total), "reads 'past.0.key'"),
    "one scale for all tokens": ("before", quantized, _TOGETHER),
    "a sum over tokens": ("before", lambda m, x: m.net.CumSum(x, 1), _TOGETHER),
}


@pytest.mark.parametrize(("step", "spelling", "cause"), _REFUSED.values(), ids=_REFUSED)
def test_what_cannot_be_proved_is_refused(step, spelling, cause):
    model = edited(Spelled({step: spelling}).model())
    assert cause in model.interface.metadata.custom_metadata_map[ports.REFUSAL]
    assert "attention_mask" in {port.name for port in model.interface.inputs}
