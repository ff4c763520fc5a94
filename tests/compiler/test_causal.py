"""Attention skips what a causal mask hides, in every spelling, and only where that cannot show."""

import dataclasses

import numpy as np
import pytest
from support import Net, assert_close, engines, load, normal, run, unfused_result

from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import Witness, lower
from onnxjit.compiler.graph.interpreter import interpret
from onnxjit.compiler.graph.primitives import MatMul
from onnxjit.compiler.passes import causal
from onnxjit.compiler.passes.simplify import simplify
from onnxjit.storage.source import Source

LOWEST = float(np.finfo(np.float32).min)
TOKENS, PAST, HEADS, SIZE = 150, 9, 2, 8
KEYS = TOKENS + PAST


class Layer(Net):
    """One attention over `q`, `k` and `v`. `padding` has a 0 for each key that is padding."""

    def __init__(self):
        super().__init__(opset=24)
        self.input("q", ["b", HEADS, "t", SIZE])
        self.input("k", ["b", HEADS, "s", SIZE])
        self.input("v", ["b", HEADS, "s", SIZE])
        self.input("padding", ["b", "s"], np.int64)
        self.tokens, self.keys = (self.Gather(self.Shape(x), 2) for x in "qk")
        self.past = self.Sub(self.keys, self.tokens)

    def scores(self):
        return self.Mul(self.MatMul("q", self.Transpose("k", perm=[0, 1, 3, 2])), 0.35)

    def ranges(self, ahead=0):
        """Which keys are visible."""
        queries = self.Unsqueeze(self.Range(self.past, self.keys, 1), [1])
        return self.LessOrEqual(self.Range(0, self.keys, 1), self.Add(queries, ahead))

    def trilu(self, fill):
        shape = self.Concat(*(self.Unsqueeze(x, [0]) for x in (self.tokens, self.keys)), axis=0)
        return self.Trilu(self.Expand(fill, shape), self.Add(self.past, 1))

    def buffer(self, table):
        first, last = (self.Unsqueeze(x, [0]) for x in (self.past, self.keys))
        rows = self.Slice(table[None, None], first, last, [2])
        return self.Slice(rows, [0], last, [3])

    def unpadded(self):
        return self.Unsqueeze(self.Cast("padding", to=9), [1, 2])

    def added(self, visible, fill):
        return self.Add(self.scores(), self.Where(visible, 0.0, fill))

    def mixed(self, scores):
        return self.MatMul(self.Softmax(scores), "v")

    def with_past(self):
        """The new keys and values, and then the earlier ones."""
        cut = self.Unsqueeze(self.past, [0])
        new = [self.Slice(x, cut, [2**40], [2]) for x in "kv"]
        return new, [self.Slice(x, [0], cut, [2]) for x in "kv"]


def standard(n):
    new, past = n.with_past()
    return n.Attention("q", *new, "", *past, is_causal=1, outputs=3)[0]


def microsoft(n):
    new, past = n.with_past()
    q, k, v = (n.Reshape(n.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1]) for x in ("q", *new))
    given = q, k, v, "", n.Cast("padding", to=6), "", *past
    form = {"num_heads": HEADS, "unidirectional": 1, "domain": "com.microsoft"}
    return n.MultiHeadAttention(*given, outputs=3, **form)[0]


def like_pytorch(n):
    """Its mask lets a row that sees nothing see everything, and its softmax replaces NaN."""
    visible = n.And(n.ranges(), n.unpadded())
    sees = n.Cast(n.ReduceMax(n.Cast(visible, to=6), [-1]), to=9)
    weights = n.Softmax(n.added(n.Or(visible, n.Not(sees)), -np.inf))
    return n.MatMul(n.Where(n.IsNaN(weights), 0.0, weights), "v")


def clamped(n):
    mask = n.Add(n.trilu(LOWEST), n.Where(n.unpadded(), 0.0, LOWEST))
    return n.mixed(n.Max(n.Add(n.scores(), mask), LOWEST))


def by_hand(n, peak=lambda n, x: n.ReduceMax(x, [-1])):
    scores = n.added(n.ranges(), -np.inf)
    powers = n.Exp(n.Sub(scores, peak(n, scores)))
    return n.MatMul(n.Div(powers, n.ReduceSum(powers, [-1])), "v")


def multiplied(n):
    keeps = n.buffer(np.tri(200, dtype=np.float32))
    return n.mixed(n.Sub(n.Mul(n.scores(), keeps), n.Mul(n.Sub(1.0, keeps), 1e4)))


CAUSAL = {
    "Attention": standard,
    "MultiHeadAttention": microsoft,
    "ranges selected": lambda n: n.mixed(n.Where(n.ranges(), n.scores(), -np.inf)),
    "ranges with padding": lambda n: n.mixed(n.added(n.And(n.ranges(), n.unpadded()), -1e9)),
    "Trilu": lambda n: n.mixed(n.Add(n.scores(), n.trilu(-np.inf))),
    "buffer": lambda n: n.mixed(n.Where(n.buffer(np.tri(200, dtype=bool)), n.scores(), -1e4)),
    "buffer multiplied": multiplied,
    "capped": lambda n: n.mixed(n.Add(n.Mul(n.Tanh(n.scores()), 30.0), n.trilu(-1e9))),
    "like PyTorch": like_pytorch,
    "two masks clamped": clamped,
    "softmax by hand": by_hand,
}

NEAR_MISSES = {
    "sees ahead": (lambda n: n.mixed(n.added(n.ranges(ahead=70), -np.inf)), PAST + 70),
    "looks only ahead": (lambda n: n.mixed(n.added(n.Not(n.ranges(-1)), -np.inf)), KEYS - 1),
    "small fill": (lambda n: n.mixed(n.added(n.ranges(), -20.0)), KEYS - 1),
    "positive fill": (lambda n: n.mixed(n.added(n.ranges(), 1e9)), KEYS - 1),
    "negated": (lambda n: n.mixed(n.Mul(n.added(n.ranges(), -1e9), -1.0)), KEYS - 1),
    "capped afterwards": (lambda n: n.mixed(n.Tanh(n.added(n.ranges(), -1e9))), KEYS - 1),
    "padding alone": (lambda n: n.mixed(n.added(n.unpadded(), LOWEST)), None),
    "other axis": (lambda n: n.MatMul(n.Softmax(n.added(n.ranges(), -1e9), axis=2), "v"), None),
    "smoothed": (lambda n: n.MatMul(n.Add(n.Softmax(n.added(n.ranges(), -1e9)), 0.1), "v"), None),
    "other peak": (lambda n: by_hand(n, lambda n, x: n.ReduceMax(x, [-2])), None),
    "relative bias": (
        lambda n: n.mixed(n.Add(n.scores(), n.Gather(normal(2), n.Cast(n.ranges(), to=7)))),
        None,
    ),
}
"""Each with its horizon, or with None if it must get no proof."""


def feed_of(case="ordinary", past=PAST):
    keys = TOKENS + past
    q = normal(2, HEADS, TOKENS, SIZE)
    k, v = (normal(2, HEADS, keys, SIZE, seed=seed) for seed in (1, 2))
    padding = np.ones((2, keys), np.int64)
    padding[0, -20:] = 0
    match case.split():
        case ["left", "padding"]:
            padding[1, :30] = 0
        case ["huge", "score"]:
            q[1, 0, 3], k[1, 0, -1] = 2.0**20, 2.0**20
        case ["overflow"]:
            q[1, 0, 3], k[1, 0, -1] = 2.0**100, 2.0**100
        case [number, name]:
            {"key": k, "value": v}[name][1, 1, -1, 2] = float(number)
    return {"q": q, "k": k, "v": v, "padding": padding}


HARD = ["left padding", "huge score", "overflow", "nan key", "inf key", "nan value", "-inf value"]


def model_of(spelling):
    return (layer := Layer()).model(spelling(layer))


def horizon(model, feed):
    graph = lower(Model(Source(model.SerializeToString())), Witness(feed)).graph
    graph = causal.skip_masked_keys(simplify(graph))
    found = [x.inputs[2] for x in graph.nodes() if isinstance(x.op, MatMul) and x.inputs[2:]]
    graph = dataclasses.replace(graph, outputs=dict(enumerate(found)))
    return interpret(graph, feed).get(0)


def check_hard_cases(model, cases=("ordinary", *HARD)):
    session = load(model)
    for feed in map(feed_of, cases):
        assert_close(run(session, **feed), unfused_result(model, feed), floor=0.3)
    return session


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_has_a_horizon_and_no_input_shows_it(name):
    model = model_of(CAUSAL[name])
    assert horizon(model, feed_of()) == PAST
    assert "attention" in engines(check_hard_cases(model))[-1]


@pytest.mark.parametrize("precision", ["float32", "half"])
def test_float16_attention_has_a_horizon(precision):
    net, feed = Net(opset=24), {x: feed_of(past=0)[x].astype(np.float16) for x in "qkv"}
    net.Attention(*(net.input(x, ["b", HEADS, "t", SIZE], np.float16) for x in feed), is_causal=1)
    model = net.model()
    assert horizon(model, feed) == 0
    session = load(model, precision=precision)
    assert_close(run(session, **feed), unfused_result(model, feed), 2e-2, floor=1)


def test_attention_without_a_past_has_a_horizon():
    model = model_of(lambda n: n.Attention("q", "k", "v", is_causal=1))
    assert horizon(model, feed_of(past=0)) == 0


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_skips_nothing_that_counts(name):
    spelling, expected = NEAR_MISSES[name]
    assert horizon(model_of(spelling), feed_of()) == expected


def test_every_device_reads_the_horizon_of_each_run(any_device):
    check_hard_cases(model_of(CAUSAL["ranges with padding"]), ["ordinary", *HARD[::5]])


def test_each_hard_case_would_show_a_horizon_that_is_taken_on_trust(monkeypatch):
    """This also shows that the kernel skips."""
    monkeypatch.setattr(causal._Proof, "horizon", lambda self, _: self._size(PAST))
    session = load(model := model_of(CAUSAL["ranges with padding"]))
    for case in ("ordinary", *HARD):
        (y,), (wanted,) = run(session, **feed_of(case)), unfused_result(model, feed_of(case))
        assert np.allclose(y, wanted, atol=1e-4, equal_nan=True) == (case == "ordinary"), case
