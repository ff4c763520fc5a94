"""Attention over a paged cache is right, and has the same bits however a text is cut into steps."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import helper
from support import error, fenced, load, normal, waiting_session, without_features

import onnxjit
from onnxjit.compiler.graph.paged import PagedAttention
from onnxjit.plan.paging import PAGE, TILE, cache_lines
from onnxjit.plan.records import State
from onnxjit.runtime.run import Run

LENGTH, PAGES = 600, 10


class Layer:
    def __init__(self, heads, shared, sizes, dtype, sinks=False, window=0, softcap=0.0, threads=2):
        self.op = PagedAttention(0.3, sizes[1], window, softcap)
        forms = (heads, sizes[0]), (shared, sizes[0]), (shared, sizes[1])
        self.qkv = [normal(LENGTH, *form, seed=n) for n, form in enumerate(forms)]
        self.sinks = normal(heads) if sinks else np.full(heads, -np.inf, np.float32)
        # What another sequence has left in a page may be anything.
        self.cache = fenced(np.full((3 * PAGES, shared, cache_lines(*sizes), PAGE), np.nan, dtype))
        feed = self._feed([(0, 1, range(PAGES))])
        # Only a rotary embedding would read the positions, so the pages stand in for them.
        names = ["q", "k", "v", "cache", "tiles", "pages", "pages", "", "", "sinks"]
        form = {"num_heads": heads, "kv_num_heads": shared, "value_size": sizes[1], "scale": 0.3}
        form |= {"local_window_size": window or -1, "softcap": softcap, "domain": "onnxjit"}
        opens = {"cache": [], "sinks": [], "tiles": [0], "pages": [0, 1]}
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None if axis in opens.get(name, [1]) else n for axis, n in enumerate(x.shape)],
            )
            for name, x in feed.items()
        ]
        node = helper.make_node("PagedAttention", names, ["y"], **form)
        graph = helper.make_graph([node], "", inputs, [helper.make_empty_tensor_value_info("y")])
        self.model, self.threads = helper.make_model(graph), threads

    def open(self):
        options = onnxjit.SessionOptions(strict=True, intra_op_num_threads=self.threads)
        self.variants = waiting_session(self.model, options)
        return self

    def _feed(self, parts):
        rows, tiles = [], []
        for number, (start, end, _) in enumerate(parts):
            for first in range(start, end, TILE):
                tiles.append([len(rows) + first - start, min(TILE, end - first), first, number])
            rows += range(start, end)
        q, k, v = (x[rows].reshape(1, len(rows), -1) for x in self.qkv)
        width = max(-(-end // PAGE) for _, end, _ in parts)
        pages = np.array([pages[:width] for *_, pages in parts], np.int64)
        tables = {"tiles": np.array(tiles, np.int64), "pages": pages, "sinks": self.sinks}
        return {"q": q, "k": k, "v": v, "cache": self.cache, **tables}

    def run(self, *parts, **instead):
        feed = {
            n: x if n == "cache" else fenced(x) for n, x in (self._feed(parts) | instead).items()
        }
        return self.variants.run(Run(feed, shared=(State("cache", ""),)))[0]["y"][0]

    def meaning(self):
        feed, (q, k, v) = self._feed([(0, LENGTH, range(PAGES))]), self.qkv
        tables = self.cache.copy(), feed["tiles"], feed["pages"], self.sinks
        return self.op.compute(None, q, *tables, k, v).reshape(LENGTH, -1)


@pytest.mark.parametrize(
    ("form", "more", "lacks"),
    [
        ((6, 2, (64, 64), np.float32), {}, ""),
        ((7, 1, (24, 40), np.float16), {"sinks": True, "window": 100, "softcap": 4.0}, ""),
        ((2, 2, (10, 6), bfloat16), {"window": 1, "threads": 3}, "avx512"),
    ],
)
def test_any_cut_gives_the_same_bits(form, more, lacks, monkeypatch):
    without_features(monkeypatch, lacks)
    layer, random = Layer(*form, **more).open(), np.random.default_rng(0)
    first, second, third = random.permutation(3 * PAGES).reshape(3, PAGES)
    whole = layer.run((0, LENGTH, first))
    assert error(whole, layer.meaning()) < 2e-6
    ends = [0, *sorted(random.choice(range(1, LENGTH - 1), 39, replace=False)), LENGTH - 1, LENGTH]
    for step, (start, end) in enumerate(itertools.pairwise(ends)):
        found = layer.run((step, step + 1, third), (start, end, second))
        assert np.array_equal(found, whole[[step, *range(start, end)]])
    assert len(layer.variants.loaded) == 1


def test_no_table_leads_outside_of_an_operand():
    layer, random = Layer(6, 2, (64, 64), np.float32).open(), np.random.default_rng(0)
    whole, numbers = layer.run((0, 90, range(PAGES))), [-(2**63), -1, 0, 1, 31, 700, 2**63 - 1]
    for count in (1, 2, 5) * 30:
        tiles, pages = random.choice(numbers, (count, 4)), random.choice(numbers, (count % 4, 6))
        assert layer.run((0, 3, range(PAGES)), tiles=tiles, pages=pages).shape == whole[:3].shape
    assert np.array_equal(layer.run((0, 90, range(PAGES))), whole)


def test_a_session_cannot_have_its_input_overwritten():
    layer = Layer(2, 2, (16, 16), np.float32)
    with pytest.raises(onnxjit.Error, match="only Generator can give it a cache"):
        load(layer.model)
