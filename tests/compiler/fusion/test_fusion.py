"""What becomes one kernel, and what becomes none."""

import numpy as np
import onnx
import pytest
from support import Net, assert_close, check, engines, load, normal, run, unfused_result

from onnxjit.api.state import state_of
from onnxjit.compiler.fusion import fuse, terms, views
from onnxjit.compiler.language import elements
from onnxjit.compiler.problems import Access, Buffer
from onnxjit.plan import dims
from onnxjit.tools.profile import profile


def spelled_out_layer_norm(net, x, width):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, deviation), normal(width)), normal(width, seed=1))


def test_a_spelled_out_layer_norm_is_one_kernel():
    net = Net()
    spelled_out_layer_norm(net, net.input("x", ["b", "t", 40]), 40)
    assert engines(check(net.model(), {"x": normal(2, 5, 40)})) == ["rows"]


def test_reductions_of_one_input_join_when_their_results_meet():
    net = Net()
    x = net.input("x", ["n", 33])
    low, high = net.ReduceMin(x, [1]), net.ReduceMax(x, [1])
    net.Div(net.Sub(x, low), net.Sub(high, low))
    assert engines(check(net.model(), {"x": normal(4, 33)})) == ["rows"]


def test_a_residual_block_is_its_convolutions_and_one_change_of_layout():
    net, ones = Net(), np.ones(16, np.float32)
    x = net.Relu(net.input("x", ["n", 16, "h", "w"]))
    y = net.Conv(net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), normal(16, 16, 3, 3))
    y = net.Relu(net.BatchNormalization(y, normal(16), normal(16), normal(16), ones, name="norm"))
    y = net.HardSwish(net.Conv(y, normal(16, 1, 3, 3), group=16, pads=[1] * 4))
    net.GlobalAveragePool(net.Relu(net.Add(net.Conv(y, normal(16, 16, 1, 1)), x)))
    session = check(net.model(), {"x": normal(2, 16, 9, 11)})
    assert engines(session) == ["map", "winograd", "chain", "rows"]
    assert "norm" in session.explain().tasks[1].nodes


def test_a_feature_pyramid_stays_channels_last():
    net = Net()
    fine = net.Conv(net.input("x", [1, 16, 8, 6]), normal(16, 16, 1, 1))
    coarse = net.Conv(fine, normal(16, 16, 3, 3), strides=[2, 2], pads=[1] * 4)
    larger = net.Resize(coarse, "", np.float32([1, 1, 2, 2]))
    y = net.Conv(net.Concat(larger, fine, axis=1), normal(16, 32, 1, 1))
    net.Div(net.Mul(y, net.Clip(net.Add(y, 3.0), 0.0, 6.0)), 6.0)
    tasks = check(net.model(), {"x": normal(1, 16, 8, 6)}).explain().tasks
    assert not any("a copy" in task.detail for task in tasks[1:])


@pytest.mark.parametrize("order", ["nearest", "fine cubic", "linear fine pooled fine nearest"])
def test_a_coarse_image_is_multiplied_before_it_is_enlarged(order):
    net, scales = Net(), np.float32([1, 1, 2, 3])
    coarse, fine = net.input("coarse", [2, 32, 3, 4]), net.input("fine", [2, 5, 6, 12])
    images = {x: net.Resize(coarse, "", scales, mode=x) for x in ("nearest", "linear", "cubic")}
    images |= {
        "fine": fine,
        "pooled": net.Resize(net.GlobalMaxPool(coarse), "", "", [2, 32, 6, 12]),
    }
    weights = normal(7, sum(5 if x == "fine" else 32 for x in order.split()), 1, 1)
    net.Relu(net.Conv(net.Concat(*map(images.get, order.split()), axis=1), weights, normal(7)))
    session = check(net.model(), {"coarse": normal(2, 32, 3, 4), "fine": normal(2, 5, 6, 12)})
    depths = {
        task.detail.split("×")[1] for task in session.explain().tasks if "tile" in task.detail
    }
    assert depths <= {"32", "5", "10"} and "24×32×7" in str(session.explain())


def test_a_tensor_that_is_split_and_joined_again_is_not_copied():
    net, w = Net(), normal(16, 16, 1, 1) / 4
    x = net.Relu(net.Conv(net.input("x", ["n", 8, 5, 6]), normal(48, 8, 1, 1)))
    a, b, c = net.Split(x, [16] * 3, axis=1, outputs=3)
    net.Conv(net.Concat(a, b, c, net.Conv(c, w), axis=1), normal(16, 64, 1, 1))
    net.Concat(c, a, b, a, axis=1)
    tasks = check(net.model(), {"x": normal(2, 8, 5, 6)}).explain().tasks
    assert sum("already in memory" in task.detail for task in tasks) == 3


def test_enlarged_images_are_joined_channels_last():
    net = Net()
    x = net.Conv(net.input("x", [1, 16, 5, 6]), normal(24, 16, 1, 1))
    parts = (net.Resize(y, "", np.float32([1, 1, 2, 2])) for y in (x, net.Relu(x)))
    net.Conv(net.Concat(*parts, axis=1), normal(32, 48, 3, 3))
    tasks = check(net.model(), {"x": normal(1, 16, 5, 6)}, floor=20).explain().tasks
    assert not any("into the layout" in task.detail for task in tasks[1:])


@pytest.mark.parametrize("batch", ["n", 2])
def test_a_roll_and_a_cut_into_windows_are_one_copy(batch, cpu_and_gpu):
    net = Net()
    y = net.input("x", [batch, 6, 4, 16])
    for axis, shift in ((1, 2), (2, 1)):
        parts = (net.Slice(y, [start], [end], [axis]) for start, end in ((shift, 9), (0, shift)))
        y = net.Concat(*parts, axis=axis)
    y = net.Transpose(net.Reshape(y, [0, 2, 3, 2, 2, 16]), perm=[0, 1, 3, 2, 4, 5])
    net.Reshape(y, [-1, 6, 16])
    assert engines(check(net.model(), {"x": normal(2, 6, 4, 16)})) == ["map"]


def test_an_image_is_cut_into_patches_by_one_copy():
    net = Net()
    y = net.Conv(net.input("x", ["n", 1, 8, 12]), normal(24, 1, 1, 1))
    y = net.Transpose(net.Reshape(y, [-1, 2, 6, 2]), perm=[0, 2, 1, 3])
    y = net.Transpose(net.Reshape(y, [-1, 24, 24, 4]), perm=[0, 3, 2, 1])
    net.MatMul(net.Reshape(y, [-1, 24, 24]), normal(24, 8))
    assert len(engines(check(net.model(), {"x": normal(2, 1, 8, 12)}))) <= 3


def test_scores_are_scaled_by_a_product_before_their_softmax(monkeypatch):
    divided, divide = [], elements.OPERATIONS["div"]
    monkeypatch.setitem(elements.OPERATIONS, "div", lambda a, b: divided.append(b) or divide(a, b))
    net = Net()
    net.Softmax(net.Add(net.Div(net.input("x", ["n", 37]), 6.0), normal(37)))
    check(net.model(), {"x": normal(3, 37) * 20})
    assert divided and not any(x.op == "const" for x in divided)


def test_a_bias_of_several_layers_is_transposed_once():
    net = Net()
    x, at = net.input("x", ["n", 4, 40, 8]), net.input("at", [40, 40], np.int64)
    bias = net.Transpose(net.Gather(normal(9, 4), at), perm=[2, 0, 1])
    for _ in range(2):
        scores = net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2])), bias)
        x = net.MatMul(net.Softmax(scores), x)
    feed = {"x": normal(2, 4, 40, 8) / 2, "at": np.arange(1600).reshape(40, 40) % 9}
    details = [task.detail for task in check(net.model(), feed, floor=0.1).explain().tasks]
    assert sum(x.startswith("1×4×40×40; a copy") for x in details) == 1


def test_relative_positions_are_gathered_before_attention():
    """As in DeBERTa, by each query for its keys and by each key for its queries."""
    net = Net()
    x, at = net.input("x", [4, 96, 8]), net.input("at", [1, 96, 96], np.int64)
    at, turn = net.Expand(at, [4, 96, 96]), {"perm": [0, 2, 1]}
    by_query, by_key = (net.GatherElements(net.input(n, [4, 96, 20]), at, axis=2) for n in "qk")
    bias = net.Add(by_query, net.Transpose(by_key, **turn))
    net.MatMul(net.Softmax(net.Add(net.MatMul(x, net.Transpose(x, **turn)), bias)), x)
    feed = {"x": normal(4, 96, 8) / 2, "q": normal(4, 96, 20), "k": normal(4, 96, 20, seed=1)}
    feed["at"] = (np.arange(96)[:, None] - np.arange(96)).clip(-10, 9)[None] + 10
    assert engines(check(net.model(), feed, floor=0.1)) == ["map", "map", "map", "attention"]


def test_the_parts_of_a_split_share_the_copy_of_a_reshape():
    net = Net()
    y = net.Reshape(net.MatMul(net.input("x", [2, 5, 8]), normal(8, 48)), [2, 5, 3, 2, 8])
    y = net.Reshape(net.Transpose(y, perm=[2, 0, 3, 1, 4]), [3, 4, 5, 8])
    parts = [net.MatMul(x, normal(8, 8)) for x in net.Split(y, [1] * 3, outputs=3)]
    assert engines(check(net.model(*parts), {"x": normal(2, 5, 8)})).count("map") == 1


def test_a_gather_by_a_batch_of_positions_keeps_its_rows_whole():
    """Exporters pick each text's mask in this way."""
    starts = Access(Buffer(np.dtype(np.int64), 4), 0, (1, 0, 0))
    assert views.axis_order((4, 1, 50), [starts]) == [0, 1, 2]


def test_evenly_spaced_indices_are_strides(monkeypatch, cpu_and_gpu):
    net, problems = Net(), []
    linearize = terms.linearize
    monkeypatch.setattr(terms, "linearize", lambda x: problems.append(linearize(x)) or problems[-1])
    x = net.input("x", ["n", "t"])
    net.Relu(net.Gather(x, net.Range(0, net.Squeeze(net.Shape(x, start=1)), 1), axis=1))
    check(net.model(), {"x": normal(3, 21)})
    assert problems and not any(x.op == "check" for one, _ in problems for x in one.steps)


@pytest.mark.parametrize("depth", [3, 15])
def test_a_shallow_operand_is_transposed_without_reading_past_it(depth):
    net = Net()
    net.MatMul(net.input("q", ["n", depth]), net.Transpose(net.input("k", ["t", depth])))
    check(net.model(), {"q": normal(9, depth), "k": normal(83, depth)}, floor=1)


def two_layers(first, is_read=False):
    """A projection of tokens, and a 1×1 convolution of the image that they make."""
    net = Net()
    hidden = net.Add(normal(96, seed=1), net.MatMul(net.input("x", ["n", 144, 24]), first))
    image = net.Reshape(net.Transpose(hidden, perm=[0, 2, 1]), [0, 96, 12, 12])
    y = net.Conv(image, normal(64, 96, 1, 1), normal(64))
    return net.model(y, *[hidden] * is_read)


def test_two_layers_with_only_a_bias_between_them_are_one():
    session = check(two_layers(normal(24, 96)), {"x": normal(2, 144, 24)})
    assert engines(session) == ["matmul"] and "×24×64" in str(session.explain())


@pytest.mark.parametrize("reason", ["whole numbers", "another reader", "fma"])
def test_two_layers_stay_apart(reason):
    first = np.rint(normal(24, 96) * 9) if reason == "whole numbers" else normal(24, 96)
    precision = "fma" if reason == "fma" else "float32"
    session = load(two_layers(first, reason == "another reader"), precision=precision)
    assert "×24×64" not in str(session.explain())


@pytest.mark.parametrize(("pads", "rows"), [(0, 32), (1, 162)])
def test_an_average_pool_moves_ahead_of_a_pointwise_layer(pads, rows):
    net = Net()
    y = net.Conv(net.input("x", [2, 24, 9, 9]), normal(40, 24, 1, 1), normal(40))
    net.AveragePool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[pads] * 4, count_include_pad=1)
    assert f"{rows}×24×40" in str(check(net.model(), {"x": normal(2, 24, 9, 9)}).explain())


def test_rows_that_are_gathered_many_times_are_multiplied_once(compiles):
    net = Net()
    edges = net.Gather(net.input("x", ["nodes", 128]), net.input("at", ["edges"], np.int64))
    net.Relu(net.MatMul(net.Mul(edges, normal(128)), weights := normal(128, 20)))
    session = net.session()
    for nodes, count in ((50, 3), (7, 7), (3, 50)):
        feed = {"x": normal(nodes, 128), "at": np.arange(count) * 5 % (2 * nodes) - nodes}
        expected = np.maximum(feed["x"][feed["at"]] * normal(128) @ weights, 0)
        assert_close(run(session, **feed), [expected], 1e-4, floor=1)
        with pytest.raises(Exception, match=r"gather0.*out of range"):
            run(session, x=feed["x"], at=np.append(feed["at"][1:], nodes))
    assert sum(x.flops for x in profile(session, feed, [0]).timings) == 2 * 3 * weights.size
    assert len(compiles) == 1


def test_a_transformer_layer_leaves_no_copy_and_no_shape_arithmetic():
    net = Net()
    x = net.input("x", ["b", "t", 48])
    leading = net.Shape(x, end=2)

    def heads(seed, order):
        y = net.Add(net.MatMul(x, normal(48, 48, seed=seed) / 7), normal(48, seed=seed))
        return net.Transpose(net.Reshape(y, net.Concat(leading, [3, -1], axis=0)), perm=order)

    scores = net.MatMul(net.Mul(heads(1, [0, 2, 1, 3]), 0.25), heads(2, [0, 2, 3, 1]))
    mixed = net.MatMul(net.Softmax(scores), heads(3, [0, 2, 1, 3]))
    joined = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), net.Shape(x))
    y = net.Add(net.Gelu(net.MatMul(joined, normal(48, 48) / 7)), x)
    spelled_out_layer_norm(net, y, 48)
    session = check(net.model(), {"x": normal(2, 9, 48)})
    assert engines(session) == ["matmul"] * 3 + ["attention", "matmul", "rows"]


def test_a_chain_stores_a_result_that_has_another_reader():
    net = Net()
    weights = net.Softmax(net.MatMul(net.input("q", [2, 5, 8]), net.input("k", [2, 8, 7])))
    model = net.model(net.MatMul(weights, net.input("v", [2, 7, 8])), weights)
    feed = {"q": normal(2, 5, 8), "k": normal(2, 8, 7), "v": normal(2, 7, 8)}
    assert engines(check(model, feed)) == ["attention"]


def test_producers_write_straight_into_a_concatenation():
    net = Net()
    x = net.input("x", [7, 12])
    net.Concat(net.Relu(net.MatMul(x, normal(12, 20))), net.Tanh(x), axis=1)
    assert sorted(engines(check(net.model(), {"x": normal(7, 12)}))) == ["map", "matmul"]


def test_constants_fold_and_a_size_is_a_kernel_argument():
    net = Net()
    x = net.input("x", ["n", "m"])
    size = net.Cast(net.Gather(net.Shape(x), 1), to=onnx.TensorProto.FLOAT)
    net.Add(
        net.Div(x, net.Sqrt(size)), net.Exp(net.ReduceSum(net.MatMul(normal(2, 3), normal(3, 2))))
    )
    assert engines(check(net.model(), {"x": normal(3, 5)})) == ["map"]


def test_explain_says_why_a_copy_remains():
    net = Net()
    flat = net.Reshape(net.Transpose(net.input("x", [4, 6])), [1, 24])
    net.MatMul(flat, normal(24, 3))
    tasks = check(net.model(), {"x": normal(4, 6)}).explain().tasks
    assert "strides cannot express the reshape" in tasks[0].detail


def test_a_very_long_chain_is_cut_into_a_few_kernels():
    net = Net()
    y = net.input("x", ["n"])
    for index in range(1500):
        y = net.Add(y, 0.5) if index % 2 else net.Neg(y)
    assert 1 < len(engines(check(net.model(), {"x": normal(37)}))) < 20


@pytest.mark.parametrize("token", [0, -1])
def test_rows_that_nothing_reads_are_not_computed(token):
    net = Net()
    x = net.input("x", ["b", "t", 16])
    q, k = (net.MatMul(x, normal(16, 16, seed=i) / 4, name=n) for i, n in enumerate("qk"))
    mixed = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), x)
    y = net.MatMul(net.LayerNormalization(net.Add(mixed, x), normal(16)), normal(16, 8), name="up")
    picked = net.Gather(y, token, axis=1)

    def flops(model):
        check(model, {"x": normal(3, 1, 16)})
        timings = profile(check(model, feed := {"x": normal(3, 9, 16)}), feed, [0]).timings
        return [next(x.flops for x in timings if name in x.task.nodes) for name in ("q", "k", "up")]

    assert flops(net.model(picked)) == [2 * 3 * 256, 2 * 27 * 256, 2 * 3 * 128]
    assert flops(net.model(picked, y)) == [2 * 27 * 256, 2 * 27 * 256, 2 * 27 * 128]


def test_a_skip_connection_and_nested_concatenations_are_written_in_place():
    net = Net()
    x = net.input("x", ["n", 8, "h", "w"])
    y = skip = net.Conv(x, normal(8, 8, 1, 1))
    for seed in range(3):
        grown = net.Relu(net.Conv(y, normal(8, 8 * seed + 8, 1, 1) / 4))
        y = net.Concat(y, grown, axis=1)
    net.GlobalMaxPool(net.Conv(net.Concat(net.Neg(skip), y, axis=1), normal(4, 40, 1, 1)))
    session = check(net.model(), {"x": normal(2, 8, 5, 7)})
    assert engines(session) == ["map", *["conv"] * 5, "rows"]


def test_a_kernel_that_hands_over_an_output_stores_nothing_else(monkeypatch):
    stored, linearize = [], terms.linearize
    monkeypatch.setattr(terms, "linearize", lambda x: stored.append(len(x)) or linearize(x))
    net = Net()
    net.Relu(net.Conv(net.input("x", [1, 8, 64, 64]), normal(8, 8, 1, 1)))
    check(net.model(), {"x": normal(1, 8, 64, 64)})
    assert set(stored) == {1}


def test_a_linear_resize_between_windows_stays_channels_last(monkeypatch):
    stored, linearize = [], terms.linearize
    monkeypatch.setattr(terms, "linearize", lambda x: stored.extend(x) or linearize(x))
    net = Net()
    y = net.Conv(net.input("x", [1, 16, 4, 4]), normal(16, 16, 1, 1))
    y = net.Resize(y, "", np.float32([1, 1, 2, 3]), mode="linear")
    net.Conv(y, normal(16, 16, 3, 3), strides=[2, 2])
    check(net.model(), {"x": normal(1, 16, 4, 4)}, 1e-4)
    passes = [x for _, x in stored if x.memory.size in (16 * 4 * 12, 16 * 8 * 12)]
    assert [x.strides[1] for x in passes] == [1, 1]


def test_a_nearest_resize_takes_no_pass_of_its_own():
    net = Net()
    grown = net.Resize(net.input("x", ["n", 8, "h", "w"]), "", [1.0, 1.0, 2.0, 2.0], name="grow")
    net.Add(grown, net.input("y", ["n", 8, None, None]), name="add")
    session = check(net.model(), {"x": normal(2, 8, 3, 5), "y": normal(2, 8, 6, 10)})
    *indices, last = session.explain().tasks
    assert last.nodes == ("grow", "add") and not any("8" in task.detail for task in indices)


@pytest.mark.parametrize("padded", [False, True])
def test_a_causal_mask_is_computed_by_its_readers_and_never_stored(any_device, padded):
    net, length = Net(23), 600
    x, feed = net.input("x", [1, 1, "length", 4]), {"x": normal(1, 1, length, 4)}
    mask = net.input("mask", [1, 1, 1, "length"], bool) if padded else ""
    feed |= {"mask": np.arange(length).reshape(1, 1, 1, -1) % 7 < 5} if padded else {}
    for _ in range(2):
        x = net.Attention(x, x, x, mask, is_causal=1)
    session = load(net.model())
    assert_close(run(session, **feed), unfused_result(net.model(), feed))
    (segment,) = state_of(session).variants.latest.plan.segments
    slots = [size for arena in segment.arenas for size in arena]
    short, long = (sum(dims.evaluate(x, {"in0.2": n}) for x in slots) for n in (1 << 20, 1 << 21))
    assert long < 2.1 * short


def test_layers_with_scales_of_their_own_share_a_kernel(any_device, monkeypatch):
    monkeypatch.setattr(fuse, "_MOST_LITERALS", 8)
    net, counts = Net(), []
    x = net.input("x", ["n", 16])
    for layer in range(12):
        encoding = np.float32(2.0 ** (layer % 6 - 3)), np.uint8(100 + layer)
        x = net.MatMul(x, np.eye(16, dtype=np.float32)[::-1] * 2)
        x = net.Tanh(net.DequantizeLinear(net.QuantizeLinear(x, *encoding), *encoding))
        if layer in (7, 11):
            plan = state_of(check(net.model(), {"x": normal(3, 16)})).variants.latest.plan
            tasks = (x for x in plan.segments[0].tasks if hasattr(x, "function"))
            counts.append(len({(task.function, task.alternatives) for task in tasks}))
    assert counts[0] == counts[1] <= 5


def test_reductions_of_one_tensor_read_it_once():
    net = Net()
    x = net.input("x", ["n", 50])
    model = net.model(net.Sub(net.ReduceMax(x, [1]), net.ReduceMin(x, [1])))
    assert engines(check(model, {"x": normal(3, 50)})) == ["rows"]
    net = Net()
    net.DynamicQuantizeLinear(net.input("x", ["n", 64, 1024]), outputs=3)
    assert engines(check(net.model(), {"x": np.ones((1, 64, 1024), np.float32)})).count("rows") == 2
