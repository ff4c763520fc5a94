"""Sizes that depend on data, branches and loops, all under `strict`."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import CPU, Net, assert_close, engines, load, normal, onnxruntime_result, run

import onnxjit

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def agree(model, *feeds):
    session = load(model)
    for feed in feeds:
        feed = {name: np.asarray(value) for name, value in feed.items()}
        assert_close(run(session, **feed), onnxruntime_result(model, feed))
    return session


def test_a_count_that_depends_on_data(any_device, compiles):
    net = Net()
    x = net.input("x", ["n"])
    found = net.NonZero(net.Greater(x, 0.0))
    ramp = net.Cast(net.Range(0, net.Size(found), 1), to=FLOAT)
    model = net.model(net.Add(net.Gather(net.Exp(x), found), ramp), net.Neg(ramp))
    values = ([1, -1, 2, 3], [5, -5], [-1, -2], [1] * 40, [-3], [2, 2])
    assert "read" in engines(agree(model, *({"x": np.float32(x)} for x in values)))
    assert len(compiles) == 1


_ON_SELECTED = {
    "reshape": lambda net, x, rows: net.Reshape(
        net.Reshape(net.Neg(rows), net.Shape(rows)), [-1, 2]
    ),
    "slice": lambda net, x, rows: net.Slice(rows, [-1], [-(2**62)], [0], [-1]),
    "concat": lambda net, x, rows: net.Concat(rows, x, net.Tile(rows, [2, 1]), axis=0),
    "product": lambda net, x, rows: net.MatMul(rows, normal(4, 3)),
    "split": lambda net, x, rows: net.Sub(*net.Split(rows, axis=1, num_outputs=2, outputs=2)),
    "where": lambda net, x, rows: net.Where(net.Less(rows, 1.0), net.Sigmoid(rows), 2.0),
    "expand": lambda net, x, rows: net.Expand(net.ReduceMax(x), net.Shape(rows)),
    "gather": lambda net, x, rows: net.Gather(
        rows, net.Range(0, net.Gather(net.Shape(rows), 0), 2), axis=0
    ),
    "scatter": lambda net, x, rows: net.ScatterElements(
        x, net.Cast(net.Greater(rows, 1.0), to=INT64), rows, reduction="add"
    ),
}


def selecting(use):
    net = Net()
    x = net.input("x", ["n", 4])
    rows = net.Compress(x, net.input("keep", ["n"], bool), axis=0)
    net.Identity(use(net, x, rows))
    masks = ([0, 0, 0], [1, 0, 1, 1], [0, 0], [0, 1])
    return net.model(), [{"x": normal(len(m), 4), "keep": np.array(m, bool)} for m in masks]


@pytest.mark.parametrize("name", _ON_SELECTED)
def test_a_count_of_zero_compiles_nothing(name, any_device, compiles):
    model, feeds = selecting(_ON_SELECTED[name])
    session = load(model)
    for feed in feeds:
        assert_close(run(session, **feed), ReferenceEvaluator(model).run(None, feed))
    assert len(compiles) == 1 + (name == "slice")  # no element is a last one


def test_experts_without_a_token_compile_nothing(compiles):
    net, rng = Net(), np.random.default_rng(0)
    x, choices = net.input("x", ["n", 32]), net.input("choices", ["n"], np.int64)
    a, b, c = (net.Compress(x, net.Equal(choices, expert), axis=0) for expert in range(3))
    floats = net.Gemm(net.Gelu(net.MatMul(a, normal(32, 48))), normal(32, 48), normal(32), transB=1)
    form = {"K": 32, "N": 24, "block_size": 32, "domain": "com.microsoft"}
    blocks = net.MatMulNBits(b, rng.integers(256, size=(24, 1, 16), dtype="u1"), normal(24), **form)
    codes, scale, zero = net.DynamicQuantizeLinear(c, outputs=3)
    sums = net.MatMulInteger(codes, rng.integers(-60, 60, (32, 24), "i1"), zero)
    model = net.model(floats, blocks, net.Mul(net.Cast(sums, to=FLOAT), scale))
    session = load(model, providers=[CPU])
    for picks in ([0, 1, 2] * 9, [0], [1, 1], [2] * 40, [3]):
        feed = {"x": normal(len(picks), 32), "choices": np.array(picks)}
        assert_close(run(session, **feed), onnxruntime_result(model, feed), 1e-4, floor=1)
    assert len(compiles) == 1


def test_other_operators_get_a_variant_for_a_count_of_zero(compiles):
    def use(net, x, rows):
        return net.ReduceSum(net.Add(net.MatMul(rows, normal(4, 4)), rows), [0])

    model, feeds = selecting(use)
    agree(model, *feeds)
    assert len(compiles) == 2


def test_picking_from_no_selected_rows_is_an_error():
    model, feeds = selecting(lambda net, x, rows: net.Gather(rows, [0, 0], axis=0))
    with pytest.raises(onnxjit.Error, match="empty tensor"):
        run(load(model), **feeds[0])


def test_one_unusual_count_among_many_compiles_once(compiles):
    net = Net()
    x = net.input("x", [4, "n"])
    model = net.model(*(net.CumSum(net.NonZero(net.Gather(x, row)), 1) for row in range(4)))
    session, unusual = (
        agree(model, {"x": np.zeros((4, 3), np.float32)}),
        np.zeros((4, 5), np.float32),
    )
    unusual[0, 2] = 1
    compiles.clear()
    assert [y.tolist() for y in run(session, x=unusual)] == [[[2]], [[]], [[]], [[]]]
    assert len(compiles) == 1


def test_a_predicted_length_is_read_once_and_other_sizes_stay_symbolic(compiles):
    net = Net()
    x = net.input("x", ["n", "t"])
    length = net.Cast(net.ReduceMax(net.Ceil(net.Exp(x)), keepdims=0), to=INT64)
    shape = net.Concat(net.Shape(x, end=1), net.Unsqueeze(net.Add(length, 1), [0]), axis=0)
    net.Add(net.Expand(net.ReduceSum(x, [1]), shape), net.Cast(net.Range(-1, length, 1), to=FLOAT))
    session = agree(net.model(), *({"x": normal(n, t)} for n, t in ((1, 1), (3, 50), (2, 7))))
    assert len(compiles) == 1 and engines(session).count("read") == 1


def test_sizes_that_are_fed_compile_nothing(compiles):
    net = Net()
    y = net.Slice(
        net.input("x", [20, 6]), net.input("a", [1], np.int64), net.input("b", [1], np.int64)
    )
    net.TopK(
        net.Tile(y, net.input("repeats", [2], np.int64)), net.input("k", [1], np.int64), outputs=2
    )
    agree(
        net.model(),
        *(
            {"x": normal(20, 6), "a": [n], "b": [2 * n + 1], "repeats": [n, 2], "k": [n]}
            for n in range(1, 9)
        ),
    )
    assert len(compiles) == 1


def test_a_size_that_the_model_rejects_names_the_node():
    net = Net()
    found = net.Compress(net.input("x", ["n"]), net.Greater("x", 0.0))
    net.Reshape(found, [2, 2], name="square")
    session = net.session()
    for _ in range(2):
        with pytest.raises(onnxjit.Error, match=r"'square'.*input 'x'.*cannot reshape \[3\]"):
            run(session, x=np.float32([1, 2, 3, -4]))
        assert run(session, x=np.float32([1, 2, -1, 3, 4]))[0].tolist() == [[1, 2], [3, 4]]


def branches(condition):
    net, yes, no = Net(opset=11), Net(prefix="yes"), Net(prefix="no")
    y, w = net.Mul(net.input("x", ["n", 3, 4]), 2.0), net.constant(normal(4, 40))
    first, second = yes.body(yes.Softmax(y, axis=1)), no.body(no.Add(no.MatMul(y, w), normal(40)))
    net.Neg(net.If(condition(net), then_branch=first, else_branch=second))
    return net.model()


def test_a_branch_on_a_switch_or_a_shape_is_fused_with_what_surrounds_it():
    model = branches(lambda net: net.input("on", [1], bool))
    session = agree(
        model, *({"x": normal(2, 3, 4), "on": [on]} for on in (True, False, True, False))
    )
    assert "if" not in engines(session) and engines(session)[-1] == "matmul"
    model = branches(lambda net: net.Equal(net.Gather(net.Shape("x"), 0), 1))
    assert "if" not in engines(agree(model, *({"x": normal(n, 3, 4)} for n in (1, 5, 1))))


def test_a_branch_on_data_is_a_task(any_device, compiles):
    model = branches(lambda net: net.Greater(net.ReduceSum("x", keepdims=0), 0.0))
    session = agree(model, *({"x": normal(2, 3, 4) + shift} for shift in (5, -5)))
    compiles.clear()
    for n, shift in ((7, 5), (1, -5), (3, 5)):
        feed = {"x": normal(n, 3, 4) + shift}
        assert_close(run(session, **feed), onnxruntime_result(model, feed))
    assert not compiles and "if" in engines(session)


def declared(body, *types):
    graph = body.body(*(name for name, _, _ in types))
    for output, (_, code, shape) in zip(graph.output, types, strict=True):
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, shape))
    return graph


@pytest.mark.parametrize("condition", ["", True])
def test_a_loop_whose_state_grows(condition, compiles):
    body, net = Net(prefix="in"), Net()
    i, _, y = (
        body.input("i", [], np.int64),
        body.input("going", [], bool),
        body.input("y", [None, 3]),
    )
    longer = body.Concat(y, body.Mul(body.ReduceMean(y, [0]), "step:0"), axis=0)
    graph = declared(
        body,
        (body.Less(i, 5), BOOL, []),
        (longer, FLOAT, [None, 3]),
        (body.ReduceSum(longer, [0]), FLOAT, [1, 3]),
    )
    net.Abs(net.ReduceMax(x := net.input("x", ["n", 3]), [0]), name="step")
    last, sums = net.Loop(net.input("count", [], np.int64), condition, x, body=graph, outputs=2)
    model = net.model(net.Neg(last), sums)
    agree(model, *({"x": normal(n, 3), "count": count} for n, count in ((2, 3), (1, 9), (4, 1))))
    assert len(compiles) == 1
    agree(model, {"x": normal(2, 3), "count": 0})


@pytest.mark.parametrize("counts", [False, True])
def test_a_scan_is_one_task_unless_its_body_reads_sizes(counts, any_device):
    body, net = Net(prefix="in"), Net()
    a, b, item = body.input("a", ["n", 4]), body.input("b", ["n", 4]), body.input("item", ["n", 4])
    mixed = body.Tanh(body.Add(body.MatMul(a, normal(4, 4)), body.Mul(item, "gain:0")))
    extra = (
        body.ReduceSum(body.Compress(item, body.Reshape(body.Greater(item, 0.0), [-1])))
        if counts
        else body.ReduceSum("gain:0")
    )
    graph = declared(
        body, (b, FLOAT, None), (mixed, FLOAT, None), (body.Add(mixed, extra), FLOAT, None)
    )
    net.Exp(first := net.input("first", ["n", 4]), name="gain")
    axes = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    net.Scan(
        first,
        "gain:0",
        net.input("x", ["n", "t", 4]),
        body=graph,
        num_scan_inputs=1,
        outputs=3,
        **axes,
    )
    session = agree(
        net.model(),
        *({"first": normal(n, 4), "x": normal(n, t, 4)} for n, t in ((2, 5), (1, 1), (3, 4))),
    )
    assert ("loop" if counts else "repeat") in engines(session)


def test_a_merged_decoder_compiles_once_in_its_first_text(compiles):
    yes, no, net = Net(prefix="yes"), Net(prefix="no"), Net()
    net.input("x", ["n", "new", 4]), net.input("past", ["n", "old", 4])
    cached, first = yes.body(yes.Concat("past", yes.Neg("x"), axis=1)), no.body(no.Abs("x"))
    net.If(net.input("use_cache_branch", [1], bool), then_branch=cached, else_branch=first)
    session, past, x = load(net.model()), normal(2, 0, 4), normal(2, 1, 4)
    for step, expected in enumerate((1, 0, 0)):
        compiles.clear()
        (present,) = run(session, x=x, past=past, use_cache_branch=np.array([step > 0]))
        assert_close([present], [np.concatenate([past, -x], 1) if step else abs(x)])
        assert len(compiles) == expected
        past = present
