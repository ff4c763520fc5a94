"""Convolutions and recurrences in slots are right, and have the same bits however a text is cut."""

import itertools

import numpy as np
import pytest
from support import Net, error, fenced, normal, waiting_session, without_features

import onnxjit
from onnxjit.compiler.graph.slotted import CausalConv, Recurrence
from onnxjit.plan.paging import recurrent_shape
from onnxjit.plan.records import State
from onnxjit.runtime.run import Run

LENGTH, SLOTS = 30, 6


class Layer:
    """`tokens` are the node's operands as `[token, ...]`, and `meant` those of its primitive."""

    def __init__(self, operator, how, slot, tokens, constants, op, meant):
        self.tokens, self.op, self.meant = tokens, op, meant
        self.pool = fenced(np.full((SLOTS, *slot), np.nan, np.float32))
        self.pool[0] = 0
        net = Net()
        names = [net.input("pool", self.pool.shape), net.input("parts", [None, 3], np.int64)]
        names.append(net.input("saves", [1, "t"], np.int64))
        names += [net.input(name, [1, "t", x[0].size]) for name, x in tokens.items()]
        getattr(net, operator)(*names, *constants, domain="onnxjit", **how)
        self.variants = waiting_session(net.model(), onnxjit.SessionOptions(strict=True))

    def run(self, rows, parts, saves):
        feed = {name: x[rows].reshape(1, len(rows), -1) for name, x in self.tokens.items()}
        feed |= {"parts": np.array(parts, np.int64), "saves": np.array([saves], np.int64)}
        feed = {name: fenced(x) for name, x in feed.items()} | {"pool": self.pool}
        (y,) = self.variants.run(Run(feed, shared=(State("pool", ""),)))[0].values()
        return y[0]


def conv(channels, taps, dilation):
    x, weights = normal(LENGTH, channels), normal(taps, channels, seed=1)
    how, slot = {"channels_last": 1, "dilation": dilation}, ((taps - 1) * dilation, channels)
    given = {"x": x}, [weights.T[:, None].copy()]
    return Layer("CausalConvWithState", how, slot, *given, CausalConv(dilation), [x, weights])


def recurrence(rule, queries, keys, heads, size, width, decays=1):
    q, k = normal(LENGTH, queries, size), normal(LENGTH, keys, size, seed=1) / 4
    v, decay = normal(LENGTH, heads, width, seed=2), -abs(normal(LENGTH, heads, decays, seed=3))
    beta, op = abs(normal(LENGTH, heads, 1, seed=4)) / 2, Recurrence("gat" in rule, "delta" in rule)
    how = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule, "scale": 1.0}
    meant = [v, q, k, *[np.exp(decay)] * op.decays, *[beta] * op.corrects]
    tokens = {"q": q, "k": k, "v": v, "decay": decay, "beta": beta}
    return Layer("LinearAttention", how, recurrent_shape(heads, size, width), tokens, [], op, meant)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (conv, (531, 3, 2)),
        (conv, (16, 1, 1)),
        (recurrence, ("gated_delta", 2, 2, 4, 16, 64)),
        (recurrence, ("gated_delta", 4, 1, 2, 5, 43, 5)),
        (recurrence, ("gated", 2, 2, 2, 8, 3)),
        (recurrence, ("delta", 1, 1, 1, 1, 32)),
    ],
)
def test_any_cut_gives_the_same_bits_and_no_table_leads_outside(kind, form, monkeypatch):
    without_features(monkeypatch, "avx" if form[0] == "gated" else "")
    layer, tables = kind(*form), (np.array([[0, LENGTH, 0]]), np.arange(LENGTH) // (LENGTH - 1) * 5)
    pool, (first, *others) = layer.pool.copy(), layer.meant
    expected = layer.op.compute(None, first, pool, *tables, *others).reshape(LENGTH, -1)
    assert error(whole := layer.run(range(LENGTH), *tables), expected) < 2e-6
    np.testing.assert_allclose(layer.pool[5], pool[5], atol=1e-5)
    # Each part runs one token too far, and the next starts from the state before that one.
    for step, (start, end) in enumerate(itertools.pairwise([0, 1, 2, 5, 6, 20, LENGTH - 1])):
        rows, source = [0, *range(start, end + 1)], step and 1 + step % 2
        saves = [4, *[0] * (end - start - 1), 2 - step % 2, 3]
        found = layer.run(rows, [(0, 1, 0), (1, len(rows) - 1, source)], saves)
        assert np.array_equal(found, whole[rows])
    assert np.array_equal(layer.pool[3], layer.pool[5])
    random, numbers = np.random.default_rng(0), [-(2**63), -1, 0, 1, 2, 700, 2**63 - 1]
    for _ in range(50):
        layer.run(range(3), random.choice(numbers, (2, 3)), random.choice(numbers, 3))
    assert not layer.pool[0].any()
    assert len(layer.variants.loaded) == 1
