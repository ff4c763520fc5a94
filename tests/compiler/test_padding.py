"""Padding is left out wherever that cannot show, and nowhere else."""

import functools
import pickle

import numpy as np
import pytest
import support
from support import Net, assert_close, normal, onnxruntime_result, run

import onnxjit
from onnxjit.api.state import state_of
from onnxjit.errors import InvalidArgument
from onnxjit.tools.profile import profile

LOWEST = float(np.finfo(np.float32).min)
WIDTH, HEADS, WORDS = 16, 2, 30
PACKED, KEYS_ONLY = "Padded tokens are not computed", "Attention skips them as keys"

load = functools.partial(support.load, providers=["CPUExecutionProvider"])


class Encoder(Net):
    """Two layers over `ids`, in which 0 is the padding's word, and `mask`."""

    def __init__(self, fill=LOWEST, mask_type=np.int64, shape=("b", "s"), words=None, gain=1.0):
        super().__init__(opset=18)
        self.fill, self.gain, self.seeds = fill, gain, iter(range(100))
        self.input("ids", shape, np.int64)
        self.flags = self.Cast(self.input("mask", shape, mask_type), to=1)
        self.column = self.Unsqueeze(self.flags, [2])
        self.words = self.Gather(normal(WORDS, WIDTH) if words is None else words, "ids")

    def linear(self, x, gain=1.0):
        return self.MatMul(x, normal(WIDTH, WIDTH, seed=next(self.seeds)) * np.float32(gain / 4))

    def norm(self, x):
        return self.LayerNormalization(x, np.ones(WIDTH, np.float32), normal(WIDTH) / 8)

    def masked(self, scores, layer):
        if self.fill == -np.inf:
            return self.Where(self.Unsqueeze(self.Cast("mask", to=9), [1, 2]), scores, self.fill)
        penalty = self.Mul(self.Sub(1.0, self.Unsqueeze(self.flags, [1, 2])), self.fill)
        return self.Add(scores, penalty)

    def attention(self, x, layer):
        q, k, v = (
            self.Transpose(self.Reshape(self.linear(x, gain), [0, 0, HEADS, -1]), perm=order)
            for gain, order in ((self.gain, [0, 2, 1, 3]), (1, [0, 2, 3, 1]), (1, [0, 2, 1, 3]))
        )
        weights = self.Softmax(self.masked(self.Mul(self.MatMul(q, k), 0.35), layer))
        return self.Reshape(self.Transpose(self.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])

    def states(self, between=lambda net, x: x, layers=2):
        x = self.norm(self.words)
        for layer in range(layers):
            x = self.norm(self.Add(x, self.attention(x, layer)))
            x = x if layer else between(self, x)
        return x

    def mean(self, x):
        sums = self.ReduceSum(self.Mul(x, self.column), [1])
        return self.Div(sums, self.Max(self.ReduceSum(self.column, [1]), 1e-9))


class Crossed(Encoder):
    """Padded queries see no key, and a table of distances adds to the scores."""

    def masked(self, scores, layer):
        places = self.Range(0, self.Gather(self.Shape("ids"), 1), 1)
        distances = self.Abs(self.Sub(self.Unsqueeze(places, [1]), places))
        bias = self.Transpose(self.Gather(normal(99, HEADS), distances), perm=[2, 0, 1])
        both = self.Mul(*(self.Unsqueeze(self.flags, [1, axis]) for axis in (2, 3)))
        return self.Where(self.Cast(both, to=9), self.Add(scores, bias), LOWEST)


class TwoMasks(Encoder):
    """The second layer hides the word 1, and not the padding."""

    def masked(self, scores, layer):
        others = self.Where(self.Unsqueeze(self.Equal("ids", 1), [1, 2]), LOWEST, 0.0)
        return self.Add(scores, others) if layer else super().masked(scores, layer)


class Fused(Encoder):
    """ONNX Runtime's operator, with the count of each text's flags as its mask."""

    def attention(self, x, layer):
        lengths = self.ReduceSum(self.Cast("mask", to=6), [1], keepdims=0)
        weights = normal(WIDTH, 3 * WIDTH, seed=layer) / 4, normal(3 * WIDTH) / 4
        return self.Attention(x, *weights, lengths, num_heads=HEADS, domain="com.microsoft")


class Standard(Encoder):
    def attention(self, x, layer):
        self.opset, flags = 24, self.Unsqueeze(self.Cast("mask", to=9), [1, 2])
        mask = self.Expand(flags, self.Gather(self.Shape(x), [0, 0, 1, 1]))
        heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
        return self.Attention(*map(self.linear, [x] * 3), self.Slice(mask, [0], [1], [1]), **heads)


def feeds(mask_type=np.int64, shape=(4, 37), odd=True):
    """Right and left padding, none, holes, a text with no token, and other values than 0 and 1."""
    random, (texts, length) = np.random.default_rng(0), shape
    right = np.arange(length) < random.integers(2, length - 3, (texts, 1))
    masks = [right, right[:, ::-1], np.ones(shape), right & (random.random(shape) < 0.7)]
    masks.append(right * (np.arange(texts) > 0)[:, None])
    masks += [right * np.where(random.random(shape) < 0.1, x, 1) for x in (2, 0.5)] * odd
    for mask in masks:
        yield {
            "ids": random.integers(1, WORDS, shape) * (mask != 0),
            "mask": mask.astype(mask_type),
        }


def agrees(net, *outputs, given=None, zeroed=(), **options):
    """Compares with ONNX Runtime, and returns what `explain` says."""
    session = load(model := net.model(*outputs), **options)
    for feed in given or feeds():
        expected = onnxruntime_result(model, feed)
        for index in zeroed:
            expected[index] = np.where(feed["mask"][..., None], expected[index], np.float32(0))
        assert_close(run(session, **feed), expected, 2e-4, floor=0.1)
    return " ".join(session.explain().notes)


def first(n, x):
    return n.Tanh(n.linear(n.Gather(x, 0, axis=1)))


def greatest(n, x):
    return n.ReduceMax(n.Where(n.Equal(n.column, 0.0), -1e9, x), [1])


def first_real(n, x):
    places = n.Unsqueeze(n.ArgMax(n.flags, axis=1), [2])
    return n.GatherElements(x, n.Expand(places, [1, 1, WIDTH]), axis=1)


def weighted(n, x):
    return n.MatMul(n.Unsqueeze(n.flags, [1]), x)


@pytest.mark.parametrize(
    ("kind", "head", "fill", "mask_type"),
    [
        (Encoder, Encoder.mean, LOWEST, np.int64),
        (Encoder, first, -10000.0, np.float32),
        (Encoder, greatest, -np.inf, np.bool_),
        (Standard, weighted, LOWEST, np.int32),
        (Crossed, first, LOWEST, np.int64),
        (TwoMasks, first_real, LOWEST, np.int64),
        (Fused, Encoder.mean, None, np.int32),
    ],
)
def test_a_head_that_hides_padding_spares_its_work(kind, head, fill, mask_type, compiles):
    net = kind(fill, mask_type)
    given = [*feeds(mask_type, odd=kind is not Fused), *feeds(mask_type, (1, 9), odd=False)]
    assert PACKED in agrees(net, head(net, net.states()), given=given)
    assert len(compiles) <= 1


@pytest.mark.parametrize("shape", [(1, WIDTH), (HEADS, WIDTH)])
def test_fixed_sizes_that_equal_others_are_told_apart(shape):
    net = Encoder(shape=shape)
    assert PACKED in agrees(net, net.mean(net.states()), given=feeds(shape=shape))


def test_further_layers_need_no_further_memory():
    def cells(layers):
        net = Encoder()
        session = load(net.model(net.mean(net.states(layers=layers))))
        return sum(x.is_cell for x in state_of(session).variants.latest.plan.externals)

    assert cells(3) == cells(5)


def test_only_the_spans_are_computed():
    net = Encoder()
    session = load(net.model(net.mean(net.states())))
    mask = np.zeros((3, 40), np.int64)
    mask[0, :5] = mask[1, 30:] = mask[2, [7, 12]] = 1
    details = [x.task.detail for x in profile(session, {"ids": mask, "mask": mask}, [0]).timings]
    assert sum(f"{5 + 10 + 6}×{WIDTH}" in x for x in details) >= 4
    assert sum(x.startswith(f"1×{HEADS}×6×6 scores") for x in details) == 2


@pytest.mark.parametrize(("fill", "shape"), [(LOWEST, (3, 128)), (-10000.0, ("b", "s"))])
def test_padded_positions_of_an_output_keep_their_numbers(fill, shape):
    net = Encoder(fill, shape=shape)
    notes = agrees(net, net.states(), given=feeds(shape=(3, 128)))
    assert KEYS_ONLY in notes and "With skip_padding" in notes


def test_the_option_makes_zeros_of_them(cpu_and_gpu):
    net = Encoder()
    states, given = net.states(), feeds(shape=(3, 90), odd=False)
    notes = agrees(
        net, states, first(net, states), given=given, zeroed=[0], skip_padding=True, providers=None
    )
    assert (PACKED if cpu_and_gpu == "cpu" else KEYS_ONLY) in notes


def along_positions(n, x, step):
    return n.Transpose(step(n.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


MIXERS = {
    "Conv": lambda n, x: along_positions(
        n, x, lambda y: n.Conv(y, normal(WIDTH, WIDTH, 3) / 8, pads=[1, 1])
    ),
    "MaxPool": lambda n, x: along_positions(
        n, x, lambda y: n.MaxPool(y, kernel_shape=[3], pads=[1, 1])
    ),
    "ReduceMean": lambda n, x: n.Add(x, n.ReduceMean(x, [1])),
    "CumSum": lambda n, x: n.CumSum(x, 1, reverse=1),
}


@pytest.mark.parametrize("operator", MIXERS)
def test_positions_that_meet_outside_attention_are_all_computed(operator):
    net = Encoder()
    states = net.states(MIXERS[operator])
    notes = agrees(net, states, given=feeds(odd=False), zeroed=[0], skip_padding=True)
    assert f"({operator}) reads padded positions" in notes and "skip_padding" not in notes


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_padding_word_that_is_not_finite_shows(value):
    words = normal(WORDS, WIDTH)
    words[0, 3] = value
    net = Encoder(words=words)
    assert "may not be finite" in agrees(net, first(net, net.states()))


def test_fed_values_that_are_not_finite_show():
    net = Encoder()
    net.words = net.Add(net.words, net.input("x", ["b", "s", WIDTH]))
    given = [feed | {"x": normal(4, 37, WIDTH)} for feed in list(feeds())[:2]]
    given[0]["x"][1, -1, 0] = np.nan
    assert PACKED in agrees(net, net.mean(net.states()), given=given)


@pytest.mark.parametrize(
    ("queries", "both", "reason"),
    [(30000, 1.0, "a run's scores were large"), (0.01, 2000.0, "may outweigh its mask")],
)
def test_scores_that_outweigh_a_finite_mask_show(queries, both, reason):
    net = Encoder(-10000.0, gain=queries)
    model = net.model(net.mean(net.attention(net.Mul(net.norm(net.words), both), 0)))
    session, feed = load(model), next(feeds())
    other = feed | {"ids": np.where(feed["mask"], feed["ids"], 5)}
    expected, changed = (onnxruntime_result(model, x)[0] for x in (feed, other))
    assert abs(run(session, **feed)[0] - expected).max() < abs(changed - expected).max() / 10
    assert reason in session.explain().notes[0]


class Quantized(Encoder):
    def linear(self, x, gain=1.0):
        weights = (normal(WIDTH, WIDTH, seed=next(self.seeds)) * 16).astype(np.int8)
        codes, scale, zero = self.DynamicQuantizeLinear(x, outputs=3)
        sums = self.Cast(self.MatMulInteger(codes, weights, zero), to=1)
        return self.Mul(sums, self.Mul(scale, 1 / 64))


def test_a_dynamic_scale_sees_the_padding_unless_the_option_is_set():
    net = Quantized()
    model = net.model(net.mean(net.states()))
    assert "the scale of node" in load(model).explain().notes[0]
    mask = np.int64([[1] * 6 + [0] * 9])
    feed = {"ids": np.arange(15)[None] * mask + 1, "mask": mask}
    alone = onnxruntime_result(model, {name: x[:, :6] for name, x in feed.items()})
    assert_close(run(load(model, skip_padding=True), **feed), alone, 1e-3, floor=0.1)


def test_the_option_is_pickled_saved_and_cached_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path))
    net, feed = Encoder(), next(feeds())
    model, padded = net.model(net.states()), feed["mask"] == 0
    (session := load(model, skip_padding=True)).save(tmp_path / "saved")
    for same in (session, pickle.loads(pickle.dumps(session)), onnxjit.load(tmp_path / "saved")):
        assert same.get_session_options().skip_padding and not run(same, **feed)[0][padded].any()
    assert run(load(model), **feed)[0][padded].all()
    with pytest.raises(InvalidArgument, match="skip_padding must be True or False"):
        load(model, skip_padding="no")


@pytest.mark.parametrize("precision", ["float32", "half"])
def test_explain_says_when_half_would_change_the_products(precision):
    net = Net()
    net.MatMul(net.input("x", [256, 256]), normal(256, 256))
    now, then = (load(net.model(), precision=x).explain() for x in (precision, "half"))
    assert ('"half"' in str(now)) == (now.tasks[0].engine != then.tasks[0].engine)
