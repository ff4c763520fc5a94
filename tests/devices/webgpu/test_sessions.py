"""What sessions do on the other devices, they do here."""

import dataclasses
import json

import adapters
import decoder_folders
import onnx
import pytest
from support import CPU, WEBGPU, Net, assert_close, check, load, normal
from typer.testing import CliRunner

import onnxjit
from onnxjit.cli.main import app
from onnxjit.devices import discovery
from onnxjit.devices.device import backend_of
from onnxjit.devices.webgpu import views
from onnxjit.devices.webgpu.backend import in_order
from onnxjit.execution import trial_model

FIRST = WEBGPU, {"device_id": 0}
WEIGHTS = normal(6, 6) / 3


def step():
    net = Net()
    net.Softmax(net.Tanh(net.MatMul(net.input("x", ["n", 6]), WEIGHTS)), name="y")
    return net.model()


def devices_of(session):
    return {task.device for task in session.explain().tasks if task.nodes}


def test_a_split_model():
    split = [(WEBGPU, {"device_id": 0, "exclude_ops": "Tanh"}), CPU]
    assert devices_of(check(step(), {"x": normal(5, 6)}, providers=split)) == {"cpu", "webgpu:0"}


def test_a_binding_keeps_its_values_on_the_device():
    session, on_cpu, expected = load(step()), load(step(), providers=[CPU]), normal(4, 6)
    binding, state = (
        session.io_binding(),
        onnxjit.OrtValue.ortvalue_from_numpy(expected, "webgpu", 0),
    )
    binding.bind_output("y:0", "webgpu")
    for _ in range(3):
        binding.bind_ortvalue_input("x", state)
        session.run_with_iobinding(binding)
        (state,), (expected,) = binding.get_outputs(), on_cpu.run(None, {"x": expected})
    assert state.device_name() == "webgpu"
    assert_close([state.numpy()], [expected])


@pytest.mark.real_memory
def test_a_generator_updates_its_cache_in_place(tmp_path):
    generator = decoder_folders.opened(folder := decoder_folders.seeded_decoder(tmp_path))
    prompt = decoder_folders.PROMPT[:5]
    every = [*prompt, *generator.generate(prompt, max_new_tokens=6, stop_tokens=())]
    assert every[5:] == decoder_folders.reference(folder, every)[4:-1].argmax(1).tolist()
    assert {task.device for task in decoder_folders.tasks(generator)} >= {1}


@pytest.mark.parametrize("form", ["webgpu", "webgpu-standard"])
def test_a_profile_with_and_without_timestamps(form, use_device, tmp_path):
    use_device(form)
    onnx.save(step(), path := tmp_path / "model.onnx")
    command = ["profile", str(path), "-d", "webgpu:0", "--shape", "x=4x6", "--json"]
    done = CliRunner().invoke(app, command)
    rows = [row for row in json.loads(done.stdout)["tasks"] if row["nodes"]]
    assert rows and all(row["seconds"] > 0 and row["device"] == "webgpu:0" for row in rows)


@pytest.fixture
def only_adapter(monkeypatch, adapter):
    def be(kind):
        first = discovery.survey("webgpu")[0]._replace(is_software=kind == "software")
        others = discovery._candidates
        adapter(kind=kind)
        monkeypatch.setattr(
            discovery, "_candidates", lambda x: [first] if x == "webgpu" else others(x)
        )

    return be


def test_an_adapter_in_software_is_taken_only_when_it_is_named(only_adapter):
    only_adapter("software")
    assert WEBGPU not in onnxjit.get_available_providers()
    with pytest.warns(RuntimeWarning, match="taken only by its number.*runs on the CPU"):
        assert devices_of(load(step(), providers=[WEBGPU], strict=False)) == {"cpu"}
    with pytest.warns(RuntimeWarning, match="runs on"):
        dml = load(step(), providers=[("DmlExecutionProvider", FIRST[1])], strict=False)
    assert "webgpu:0" not in devices_of(dml)
    assert devices_of(load(step(), providers=[FIRST])) == {"webgpu:0"}


@pytest.mark.parametrize("name", ["DmlExecutionProvider", "CoreMLExecutionProvider"])
def test_directml_and_core_ml_get_a_gpu(name, only_adapter):
    only_adapter("integrated")
    assert WEBGPU in onnxjit.get_available_providers()
    with pytest.warns(RuntimeWarning, match=f"{name} runs on webgpu:0"):
        session = check(step(), {"x": normal(2, 6)}, providers=[name, CPU])
    assert session.get_providers() == [name, CPU] and devices_of(session) == {"webgpu:0"}


def test_the_order_of_adapters():
    rows = [
        ("a", "Vulkan", "discrete"),
        ("b", "Direct3D 12", "integrated"),
        ("a", "Direct3D 12", "discrete"),
        ("c", "Vulkan", "software"),
    ]
    found = [
        dataclasses.replace(adapters.first(), name=name, interface=interface, kind=kind)
        for name, interface, kind in rows
    ]
    assert in_order(found[::-1]) == found


def test_the_first_use_says_that_no_gpu_has_confirmed_it(adapter):
    adapter()
    with pytest.warns(RuntimeWarning, match="has not run on a GPU through WebGPU") as caught:
        load(step()), load(step())
    assert len(caught) == 1


@pytest.mark.self_checked
def test_the_self_check_is_remembered(adapter, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path))
    trials, trial = [], trial_model.wrong_results
    monkeypatch.setattr(trial_model, "wrong_results", lambda x: trials.append(x) or trial(x))
    for _ in range(2):
        adapter()
        assert devices_of(load(step())) == {"webgpu:0"}
    assert len(trials) == 1


@pytest.mark.self_checked
def test_a_driver_that_miscompiles_gets_no_model(adapter, monkeypatch):
    """This one loses the top bit of each byte that it stores."""
    body = views._body
    monkeypatch.setattr(views, "_body", lambda *a: body(*a).replace("(x <<", "((x & 127u) <<"))
    assert backend_of(adapter()).caveat
    with pytest.warns(RuntimeWarning, match="fails its self-check, with wrong results for bytes"):
        assert devices_of(check(step(), {"x": normal(2, 6)}, strict=False)) == {"cpu"}
    with pytest.raises(onnxjit.Error, match="self-check"):
        load(step())
