"""The standard's limits are no limits for a model. Lower ones make small models meet them."""

import numpy as np
import pytest
from support import CPU, WEBGPU, Net, assert_close, check, load, normal, run

import onnxjit
from onnxjit.devices.device import backend_of
from onnxjit.devices.webgpu.adapters import Adapter


def commands(device, monkeypatch):
    """A list of what the device's worker is sent."""
    sent, driver = [], backend_of(device).driver
    exchange = driver._exchange
    monkeypatch.setattr(driver, "_exchange", lambda x: (sent.append(x.command), exchange(x)))
    return sent


def layer():
    net = Net()
    net.Softmax(net.Relu(net.MatMul(net.input("x", ["n", 50]), normal(50, 60) / 8)))
    return net.model()


def test_tensors_and_weights_span_several_bindings(adapter):
    device = adapter({"maxStorageBufferBindingSize": 4096, "maxStorageBuffersPerShaderStage": 16})
    session = check(layer(), {"x": normal(50, 50)}, 1e-4)
    np.testing.assert_array_equal(device.upload(x := normal(3001)).numpy(), x)
    with pytest.raises(onnxjit.Error, match="lets one reach at most 65,536"):
        run(session, x=normal(900, 50))
    assert run(session, x=normal(2, 50))[0].shape == (2, 60)


def test_a_kernel_has_more_operands_than_there_are_bindings(adapter):
    adapter({"maxStorageBuffersPerShaderStage": 3})
    net = Net()
    total = net.Sum(*(net.input(f"x{i}", ["n"]) for i in range(7)))
    model = net.model(net.Neg(total), net.Abs(total))
    session = check(model, {f"x{i}": normal(5, seed=i) for i in range(7)})
    feed = {f"x{i}": normal(70, seed=i) for i in range(7)}
    assert_close(run(session, **feed)[:1], [-sum(feed.values())], floor=1)


def test_a_grid_is_cut_into_dispatches_and_long_work_into_submissions(adapter, monkeypatch):
    monkeypatch.setattr(Adapter, "submission_effort", 1 << 18)
    sent = commands(adapter({"maxComputeWorkgroupsPerDimension": 5}), monkeypatch)
    check(layer(), {"x": normal(700, 50)}, 1e-4)
    (steps,) = (x[2] for x in sent if x[:1] == ("arrange",))
    assert steps[:, 1].max() == 5 and len(set(steps[:, 2])) > 4


@pytest.mark.real_memory
def test_steady_runs_allocate_compile_and_bind_nothing(monkeypatch):
    session = load(layer())
    for rows in (40, 3):
        run(session, x=normal(rows, 50))
    sent = commands(onnxjit.devices.get("webgpu:0"), monkeypatch)
    run(session, x=normal(3, 50))
    assert [x[0] for x in sent if x and x[0] != "release"] == ["write", "run", "read"]


@pytest.mark.parametrize("form", ["webgpu", "webgpu-standard"])
def test_narrow_and_wide_types_with_and_without_the_optional_features(form, use_device):
    use_device(form)
    random, net = np.random.default_rng(0), Net()
    feed = {
        "a": random.integers(0, 256, 37, np.uint8),
        "b": random.integers(-(2**62), 2**62, 37),
        "c": normal(37, dtype=np.float16),
    }
    a, b, c = (net.input(name, ["n"], x.dtype) for name, x in feed.items())
    is_odd = net.Equal(net.Mod(b, 2), 1)
    outputs = is_odd, net.Add(a, a), net.Div(b, 12345), net.Where(is_odd, c, net.Neg(c))
    check(net.model(*outputs, net.Mul(b, b), net.ReduceMax(c)), feed)


@pytest.mark.parametrize("form", ["webgpu", "webgpu-standard"])
def test_nan_and_infinity_are_as_on_the_cpu(form, use_device):
    use_device(form)
    net = Net()
    x = net.input("x", [4, 4])
    outputs = [net.Softmax(x), net.IsNaN(x), net.IsInf(x), net.Sub(x, x), net.Mul(x, 0.0)]
    outputs += [net.Max(x, 1.0), net.Less(x, 2.0), net.Tanh(x), net.Log(x), net.ReduceMax(x, [1])]
    inf, model = np.inf, net.model(*outputs)
    rows = np.float32([[0, -inf, 1, -inf], [-inf] * 4, [np.nan, 1, 2, 3], [inf, -1, 0, 99]])
    assert_close(run(load(model), x=rows), run(load(model, providers=[CPU]), x=rows))


def test_running_sums_keep_their_barriers_uniform(use_device):
    use_device("webgpu-standard")
    net = Net()
    net.CumSum(net.input("x", ["n", "m"]), 1)
    check(net.model(), {"x": normal(3, 700)}, 1e-4, floor=10)


def test_float64_goes_to_the_next_provider():
    net = Net()
    net.Exp(net.input("x", [3], np.float64))
    with pytest.warns(RuntimeWarning, match="webgpu:0 has no float64"):
        feed = {"x": normal(3, dtype=np.float64)}
        check(net.model(), feed, providers=[(WEBGPU, {"device_id": 0})], strict=False)
