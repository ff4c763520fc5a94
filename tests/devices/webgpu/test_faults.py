"""A lost device, a time-out and a lack of memory are errors, after which the process goes on."""

import os

import numpy as np
import pytest
from support import Net, load, normal, run

import onnxjit
from onnxjit.devices.device import backend_of

pytestmark = pytest.mark.real_memory


def negation():
    net = Net()
    net.Neg(net.input("x", ["n"]))
    return net.model()


def test_a_new_session_opens_a_lost_device_again(adapter):
    device, session = adapter(), load(negation())
    kept = onnxjit.OrtValue.ortvalue_from_numpy(x := normal(3), "webgpu", 0)
    run(session, x=x)
    backend_of(device).driver.process.kill()
    for _ in range(2):
        with pytest.raises(onnxjit.Error, match=r"webgpu:0 was lost.*A new session"):
            run(session, x=x)
    np.testing.assert_array_equal(run(session := load(negation()), x=x)[0], -x)
    with pytest.raises(onnxjit.Error, match="lost"):
        session.run(None, {"x": kept})


def test_kernels_that_do_not_end_time_out(adapter, monkeypatch):
    monkeypatch.setattr("onnxjit.devices.webgpu.backend.PATIENCE", 0.01)
    adapter()
    net = Net()
    net.MatMul(x := net.input("x", ["n", "n"]), x)
    with pytest.raises(onnxjit.Error, match=r"timed out after 0\.01 seconds"):
        run(net.session(), x=np.ones((4000, 4000), np.float32))


def test_too_little_memory_leaves_the_device_usable(adapter):
    resource = pytest.importorskip("resource")
    device = adapter()
    if not (backend_of(device).adapter.is_software and hasattr(resource, "prlimit")):
        pytest.skip("only the memory of an adapter in software can be limited")
    import psutil

    run(session := load(negation()), x=(x := normal(3)))
    worker = psutil.Process(backend_of(device).driver.process.pid)
    worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + (100 << 20),) * 2)
    with pytest.raises(onnxjit.Error, match=r"Out of memory on webgpu:0|was lost") as caught:
        device.zeros(1 << 30, np.uint8).numpy()
    if "was lost" in str(caught.value):  # Mesa 26 crashes where Mesa 22 refuses
        session = load(negation())
    np.testing.assert_array_equal(run(session, x=x)[0], -x)


def test_a_long_loop_ends_or_is_an_error():
    net = Net()
    net.MatMul(net.input("a", ["m", "k"]), net.input("b", ["k", "n"]))
    session, ones = net.session(), np.ones((20, 300_000), np.float32)
    try:
        assert (run(session, a=ones, b=ones.T.copy())[0] == 300_000).all()
    except onnxjit.Error as error:
        assert "cut a kernel's loops short" in str(error)
    assert run(session, a=np.ones((1, 9), np.float32), b=np.ones((9, 1), np.float32))[0] == 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_opens_a_device_of_its_own():
    run(session := load(negation()), x=(x := normal(3)))
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(onnxjit.Error, match="fork"):
                run(session, x=x)
            os._exit(int((run(load(negation()), x=x)[0] != -x).any()))
        finally:
            os._exit(3)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(run(session, x=x)[0], -x)
