"""A model of 16-bit floats keeps float32 between operators, and rounds at a Cast and an output."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support import Net, assert_close, engines, normal, onnxruntime_result, run, unfused_result

from onnxjit.runtime.weights import WeightStore

F16 = np.float16


def test_an_rms_norm_does_not_overflow(any_device):
    net = Net()
    x = net.Cast(net.input("x", [None], F16), to=TensorProto.FLOAT16)
    squares = net.Cast(net.Pow(x, F16(2)), to=TensorProto.FLOAT16)  # as converters leave it
    net.Div(x, net.Sqrt(net.ReduceMean(squares)))
    x = np.array([300, 1, 2, 3])
    (y,) = run(net.session(), x=x.astype(F16))
    np.testing.assert_array_equal(y, (x / np.sqrt(np.mean(x * x))).astype(F16), strict=True)


def test_two_masks_do_not_add_up_to_infinity(any_device):
    net, lowest = Net(), np.finfo(F16).min
    masks = net.Add(net.input("a", [2, 3], F16), net.input("b", [2, 3], F16))
    net.Softmax(net.Add(masks, np.zeros(3, F16)))
    mask = np.array([[lowest] * 3, [0, lowest, 0]], F16)
    (y,) = run(net.session(), a=mask, b=mask)
    np.testing.assert_array_equal(y, np.array([[1 / 3] * 3, [0.5, 0, 0.5]], F16))


MOVES = {
    "Transpose": lambda net, x: net.Transpose(x),
    "Reshape": lambda net, x: net.Reshape(x, [-1]),
    "Slice": lambda net, x: net.Slice(x, [0], [1]),
    "Split": lambda net, x: net.Split(x, num_outputs=2, outputs=2)[0],
    "Tile": lambda net, x: net.Tile(x, [2, 1]),
    "Concat": lambda net, x: net.Concat(x, "x", np.ones((1, 2), F16), axis=0),
    "Pad": lambda net, x: net.Pad(x, [1, 0, 0, 1], F16(4)),
    "Gather": lambda net, x: net.Gather(x, [1, 0, 0]),
    "Where": lambda net, x: net.Where(np.array([True, False]), x, F16(9)),
    "ScatterND": lambda net, x: net.ScatterND("x", [[1], [0]], x),
    "TopK": lambda net, x: net.TopK(x, [1], outputs=2)[0],
    "Cast": lambda net, x: net.Cast(x, to=TensorProto.FLOAT),
}


def test_moving_a_value_does_not_round_it(any_device):
    net = Net()
    squares = net.Mul(net.input("x", [2, 2], F16), "x")
    roots = [net.Sqrt(move(net, squares)) for move in MOVES.values()]
    x = np.array([[300, 400], [500, 600]], F16)
    for name, y in zip(MOVES, run(net.session(*roots), x=x), strict=True):
        assert np.isfinite(y).all() and np.isin(y.max(), x), name


@pytest.mark.parametrize("dtype", [F16, ml_dtypes.bfloat16])
def test_a_cast_and_an_output_round(any_device, dtype):
    net, code = Net(), TensorProto.FLOAT16 if dtype == F16 else TensorProto.BFLOAT16
    narrow = net.Cast(net.input("x", [2]), to=code)
    product = net.Mul(narrow, narrow)
    outputs = net.Cast(narrow, to=TensorProto.FLOAT), product, net.Div(product, narrow)
    x = np.float32([1 + 2**-12, 301.1])
    wide, product, quotient = run(net.session(*outputs), x=x)
    rounded = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(wide, rounded, strict=True)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(product, (rounded * rounded).astype(dtype), strict=True)
    np.testing.assert_array_equal(quotient, x.astype(dtype), strict=True)


def test_a_converted_model_gets_the_kernels_of_its_source():
    def model(dtype):
        net = Net()
        x = net.input("x", [None, 16, 9, 9], dtype)
        y = net.Relu(net.Conv(x, normal(16, 16, 3, 3, dtype=dtype) / 12, pads=[1] * 4))
        rows = net.Reshape(net.Add(y, x), [0, 16, -1])
        weights = net.Softmax(net.MatMul(rows, net.Transpose(rows, perm=[0, 2, 1])))
        net.LayerNormalization(net.MatMul(weights, rows), np.ones(81, dtype))
        return net

    half, feed = model(F16), {"x": normal(2, 16, 9, 9, dtype=F16)}
    session = half.session()
    assert_close(run(session, **feed), onnxruntime_result(half.model(), feed), 2e-3)
    assert engines(session) == engines(model(np.float32).session())


@pytest.mark.parametrize("declared", [F16, np.float32])
def test_weights_of_16_bits_stay_so_in_memory(declared, monkeypatch):
    """A float32 model gets them through a Cast."""
    net, given, held, upload = Net(), [], [], WeightStore.upload
    monkeypatch.setattr(WeightStore, "upload", lambda *x: held.extend(y := upload(*x)) or y)

    def weights(*shape):
        given.append(normal(*shape, seed=len(given), dtype=F16) / F16(16))
        return given[-1] if declared is F16 else net.Cast(given[-1], to=TensorProto.FLOAT)

    rows = net.Gather(weights(512, 256), net.input("x", [3, 1], np.int64))
    rows = net.LSTM(rows, weights(1, 768, 256), weights(1, 768, 192), hidden_size=192)
    rows = net.MatMul(net.Reshape(rows, [3, 192]), weights(192, 384))
    columns = net.MatMul(weights(384, 384), net.Transpose(rows))
    net.Conv(net.Reshape(columns, [1, 384, 3]), weights(384, 384, 1))
    feed = {"x": np.array([[0], [511], [-2]])}
    result = run(net.session(providers=["CPUExecutionProvider"]), **feed)
    assert_close(result, unfused_result(net.model(), feed), 2e-3, floor=0.01)
    assert 1 <= sum(x.memory.size for x in held) / sum(x.nbytes for x in given) < 1.1
