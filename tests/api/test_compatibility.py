"""What programs written for ONNX Runtime call."""

import queue
import warnings

import numpy as np
import onnx
import pytest
from support import CPU, CUDA, OPENCL, Net, assert_close, normal

import onnxjit as ort

W, X = normal(30, 40), normal(2, 30)


@pytest.fixture
def path(tmp_path):
    net = Net()
    net.MatMul(net.input("x", ["batch", 30]), net.input(net.constant(W, "w"), W.shape))
    onnx.helper.set_model_props(model := net.model(), {"labels": "a\nb"})
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("matmul0:0", 1, ["batch", 40])
    )
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_subclass_with_every_option(path):
    class Session(ort.InferenceSession):
        def __init__(self, model_path, **keywords):
            super().__init__(path_or_bytes=model_path, disabled_optimizers=["x"], **keywords)

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode, options.enable_cpu_mem_arena = ort.ExecutionMode.ORT_SEQUENTIAL, False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_free_dimension_override_by_name("batch", 2)
    ort.disable_telemetry_events(), ort.preload_dlls(cuda=True)
    session = Session(path, sess_options=options, providers=[(CPU, {"arena_extend_strategy": "x"})])
    session.disable_fallback()
    assert session._model_path == str(path)
    assert ort.get_device() == ("GPU" if CUDA in ort.get_available_providers() else "CPU")
    assert (
        session.get_session_options().get_session_config_entry("session.use_env_allocators") == "1"
    )
    assert session.get_modelmeta().custom_metadata_map == {"labels": "a\nb"}
    assert [x.name for x in session.get_overridable_initializers()] == ["w"]
    assert session.get_inputs()[0].shape == [2, 30] and session.get_provider_options() == {CPU: {}}
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_close(session.run(None, {"x": X}, run_options), [X @ W])
    run_options.terminate = True
    with pytest.raises(ort.Error, match="terminate"):
        session.run(None, {"x": X}, run_options)


def test_providers_can_change_and_the_environment_overrides_them(path, monkeypatch):
    session = ort.InferenceSession(path)
    session.set_providers([OPENCL], [{"queues": 2}])
    assert session.get_provider_options() == {OPENCL: {"device_id": "0", "queues": "2"}, CPU: {}}
    assert_close(session.run(None, {"x": X}), [X @ W])
    assert session.explain().tasks[0].device == "opencl:0"
    for value in ("opencl:0, cpu", OPENCL):
        monkeypatch.setenv("ONNXJIT_PROVIDERS", value)
        assert ort.InferenceSession(path, providers=["QNNExecutionProvider"]).get_providers() == [
            OPENCL,
            CPU,
        ]


def test_the_default_severity(path):
    ort.set_default_logger_severity(3)
    try:
        with warnings.catch_warnings(action="error"):
            ort.InferenceSession(path, providers=["QNNExecutionProvider"])
    finally:
        ort.set_default_logger_severity(2)
    with pytest.warns(RuntimeWarning, match="QNN"):
        ort.InferenceSession(path, providers=["QNNExecutionProvider"])


def test_closing_and_running_on_another_thread(path):
    answers = queue.Queue()
    with ort.InferenceSession(path.read_bytes()) as session:
        for names in (None, ["nope"]):
            session.run_async(names, {"x": X}, lambda *answer: answers.put(answer), "mine")
            outputs, data, problem = answers.get()
            assert data == "mine" and ("no output 'nope'" in problem if names else not problem)
            assert_close(outputs, [] if names else [X @ W])
    with pytest.raises(ort.Error, match="closed"):
        session.run(None, {"x": X})


def test_dlpack_shares_memory():
    array = X.copy()
    for given in (array, array.__dlpack__()):
        assert np.shares_memory(np.from_dlpack(ort.OrtValue.from_dlpack(given)), array)
    array.flags.writeable = False
    assert not ort.OrtValue.from_dlpack(array).numpy().flags.writeable


@pytest.mark.opencl
def test_the_backend(path):
    assert ort.backend.supports_device("CPU") and not ort.backend.supports_device("CUDA:99")
    for device, inputs in (("CPU", X), ("OPENCL:0", [X]), ("CPU", {"x": X})):
        assert_close(ort.backend.prepare(onnx.load(path), device, strict=True).run(inputs), [X @ W])
    assert_close(ort.backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [X]), [-X])
