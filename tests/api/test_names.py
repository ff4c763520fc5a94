"""Every public name of ONNX Runtime is here, and does its job or refuses."""

import enum
import inspect
import subprocess
import sys

import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native
from support import CPU, OPENCL, WEBGPU, Net, assert_close, normal

import onnxjit
from onnxjit.api import absent, refusals
from onnxjit.errors import Unimplemented

W, X = normal(30, 40), normal(2, 30)

EXPORTED = {
    name: value
    for name, value in vars(onnxruntime).items()
    if not name.startswith(("_", "import_")) and not inspect.ismodule(value)
}


@pytest.fixture(params=[onnxjit, onnxruntime], ids=lambda module: module.__name__)
def ort(request):
    """A test that runs on both shows that what it expects is what programs get."""
    return request.param


@pytest.fixture
def path(tmp_path):
    net = Net()
    net.MatMul(net.input("x", ["batch", 30]), W, name="y")
    onnx.save(net.model(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_every_name_is_exported():
    assert len(EXPORTED) > 60 and not EXPORTED.keys() - set(onnxjit.__all__)


def example_of(kind):
    """An object of a class whose attributes only its objects have."""
    memory = onnxjit.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxjit.OrtMemType.DEFAULT
    return {"OrtArenaCfg": kind, "OrtMemoryInfo": lambda: kind("Cpu", *memory)}[kind.__name__]()


@pytest.mark.parametrize("name", [name for name, x in EXPORTED.items() if inspect.isclass(x)])
def test_every_class_has_every_member(name):
    theirs, ours = EXPORTED[name], getattr(onnxjit, name)
    members = {x for x in dir(theirs) if not x.startswith("_")}
    if hasattr(theirs, "__members__"):
        assert issubclass(ours, enum.Enum)
        assert dict(ours.__members__) == {x: int(y) for x, y in theirs.__members__.items()}
    elif isinstance(ours, refusals.Refused):
        assert not isinstance(X, ours)
        for function in (ours, *(getattr(ours, x) for x in members)):
            with pytest.raises(Unimplemented, match=rf"onnxjit has no {name}\S* \S"):
                function(X)
    else:
        missing = members - {*dir(ours), *inspect.get_annotations(ours)}
        assert not missing or not missing - vars(example_of(ours)).keys()


def test_the_alias_has_every_name_and_every_error():
    errors = [x for x, y in vars(native).items() if inspect.isclass(y) and issubclass(y, Exception)]
    script = (
        "import onnxjit; onnxjit.install(); import onnxruntime;"
        f"assert set(dir(onnxruntime)) >= {set(EXPORTED)};"
        f"from onnxruntime import {', '.join(EXPORTED)};"
        f"from onnxruntime.capi._pybind_state import {', '.join(errors)};"
        "assert package_name == 'onnxruntime'"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_methods_that_refuse_say_what_to_do(path):
    session, options = onnxjit.InferenceSession(path), onnxjit.SessionOptions()
    for call, advice in (
        (lambda: absent.register_execution_provider_library("a", "b"), "get_ep_devices"),
        (lambda: options.set_provider_selection_policy_delegate(max), "add_provider_for_devices"),
        (lambda: options.set_load_cancellation_flag(True), "a process"),
        (lambda: onnxjit.RunOptions().add_active_adapter(None), "Merge the adapter"),
        (lambda: onnxjit.OrtValue.ort_value_from_sparse_tensor(X), "dense"),
        (
            lambda: onnxjit.ModelCompiler(options, path, get_initializer_location_func=max),
            "one file",
        ),
        (lambda: session.set_tuning_results([{"ep": CPU}]), "onnxjit tune"),
        (session.get_provider_graph_assignment_info, "explain"),
    ):
        with pytest.raises(Unimplemented, match=advice):
            call()


def test_a_device_from_the_list(ort, path):
    cpu, options = ort.get_ep_devices()[0], ort.SessionOptions()
    assert (cpu.ep_name, cpu.ep_options, cpu.device.type) == (
        CPU,
        {},
        ort.OrtHardwareDeviceType.CPU,
    )
    assert cpu.memory_info(ort.OrtDeviceMemoryType.DEFAULT) is None
    options.add_provider_for_devices([cpu], {})
    session = ort.InferenceSession(path, options)
    assert options.has_providers() and session.get_providers() == [CPU]
    assert_close(session.run(None, {"x": X}), [X @ W])


@pytest.mark.opencl
def test_a_chosen_device_runs_the_model(path):
    cpu, *_, last = found = [x for x in onnxjit.get_ep_devices() if x.ep_name != WEBGPU]
    assert len(found) == sum("webgpu" not in name for name in onnxjit.devices.available())
    assert last.ep_name == OPENCL
    (options := onnxjit.SessionOptions()).add_provider_for_devices([last], {"queues": "2"})
    session = onnxjit.InferenceSession(path, options)
    assert session.get_provider_options()[OPENCL] == last.ep_options | {"queues": "2"}
    assert session.get_input_epdevices() == [last]
    for bad in ([], [cpu, last], [CPU]):
        with pytest.raises(onnxjit.Error, match="devices"):
            options.add_provider_for_devices(bad, {})


def test_a_policy_for_the_cpu(ort, path):
    options = ort.SessionOptions()
    options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_NPU)
    assert options.has_providers() and ort.InferenceSession(path, options).get_providers() == [CPU]


def test_a_policy_for_a_gpu(path, emulated):
    options = onnxjit.SessionOptions()
    options.set_provider_selection_policy(onnxjit.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    (chosen,) = onnxjit.InferenceSession(path, options).get_input_epdevices()
    assert (chosen.ep_name, chosen.device.vendor_id) == ("CUDAExecutionProvider", 0x10DE)
    assert chosen.memory_info(onnxjit.OrtDeviceMemoryType.DEFAULT).name == "Cuda"
    assert onnxjit.InferenceSession(path, options, [CPU]).get_providers() == [CPU]
    with pytest.raises(onnxjit.Error, match="Policy"):
        options.set_provider_selection_policy("gpu")


def test_the_native_binding(ort, path):
    kind = (native if ort is onnxruntime else ort).OrtDevice
    cpu, result = kind(kind.cpu(), kind.default_memory(), 0), 0 * (X @ W)
    session = ort.InferenceSession(path, providers=[CPU])
    binding = session.io_binding()
    binding._iobinding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X)._ortvalue)
    binding._iobinding.bind_output("y:0", cpu)
    session.run_with_iobinding(binding)
    assert_close([binding._iobinding.get_outputs()[0].numpy()], [X @ W])
    own = ort.SessionIOBinding(session._sess)
    own.bind_input(
        "x", ort.OrtDevice.make("cpu", 0)._get_c_device(), X.dtype, X.shape, X.ctypes.data
    )
    own.bind_output("y:0", cpu, result.dtype, result.shape, result.ctypes.data)
    session._sess.run_with_iobinding(own, None)
    assert_close([result], [X @ W])


def test_a_compiled_model(ort, path):
    (options := ort.SessionOptions()).add_provider(CPU, {})
    ort.ModelCompiler(options, path).compile_to_file(path.with_name("m_ctx.onnx"))
    ort.ModelCompiler(options, path, external_initializers_file_path="w.bin").compile_to_file(
        apart := path.with_name("apart.onnx")
    )
    pieces = []
    ort.ModelCompiler(options, path.read_bytes()).compile_to_stream(pieces.append)
    assert path.with_name("w.bin").stat().st_size >= W.nbytes > apart.stat().st_size
    for model in (path.with_name("m_ctx.onnx"), apart, b"".join(pieces)):
        assert_close(ort.InferenceSession(model, options).run(None, {"x": X}), [X @ W])
    flags = ort.OrtCompileApiFlags
    for flag, words in (
        (flags.ERROR_IF_OUTPUT_FILE_EXISTS, "exists"),
        (flags.ERROR_IF_NO_NODES_COMPILED, "nodes"),
    ):
        with pytest.raises(Exception, match=words):
            ort.ModelCompiler(options, path, flags=flag).compile_to_file(apart)


def test_a_compiled_model_starts_from_the_cache(path, compiles, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(path.with_name("cache")))
    (compiler := onnxjit.ModelCompiler(onnxjit.SessionOptions(), path)).compile_to_file()
    content = compiler.compile_to_bytes()
    compiles.clear()
    for model in (content, path.with_name("m_ctx.onnx")):
        onnxjit.InferenceSession(model)
    assert not compiles


@pytest.mark.filterwarnings("error")
def test_a_callback_takes_the_messages(path, capsys):
    messages = []
    onnxjit.set_default_logger_callback(lambda *parts: messages.append(parts), 1)
    try:
        onnxjit.InferenceSession(path, providers=["QNNExecutionProvider"]).run(None, {"x": X[:0]})
    finally:
        onnxjit.set_default_logger_callback(None)
        onnxjit.set_default_logger_severity(2)
    (warning, *_, first), (info, *_, second) = messages
    assert (warning, info) == (2, 1) and "QNN" in first and "This run compiles" in second
    assert not capsys.readouterr().err


def test_the_debug_information(capsys):
    onnxjit.print_debug_info()
    shown = capsys.readouterr().out
    assert onnxjit.__version__ in shown and onnxjit.devices.get("cpu").description in shown
