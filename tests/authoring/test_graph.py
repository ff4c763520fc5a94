import numpy as np
import onnx
import onnx_ir
import pytest
from support import assert_close, normal, onnxruntime_result

import onnxjit


def test_a_network_runs_and_exports(tmp_path):
    g, w, dense = onnxjit.Graph(), normal(8, 3, 3, 3), normal(8, 5)
    x = g.input("x", ["n", 3, 9, 9])
    y = g.Clip(g.Conv(x, w, None, pads=[1] * 4, name="conv"), None, 6)
    pooled = g.ReduceMean(g.LeakyRelu(y, alpha=1), [2, 3], keepdims=0)
    values, indices = g.TopK(1 - abs(-pooled @ dense) / 2, [2])
    assert (y.shape, values.shape, indices.dtype) == (("n", 8, 9, 9), ("n", 2), np.int64)
    g.output(g.Where((values > 0) & ~(indices >= 4), values**2, 0.5), "y")
    g.output(g.Cast(indices * 2, to=np.float32))
    g.output(x, "same")
    onnx.checker.check_model(model := g.to_onnx(), full_check=True)
    g.save(tmp_path / "m.onnx")
    feed = {"x": normal(2, 3, 9, 9)}
    expected = onnxruntime_result(model, feed)
    assert_close(g.run(feed), expected)
    for form in (g, tmp_path / "m.onnx", onnx_ir.from_proto(model)):
        assert_close(onnxjit.InferenceSession(form).run(["y", "same"], feed), expected[::2])


def test_one_operator_alone_and_a_graph_that_grows():
    g = onnxjit.Graph()
    first, second = g.Split(g.constant([1, 2, 3, 4]), num_outputs=2)
    g.output(np.array([10, 20]) + first)
    assert g.run({})[0].tolist() == [11, 22]
    g.output(g.op("Gelu", g.Cast(second, to=np.float32), domain="com.microsoft"))
    np.testing.assert_allclose(g.run({})[1], [2.996, 4], atol=1e-3)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda g, x: x + g.input("b", [5]), r"Add cannot take \(float\[n,3,8,8\], float\[5\]\)"),
        (lambda g, x: x @ normal(7, 2), "MatMul cannot take"),
        (lambda g, x: g.Conv(x, normal(4, 5, 3, 3)), "channels.*3 and 5"),
        (lambda g, x: g.Reshape(normal(2, 3), [4]), "Reshape cannot take"),
        (lambda g, x: x + np.int64(1), "Add cannot take"),
        (lambda g, x: g.Relu(x, alpha=1.0), "alpha"),
        (lambda g, x: g.Concat(x, x), "axis"),
        (lambda g, x: g.Frobnicate(x), "Frobnicate"),
        (lambda g, x: g.input("i", [2], np.int32) * 0.5, "does not fit int32"),
        (lambda g, x: g.input("x", [1]), "has it already"),
        (lambda g, x: g.input("y", [1.5]), "cannot be"),
        (lambda g, x: x + onnxjit.Graph().input("z", [1]), "another graph"),
        (lambda g, x: bool(x > 0), "not known until it runs"),
        (lambda g, x: g.run({}), "no output"),
    ],
)
def test_an_error_comes_at_the_line_that_makes_it(build, words):
    g = onnxjit.Graph()
    x = g.input("x", ["n", 3, 8, 8])
    with pytest.raises(onnxjit.Error, match=words):
        build(g, x)
    g.output(-x)
    onnx.checker.check_model(g.to_onnx())
