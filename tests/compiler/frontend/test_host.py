"""Operators with no lowering run in Python, and never silently."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper
from support import Net, assert_close, check, load, normal, one_node, onnxruntime_result, run

import onnxjit


def with_determinant():
    net = Net()
    y = net.Tanh(net.input("x", ["n", 3, 3]))
    first, second = net.Det(y, name="det"), net.Det(net.Neg(y))
    net.Add(net.Mul(net.Atan(first), second), net.ReduceSum(net.Abs(y), [1, 2], keepdims=0))
    return net.model()


def test_one_warning_names_the_operators_and_explain_shows_them():
    with pytest.warns(RuntimeWarning) as caught:
        session = load(with_determinant(), strict=False)
        for count in (2, 5):
            feed = {"x": normal(count, 3, 3)}
            assert_close(run(session, **feed), onnxruntime_result(with_determinant(), feed))
    assert len(caught) == 1
    assert "Det" in str(caught[0].message) and "Atan" in str(caught[0].message)
    assert caught[0].filename.endswith("support.py")
    hosts = [task for task in session.explain().tasks if task.device == "host"]
    assert len(hosts) == 3 and hosts[0].nodes == ("det",)


def test_strict_refuses_on_loading():
    with pytest.raises(onnxjit.Error, match=r"Det \(node 'det'.*Atan.*strict"):
        load(with_determinant())


def test_a_severity_of_3_silences_the_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load(with_determinant(), strict=False, quiet=True).explain().tasks


def test_unknown_operators_are_all_listed_on_loading():
    net = Net()
    net.Frobnicate(net.Scale2(net.input("x", [1]), domain="my.domain"))
    with pytest.raises(onnxjit.Error, match=r"Frobnicate, my\.domain\.Scale2"):
        net.session(strict=False)


def test_a_size_that_depends_on_data(compiles):
    net = Net()
    x = net.input("x", ["n"])
    found = net.NonZero(net.Greater(x, 0.0))
    ramp = net.Cast(net.Range(0, net.Size(found), 1), to=onnx.TensorProto.FLOAT)
    model = net.model(net.Add(net.Gather(net.Exp(x), found), ramp), net.Neg(ramp))
    session = load(model, strict=False, quiet=True)
    for values in ([1, -1, 2, 3], [5, -5], [-1, -2], [1] * 40, [-3]):
        feed = {"x": np.array(values, np.float32)}
        assert_close(run(session, **feed), onnxruntime_result(model, feed))
    assert len(compiles) == 2  # the second is for no elements at all


def test_a_subgraph_reads_outer_values_at_the_models_opset():
    def branch(operator):
        node = helper.make_node(operator, ["twice:0"], ["y"], axis=1)
        output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2, 3, 4])
        return helper.make_graph([node], operator, [], [output])

    net = Net(opset=11)
    net.Mul(net.input("x", [2, 3, 4]), 2.0, name="twice")
    choice = net.input("choice", [], bool)
    net.Neg(net.If(choice, then_branch=branch("Softmax"), else_branch=branch("LogSoftmax")))
    for value in (True, False):
        feed = {"x": normal(2, 3, 4), "choice": np.array(value)}
        check(net.model(), feed, strict=False, quiet=True)


@pytest.mark.parametrize("rounds", [0, 3])
@pytest.mark.parametrize("condition", ["", True])
def test_a_loop_stacks_its_scan_outputs(rounds, condition):
    body = Net()
    body.input("i", [], np.int64)
    going, doubled = body.input("going", [], bool), body.Mul(body.input("y", [2, 3]), "step:0")
    for name, code, shape in ((going, 9, []), (doubled, 1, [2, 3]), (doubled, 1, [2, 3])):
        body.graph.output.append(helper.make_tensor_value_info(body.Identity(name), code, shape))
    net = Net()
    net.Abs(x := net.input("x", [2, 3]), name="step")
    net.Loop(net.input("n", [], np.int64), condition, x, body=body.graph, outputs=2)
    check(net.model(), {"x": normal(2, 3), "n": np.array(rounds)}, strict=False, quiet=True)


@pytest.mark.parametrize(
    ("opset", "operator", "inputs", "attributes"),
    [
        (13, "DequantizeLinear", [np.arange(6, dtype=np.uint8), 0.5, np.array(2, np.uint8)], {}),
        (10, "RoiAlign", [normal(1, 2, 8, 8), np.float32([[1, 1, 5, 6]]), np.array([0])], {}),
        (9, "Scatter", [normal(3, 3), np.array([[1, 0, 2]]), normal(1, 3)], {}),
    ],
)
def test_old_versions_that_the_evaluator_lacks(opset, operator, inputs, attributes):
    check(*one_node(operator, *inputs, opset=opset, **attributes), strict=False, quiet=True)


def test_sequences_pass_between_host_tasks():
    net = Net()
    parts = net.SplitToSequence(net.Relu(net.input("x", ["n", 4])), axis=1)
    net.Exp(net.ConcatFromSequence(net.SequenceErase(parts, 1), axis=1))
    check(net.model(), {"x": normal(3, 4)}, strict=False, quiet=True)


def test_a_failing_host_task_names_the_node_and_the_input():
    net = Net()
    net.ScatterND(normal(4), net.input("i", [1, 1], np.int64), [9.0], name="scatter")
    session = net.session(strict=False, quiet=True)
    with pytest.raises(onnxjit.Error, match=r"'scatter' \(ScatterND\) failed on input 'i'"):
        run(session, i=[[7]])
    assert run(session, i=[[2]])[0][2] == 9
