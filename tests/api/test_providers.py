import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support
from support import (
    CPU,
    CUDA,
    OPENCL,
    Net,
    assert_close,
    check,
    load,
    normal,
    onnxruntime_result,
    run,
)

import onnxjit
from onnxjit.api.state import state_of


def attention_block():
    net = Net()
    x = net.input("x", ["n", "t", 16])
    q = net.Add(net.MatMul(x, normal(16, 16), name="project"), normal(16), name="bias")
    weights = net.Softmax(
        net.MatMul(q, net.Transpose(x, perm=[0, 2, 1]), name="scores"), name="soft"
    )
    mixed = net.Relu(net.MatMul(weights, x, name="mix"), name="relu")
    net.Concat(net.Add(mixed, x, name="residual"), mixed, axis=2, name="join")
    return net.model()


def places(session):
    found = {}
    for task in session.explain().tasks:
        for node in task.nodes:
            found.setdefault(node, set()).add(task.device)
    return found


@pytest.mark.parametrize("shares_memory", [True, False])
@pytest.mark.parametrize(
    ("providers", "moved", "there", "rest"),
    [
        ([OPENCL], "", "", "opencl:0"),
        ([CPU, OPENCL], "", "", "cpu"),
        ([(OPENCL, {"exclude_ops": "Add, Softmax"}), CPU], "bias soft residual", "cpu", "opencl:0"),
        ([(OPENCL, {"exclude_ops": "Concat"}), CPU], "join", "cpu", "opencl:0"),
        ([(CPU, {"exclude_ops": "MatMul"}), OPENCL], "project scores mix", "opencl:0", "cpu"),
        (
            [(OPENCL, {"exclude_ops": ["Relu"]}), (OPENCL, {"device_id": "1"})],
            "relu",
            "opencl:1",
            "opencl:0",
        ),
    ],
)
def test_providers_are_taken_in_order(providers, moved, there, rest, shares_memory, shape_opencl):
    if there not in ("", *onnxjit.devices.available()):
        pytest.skip("there is only one OpenCL device")
    shape_opencl(shares_memory=shares_memory)
    session = check(attention_block(), {"x": normal(2, 7, 16)}, providers=providers)
    nodes = ["project", "bias", "scores", "soft", "mix", "relu", "residual", "join"]
    assert {node: places(session)[node] for node in nodes} == {
        node: {there if node in moved.split() else rest} for node in nodes
    }
    assert session.get_providers() == (
        [CPU, OPENCL] if providers[1:] == [OPENCL] else [OPENCL, CPU]
    )


def test_options_may_come_apart_from_their_providers():
    options = [{"exclude_ops": "Softmax", "unknown": 1}, {}]
    session = onnxjit.InferenceSession(attention_block(), None, [OPENCL, CPU], options)
    assert places(session)["soft"] == {"cpu"}


def test_a_type_that_a_device_lacks_goes_to_the_next(shape_opencl):
    shape_opencl(float64=False)
    net = Net()
    wide = net.Cast(net.Sin(net.input("x", ["n"]), name="sin"), to=11, name="widen")
    narrow = net.Cast(net.Exp(wide, name="exp"), to=1, name="narrow")
    net.Pow(narrow, 1.7, name="pow")
    session = check(net.model(), {"x": normal(9)}, providers=[OPENCL, CPU])
    assert {node for node, on in places(session).items() if on == {"cpu"}} == {
        "widen",
        "exp",
        "narrow",
    }
    assert "double" not in state_of(session).variants.latest.plan.devices[1].module.source
    with pytest.warns(RuntimeWarning, match=r"Exp \(node 'exp': opencl:0 has no float64\).*CPU"):
        check(net.model(), {"x": normal(9)}, providers=[OPENCL], strict=False)


def test_a_cpu_that_is_not_listed_is_a_fallback():
    with pytest.raises(onnxjit.Error, match=r"Softmax.*opencl:0 excludes it.*strict"):
        load(attention_block(), providers=[(OPENCL, {"exclude_ops": "Softmax"})])


def test_a_device_that_is_missing_is_a_fallback():
    providers = [(OPENCL, {"device_id": 99}), CPU]
    with pytest.warns(RuntimeWarning, match="no device opencl:99, only opencl:0"):
        assert load(attention_block(), strict=False, providers=providers).get_providers() == [CPU]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exclude_ops": "Add,softmax"}, r"names \['softmax'\]"),
        ({"exclude_ops": 3}, "must look like"),
        ({"device_id": "first"}, "device_id must be"),
        ({"device_id": -1}, "device_id must be"),
        ({"queues": 0}, "queues must be"),
        ("fast", "pair"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(onnxjit.Error, match=words):
        load(attention_block(), providers=[(OPENCL, options), CPU])


def test_values_cross_host_tasks_on_a_device(any_device):
    net = Net()
    y = net.Exp(net.input("x", ["n"]))
    found = net.NonZero(net.Greater(y, 1.0))
    net.Add(net.Gather(y, found), net.ReduceSum(net.Neg(y)))
    session = load(model := net.model(y, net.graph.node[-1].output[0]), strict=False, quiet=True)
    for x in (normal(30), -np.ones(4, np.float32), normal(70)):
        assert_close(run(session, x=x), onnxruntime_result(model, {"x": x}))


def test_a_bad_index_is_an_error_and_the_next_run_works(any_device):
    net, table = Net(), normal(10, 6)
    net.Neg(net.Gather(table, net.input("ids", ["n"], np.int64), name="lookup"))
    session = net.session()
    for bad in (10, -11, 1 << 40):
        with pytest.raises(onnxjit.Error, match=f"'lookup' failed on input 'ids': index {bad} is"):
            run(session, ids=[1, bad, 2])
        assert_close(run(session, ids=[-1, 3]), [-table[[-1, 3]]])


@pytest.mark.real_memory
@pytest.mark.parametrize("shares_memory", [True, False])
@pytest.mark.parametrize("excluded", ["", "Add,Softmax"])
def test_steady_runs_allocate_nothing(shares_memory, excluded, shape_opencl, allocations, compiles):
    shape_opencl(shares_memory=shares_memory)
    model = attention_block()
    session = load(model, providers=[(OPENCL, {"exclude_ops": excluded}), CPU])
    feeds = [{"x": normal(n, t, 16)} for n, t in ((1, 3), (4, 50), (2, 9), (7, 1))]
    for feed in feeds:
        session.run(None, feed)
    assert allocations
    allocations.clear()
    for feed in [*feeds * 2, {"x": normal(3, 11, 16)}]:
        assert_close(session.run(None, feed), onnxruntime_result(model, feed), 1e-4)
    assert allocations == [] and len(compiles) == 1


@pytest.mark.real_memory
@pytest.mark.parametrize("shares_memory", [True, False])
def test_concurrent_runs_get_the_bits_of_serial_ones(shares_memory, shape_opencl):
    shape_opencl(shares_memory=shares_memory)
    session = load(attention_block(), providers=[(OPENCL, {"exclude_ops": "Softmax"}), CPU])
    feeds = [{"x": normal(n, 9, 16)} for n in (1, 5, 0, 33)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0].tobytes(), feeds * 30))
    assert results == [session.run(None, feed)[0].tobytes() for feed in feeds] * 30


@pytest.mark.real_memory
def test_variants_share_weights_and_a_dropped_session_frees_them(allocations):
    net = Net()
    net.Add(net.MatMul(net.input("x", ["n", 300]), normal(300, 320)), net.input("z", ["n", 320]))
    gc.disable()
    try:
        session = load(net.model(), providers=[OPENCL])
        for rows in (4, 1):
            session.run(None, {"x": normal(4, 300), "z": normal(rows, 320)})
        assert len(state_of(session).variants.loaded) == 2 and allocations.count(4 * 300 * 320) == 1
        held = [
            *(x.memory for x in state_of(session).variants.latest.weights[1]),
            *state_of(session).variants.pool.idle[0].workspaces,
        ]
        held = list(map(weakref.ref, held))
        del session
        assert not any(alive() for alive in held)
    finally:
        gc.enable()


@pytest.mark.real_memory
@pytest.mark.parametrize("reduced", [True, False])
def test_a_tensor_that_is_too_large_is_an_error(reduced):
    net = Net()
    y = net.Add(
        net.input("a", ["n", 1, 1]), net.Add(net.input("b", ["n", 1]), net.input("c", ["n"]))
    )
    (net.ReduceMax if reduced else net.Identity)(y)
    session = load(net.model(), providers=[OPENCL])

    def feed(n):
        return {"a": normal(n, 1, 1), "b": normal(n, 1), "c": normal(n)}

    with pytest.raises(onnxjit.Error, match=r"would work on .* elements.*at the most"):
        session.run(None, feed(4000))
    assert session.run(None, feed(3))[0].max() == pytest.approx(sum(feed(3).values()).max())


@pytest.mark.parametrize("name", ["Dml", "CoreML", "ROCM", "MIGraphX"])
def test_providers_of_other_systems_run_on_an_opencl_gpu(name, shape_opencl):
    net, provider = Net(), f"{name}ExecutionProvider"
    net.Neg(net.input("x", [2]))
    shape_opencl(serial=True)
    with pytest.warns(RuntimeWarning, match="opencl:0 is a processor.*runs on the CPU"):
        assert net.session(providers=[provider, CPU], strict=False).get_providers() == [CPU]
    shape_opencl(**support.SHAPES["discrete-gpu"])
    with pytest.warns(RuntimeWarning, match=f"{provider} runs on opencl:0") as caught:
        session = net.session(providers=[provider, CPU])
    assert len(caught) == 1 and session.get_providers() == [provider, CPU]
    assert places(session) == {"neg0": {"opencl:0"}}


def test_tensorrt_runs_on_cuda_unless_that_is_listed_too(emulated, recwarn):
    net, tensorrt = Net(), "TensorrtExecutionProvider"
    net.Neg(net.input("x", [2]))
    both = net.session(providers=[tensorrt, (CUDA, {"use_tf32": 1}), CPU])
    assert both.get_provider_options()[CUDA]["use_tf32"] == "1"
    assert not any(tensorrt in str(x.message) for x in recwarn)
    with pytest.warns(RuntimeWarning, match=f"{tensorrt} runs on cuda:0"):
        assert places(net.session(providers=[tensorrt])) == {"neg0": {"cuda:0"}}


def test_windows_lists_directml_where_there_is_a_gpu(shape_opencl, monkeypatch):
    assert OPENCL in onnxjit.get_available_providers()
    monkeypatch.setattr("onnxjit.api.providers._USUAL_ON", {sys.platform: "DmlExecutionProvider"})
    shape_opencl(serial=True)
    assert "DmlExecutionProvider" not in onnxjit.get_available_providers()
    shape_opencl(**support.SHAPES["discrete-gpu"])
    assert onnxjit.get_available_providers()[-2:] == ["DmlExecutionProvider", CPU]
