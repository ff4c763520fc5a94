"""Graphs that are unusual but valid, and that ONNX Runtime runs."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import Net, assert_close, check, normal, one_node, onnxruntime_result, run

import onnxjit


def listed_initializer(body, name, value):
    body.input(body.constant(value, name), value.shape, value.dtype)
    return name


def as_ir_version_3(model):
    listed = {x.name for x in model.graph.input}
    for x in (x for x in model.graph.initializer if x.name not in listed):
        model.graph.input.append(helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    model.ir_version = 3
    return model


def test_a_branch_that_lists_its_initializer_as_an_input():
    net, then, otherwise = Net(9), Net(9, "then"), Net(9, "else")
    x, wanted = net.input("x", [3]), net.input("wanted", [], bool)
    added = then.Add(x, listed_initializer(then, "w", normal(3)))
    net.If(wanted, then_branch=then.body(added), else_branch=otherwise.body(otherwise.Neg(x)))
    for flag in (True, False):
        check(as_ir_version_3(net.model()), {"x": normal(3, seed=1), "wanted": np.array(flag)})


def test_a_scan_that_lists_its_initializer_as_an_input():
    net, body = Net(9), Net(9, "body")
    total, row = body.input("total", [3]), body.input("row", [3])
    step = body.Add(total, body.Mul(row, listed_initializer(body, "w", normal(3))))
    net.Scan(net.input("a", [3]), net.input("x", [4, 3]), body=body.body(step), num_scan_inputs=1)
    check(as_ir_version_3(net.model()), {"a": normal(3, seed=1), "x": normal(4, 3)})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    ("size", "window", "stride", "ceil_mode"),
    [(1, 2, 1, 0), (1, 2, 2, 0), (1, 2, 2, 1), (2, 3, 2, 0), (1, 3, 3, 0), (1, 3, 2, 0)],
)
def test_a_window_larger_than_its_input(operator, size, window, stride, ceil_mode, symbolic):
    attributes = {"kernel_shape": [window, 2], "strides": [stride, 1], "ceil_mode": ceil_mode}
    check(*one_node(operator, normal(2, 3, size, 4), symbolic=symbolic, **attributes))


@pytest.mark.parametrize("place", ["constant", "initializer", "branch"])
def test_external_data_without_a_length_in_a_file_that_goes_on(place, tmp_path):
    weights, feed = normal(5, seed=1), {"x": normal(5)}
    (tmp_path / "w.data").write_bytes(bytes(8) + weights.tobytes() + bytes(100))
    onnx.external_data_helper.set_external_data(
        tensor := numpy_helper.from_array(weights, "w"), "w.data", offset=8
    )
    tensor.ClearField("raw_data")
    net, body = Net(), Net(prefix="body")
    if place == "constant":
        w = net.Constant(value=tensor)
    elif place == "initializer":
        net.graph.initializer.append(tensor)
        w = "w"
    else:
        branch = body.body(body.Constant(value=tensor))
        w = net.If(True, then_branch=branch, else_branch=branch)
    net.Add(net.input("x", [5]), w)
    (tmp_path / "m.onnx").write_bytes(net.model().SerializeToString())
    assert_close(run(onnxjit.InferenceSession(tmp_path / "m.onnx"), **feed), [feed["x"] + weights])


@pytest.mark.parametrize("opset", [1, 11, 16])
@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_an_operator_that_onnxruntime_registers_early(operator, opset):
    model, feed = one_node(operator, normal(3, 8), normal(8), opset=opset, axis=-1, epsilon=1e-3)
    assert_close(run(onnxjit.InferenceSession(model), **feed), onnxruntime_result(model, feed))
