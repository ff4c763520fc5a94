"""Each test runs on ONNX Runtime as well, which shows that what it expects is what programs get."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state
from support import CPU, Net, assert_close, normal

import onnxjit
from onnxjit import errors

W, X = normal(30, 40), normal(2, 30)


@pytest.fixture(params=[onnxjit, onnxruntime], ids=lambda module: module.__name__)
def ort(request):
    return request.param


def error_class(ort, name):
    return getattr(errors if ort is onnxjit else onnxruntime_pybind11_state, name)


def product():
    net = Net()
    y = net.MatMul(net.input("x", ["batch", 30]), net.constant(W, "w"), name="y")
    return net.model(y, net.Neg(y, name="z"))


def open_model(ort, model, options=None, providers=(CPU,)):
    return ort.InferenceSession(model.SerializeToString(), options, list(providers))


@pytest.mark.parametrize(
    "names",
    [{"z:0": 1}.keys(), {"z:0"}, ("z:0",), np.array(["z:0"])],
    ids=lambda x: type(x).__name__,
)
def test_output_names_in_any_collection(ort, names):
    assert_close(open_model(ort, product()).run(names, {"x": X}), [-X @ W])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_scalar_input_of_any_rank(ort, shape):
    net = Net()
    net.Mul(net.input("x", [2, 30]), net.input("gain", []))
    feed = {"x": X, "gain": np.full(shape, 2, np.float32)}
    assert_close(open_model(ort, net.model()).run(None, feed), [2 * X])


def test_a_negative_count_of_threads(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = -1
    assert_close(open_model(ort, product(), options).run(["y:0"], {"x": X}), [X @ W])


def test_a_value_goes_wherever_an_array_does(ort):
    value, session = ort.OrtValue.ortvalue_from_numpy(X.copy()), open_model(ort, product())
    assert_close([np.asarray(value)], [X])
    assert_close(session.run(["y:0"], {"x": value}), [X @ W])
    value.update_inplace(ort.OrtValue.ortvalue_from_numpy(2 * X))
    assert_close([value.numpy()], [2 * X])


def test_outputs_are_described_by_inference(ort):
    options = ort.SessionOptions()
    for batch in ("batch", 2):
        described = [(x.type, x.shape) for x in open_model(ort, product(), options).get_outputs()]
        assert described == [("tensor(float)", [batch, 40])] * 2
        options.add_free_dimension_override_by_name("batch", 2)


def test_private_names_that_programs_read(ort):
    session = open_model(ort, product())
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})
    assert [x.name for x in session._inputs_meta + session._outputs_meta] == ["x", "y:0", "z:0"]
    assert ort.get_version_string() == ort.__version__


def test_descriptions_of_memory(ort):
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    info = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
    assert (info.name, info.device_id) == ("Cpu", 0)
    assert ort.OrtDevice.make("cpu", 0).device_id() == 0


def test_a_seed_repeats_random_numbers(ort):
    net = Net()
    net.RandomNormalLike(net.input("x", [2, 30]))

    def draw(seed):
        ort.set_seed(seed)
        return open_model(ort, net.model()).run(None, {"x": X})[0].tolist()

    try:
        assert draw(1) == draw(1) != draw(2)
    finally:
        onnxjit.api.options.global_seed = None


def test_an_initializer_is_replaced(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(2 * W)
    options.add_initializer("w", value)
    assert_close(open_model(ort, product(), options).run(["y:0"], {"x": X}), [2 * X @ W])


@pytest.mark.parametrize("way", ["values", "files", "folder"])
def test_external_data_of_a_model_in_memory(ort, way, tmp_path):
    (tensor,) = (model := product()).graph.initializer
    onnx.external_data_helper.set_external_data(tensor, "w.data")
    tensor.ClearField("raw_data")
    options, value, content = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W), W.tobytes()
    if way == "values":
        options.add_external_initializers(["w"], [value])
    elif way == "files":
        options.add_external_initializers_from_files_in_memory(["w.data"], [content], [W.nbytes])
    else:
        (tmp_path / "w.data").write_bytes(content)
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
    assert_close(open_model(ort, model, options).run(["y:0"], {"x": X}), [X @ W])


def test_the_cache_tells_replaced_initializers_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path))
    for factor in (2, 3, 2):
        options = onnxjit.SessionOptions()
        options.add_initializer("w", factor * W)
        session = open_model(onnxjit, product(), options)
        assert_close(session.run(["y:0"], {"x": X}), [factor * X @ W])


def test_the_optimized_model_is_written(ort, tmp_path):
    net, options = Net(), ort.SessionOptions()
    net.MatMul(net.input("x", ["batch", 30]), net.Transpose(W.T.copy()))
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    open_model(ort, net.model(), options)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["MatMul"]
    assert_close(onnxruntime.InferenceSession(path).run(None, {"x": X}), [X @ W])


def test_preprocessing_for_the_quantizers_works_under_the_alias(tmp_path):
    onnx.save(onnx.shape_inference.infer_shapes(product()), tmp_path / "m.onnx")
    script = (
        "import onnxjit; onnxjit.install();"
        "from onnxruntime.quantization import quant_pre_process;"
        "quant_pre_process('m.onnx', 'p.onnx', skip_symbolic_shape=True)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert_close(onnxjit.InferenceSession(tmp_path / "p.onnx").run(["y:0"], {"x": X}), [X @ W])


@pytest.mark.opencl
def test_falling_back_to_the_cpu_can_be_forbidden():
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [("OpenCLExecutionProvider", {"exclude_ops": "Neg"})]
    with pytest.raises(onnxjit.Error, match=r"Neg.*disable_cpu_ep_fallback"):
        open_model(onnxjit, product(), options, providers)


def test_a_bad_reshape_fails(ort):
    net = Net()
    net.Reshape(net.input("x", ["batch", 30]), [7, -1])
    with pytest.raises(error_class(ort, "Fail")):
        open_model(ort, net.model()).run(None, {"x": X})


def test_an_unknown_operator_is_an_invalid_graph(ort):
    net = Net()
    net.Frobnicate(net.input("x", [1]))
    with pytest.raises(error_class(ort, "InvalidGraph")):
        open_model(ort, net.model())


def test_a_missing_entry_is_a_runtime_error(ort):
    with pytest.raises(RuntimeError):
        ort.SessionOptions().get_session_config_entry("absent")


def test_an_array_read_as_bfloat16(ort):
    net, halves = Net(), X.astype(ml_dtypes.bfloat16)
    net.Cast(net.input("x", [2, 30], halves.dtype), to=onnx.TensorProto.FLOAT)
    code = helper.np_dtype_to_tensor_dtype(halves.dtype)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(halves.view(np.uint16), code)
    assert_close(open_model(ort, net.model()).run(None, {"x": value}), [halves.astype(np.float32)])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("legacy", [False, True])
def test_dlpack_shares_writable_memory_of_any_type(dtype, legacy):
    given = onnxjit.OrtValue.ortvalue_from_numpy(array := X.astype(dtype))
    taken = onnxjit.OrtValue.from_dlpack(given.__dlpack__() if legacy else given).numpy()
    taken[0, 0] = 8
    assert taken.dtype == dtype and array[0, 0] == 8
