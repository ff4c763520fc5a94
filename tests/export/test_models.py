"""Exported plans give the bits of Python's sessions, with their shapes still open."""

import decoder_folders
import numpy as np
import pytest
from c_client import Status
from support import Net, assert_close, load, normal, onnxruntime_result

pytestmark = pytest.mark.xdist_group("export_models")


def network():
    net = Net()
    x = net.Conv(net.input("x", ["n", 8, "h", "w"]), normal(64, 8, 3, 3), pads=[1] * 4)
    x = net.Flatten(net.GlobalAveragePool(net.Conv(net.Relu(x), normal(96, 64, 3, 3) / 24)))
    net.Softmax(net.MatMul(x, normal(96, 130) / 99))
    return net.model()


def detector():
    net = Net()
    x = net.input("x", ["n"])
    kept = net.Gather(x, net.Squeeze(net.NonZero(net.Greater(x, 0.0)), [0]))
    return net.model(kept, net.ReduceMax(kept), net.Softmax(kept))


def voice():
    """The rate picks a branch, and the branches give different ranks."""
    net, wide, narrow = Net(), Net(prefix="w"), Net(prefix="n")
    x, rate = net.input("x", [None, None]), net.input("rate", [], np.int64)
    branches = wide.body(wide.ReduceSum(x, [1], keepdims=0)), narrow.body(narrow.Neg(x))
    net.If(net.Equal(rate, 16000), then_branch=branches[0], else_branch=branches[1])
    net.Relu(net.graph.node[-1].output[0])
    return net.model()


def by_axes():
    net = Net()
    net.ReduceSum(net.input("x", ["n", "m"]), net.input("axes", [1], np.int64))
    return net.model()


def borrowed():
    net = Net()
    x = net.input("x", ["n"])
    twice = net.Neg(x)
    outputs = x, net.Identity(np.float32([1, 2])), twice, net.Identity(twice), net.Shape(x)
    return net.model(*outputs)


def resized():
    net = Net()
    x = net.input("x", ["n"])
    size = net.Pow(net.Cast(net.Shape(x), to=1), 0.5)
    net.Slice(x, [0], net.Cast(net.Floor(size), to=7))
    return net.model()


def noise():
    net = Net()
    net.RandomNormalLike(net.input("x", ["n"]))
    return net.model()


def trees():
    net = Net()
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [1, 0, 0], "values": [0.0] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0]}
    nodes |= {"falsenodeids": [2, 0, 0]}
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [-1.0, 5.0]}
    fields = {f"nodes_{k}": x for k, x in nodes.items()} | {
        f"target_{k}": x for k, x in votes.items()
    }
    net.TreeEnsembleRegressor(net.input("x", ["n", 2]), domain="ai.onnx.ml", n_targets=1, **fields)
    return net.model()


def cache():
    net = Net(opset=24)
    past, new = net.input("past", [1, 2, "room", 4]), net.input("new", [1, 2, "count", 4])
    present = net.TensorScatter(past, new, net.input("at", [1], np.int64), name="present")
    return net.model(present, net.ReduceSum(present, name="total"))


def growing():
    net, body = Net(), Net(prefix="b")
    body.input("i", [], np.int64), body.input("go", [], np.bool_), body.input("v", ["k"])
    longer = body.Concat("v", body.Mul(body.ReduceMax("v"), 1.001), axis=0)
    loop = {"body": body.body("go", longer, body.ReduceSum(longer)), "outputs": 2}
    return net.model(
        *net.Loop(net.input("rounds", [], np.int64), "", net.input("x", ["n"]), **loop)
    )


def first_step():
    """As in a merged decoder, the encoder's cache is empty until the first step has made it."""
    net, made, kept = Net(), Net(prefix="m"), Net(prefix="k")
    hidden, past = net.input("hidden", ["b", "source", 4]), net.input("past", ["b", "source", 4])
    branches = {
        "then_branch": kept.body(kept.Neg(past)),
        "else_branch": made.body(made.Abs(hidden)),
    }
    net.If(net.input("use_cache", [1], np.bool_), **branches)
    return net.model()


MODELS = {
    x.__name__: x
    for x in (detector, voice, by_axes, borrowed, resized, noise, trees, cache, growing, first_step)
}
FEEDS = {
    "first_step": [
        {"hidden": normal(2, 9, 4), "past": normal(2, n, 4), "use_cache": np.array([n == 9])}
        for n in (0, 1, 9)
    ],
    "detector": [{"x": normal(9)}, {"x": -abs(normal(4))}, {"x": normal(70)}],
    "voice": [{"x": normal(2, 512), "rate": np.array(x)} for x in (16000, 8000, [16000])],
    "by_axes": [{"x": normal(3, 5), "axes": np.array([x])} for x in (1, 0)],
    "borrowed": [{"x": normal(5)}],
    "resized": [{"x": normal(n)} for n in (17, 100)],
    "trees": [{"x": normal(n, 2)} for n in (1, 99)],
    "growing": [{"x": normal(3), "rounds": np.array(n)} for n in (4, 3000, 1)],
}


@pytest.fixture(scope="module")
def library(exported, tmp_path_factory):
    np.savez(path := tmp_path_factory.mktemp("feeds") / "feed.npz", axes=[0], x=normal(2, 2))
    models = {name: make() for name, make in MODELS.items() if name != "by_axes"}
    return exported(
        tmp_path_factory.mktemp("models"), models | {"by_axes": by_axes()}, "--feed", path
    )


@pytest.mark.parametrize("name", FEEDS)
def test_sizes_from_data_branches_loops_and_trees(name, library):
    with library.session(name) as session:
        for feed in FEEDS[name]:
            assert_close(session.run(feed), onnxruntime_result(MODELS[name](), feed), 1e-4, floor=1)


def test_a_value_that_was_not_compiled_in_is_named(library):
    with library.session("by_axes") as session, pytest.raises(Status) as caught:
        session.run({"x": normal(3, 5), "axes": np.array([-1])})
    assert "assume that 'axes' is [0], or 'axes' is [1]" in str(caught.value)
    assert "'axes' is [0]" in library.plans("by_axes")[0]


def test_each_run_and_each_session_draws_other_numbers(library):
    with library.session("noise") as one, library.session("noise") as other:
        drawn = [x.run({"x": normal(4000)})[0] for x in (one, one, other)]
    assert len({x.tobytes() for x in drawn}) == 3 and abs(np.std(drawn) - 1) < 0.05


def test_a_cache_is_updated_in_place(library):
    past, expected = np.zeros((1, 2, 9, 4), np.float32), np.zeros((1, 2, 9, 4), np.float32)
    assert any("in place" in x for plan in library.plans("cache") for x in plan)
    with library.session("cache") as session:
        for at, count in ((0, 3), (3, 1), (4, 2)):
            feed = {"past": past, "new": normal(1, 2, count, 4), "at": np.array([at])}
            before = past.copy()
            expected[:, :, at : at + count] = feed["new"]
            assert_close(session.run(feed)[:1], [expected], 0)
            assert_close([past], [before], 0)
            total = session.run(feed, into={"present:0": past})[1]
            assert_close([past, total], [expected, expected.sum(keepdims=True)], floor=1)


def test_the_default_target_gives_the_bits_of_python(exported, tmp_path):
    library, own = exported(tmp_path, {"network": network()}, level=None), load(network())
    with library.session("network") as session:
        for shape in ((1, 8, 30, 30), (5, 8, 9, 17)):
            assert_close(session.run(feed := {"x": normal(*shape)}), own.run(None, feed), 0)


def test_a_decoder_reads_a_prompt_and_goes_on(exported, tmp_path):
    decoder_folders.seeded_decoder(tmp_path)
    library, tokens = exported(tmp_path, {"model": None}), decoder_folders.PROMPT[:12]
    with library.session("model") as session:
        pasts = [name for name in session.names("Input") if name.startswith("past")]
        caches = {name: np.zeros((1, 2, 40, 16), np.float32) for name in pasts}
        into, rows = {x.replace("past_key_values", "present"): y for x, y in caches.items()}, []
        for start, end in ((0, 9), (9, 10), (10, 12)):
            known = {"input_ids": [tokens[start:end]], "attention_mask": [[1] * end]}
            known |= {"position_ids": [list(range(start, end))]}
            feed = {name: np.array(known[name]) for name in session.names("Input") if name in known}
            rows += list(session.run(feed | caches, into=into)[0][0])
    assert_close([np.array(rows)], [decoder_folders.reference(tmp_path, tokens)], 1e-3)
