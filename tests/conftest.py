"""Makes stray accesses show in every test: buffers end at a forbidden page and start as NaN."""

import collections
import dataclasses
import functools
import gc
import importlib.util
import itertools
import os
import shutil
import signal
import sys
import types
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ONNXJIT_CACHE"] = "off"  # so that the user's tuning changes no test
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads of NumPy and of the trainers spin
os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # two devices
if "OCLGRIND_LOG" in os.environ:
    os.environ["OCLGRIND_LOG"] += f".{os.getpid()}"

import adapters
import hypothesis
import numpy as np
import opencl_driver
import pytest
import shared_code
import support
from support import Fenced

import onnxjit
from onnxjit.api.providers import provider_for
from onnxjit.compiler import driver, faults, target
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.kernels.engine import EngineChoice
from onnxjit.compiler.render import objects
from onnxjit.devices import discovery
from onnxjit.devices.base import Backend
from onnxjit.devices.cpu import arrays, cores, memory
from onnxjit.devices.device import backend_of
from onnxjit.devices.gpu.slots import Slots
from onnxjit.execution.tuning_results import StoredTuning
from onnxjit.plan.records import Space
from onnxjit.storage import later
from onnxjit.system import host as system

HAS_EXTRAS = sys.platform == "linux" and all(map(importlib.util.find_spec, ("cuda", "pyopencl")))
"""Whether this is the environment of `make test`. The portable tests run in others too."""

emulator = importlib.import_module("emulator") if HAS_EXTRAS else None

GUARD = 0 if "OCLGRIND_LOG" in os.environ else 256
"""Bytes after each buffer on a device. Oclgrind sees stray reads too, and needs exact sizes."""

NO_OPENCL = (opencl_driver.RECORD.exists() or not HAS_EXTRAS) and any(
    x.problem for x in discovery.survey("opencl")[:1]
)
"""With the extras and without the set-up's record, a missing driver is a failure like any other."""
SKIPPED_OPENCL = "no OpenCL driver works here"

ONCE_COUNTED = types.SimpleNamespace(cores=functools.cache(system.cores))

DEVICE_FIXTURES = {
    "any_device": ["cpu", "opencl", "cuda"],
    "cpu_and_gpu": ["cpu", "discrete-gpu"],
    "any_processor": ["cpu", "4-lanes"],
    "any_target": ["cpu", "16-lanes", "4-lanes", "discrete-gpu"],
}

gc.set_threshold(50_000)  # most of a compile's objects live to its end, so collections find little

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def word_of(workspace):
    """WebGPU copies whole words."""
    return 4 if "webgpu" in type(workspace).__module__ else 1


@pytest.fixture(autouse=True)
def fenced_memory(request, monkeypatch):
    if request.node.get_closest_marker("real_memory"):
        yield
        return
    blocks = []

    def allocate(shape, dtype):
        blocks.append(block := Fenced(shape, dtype))
        if len(blocks) > 256:
            blocks.pop(0).check()
        return block.array

    def reserve(self, size):
        self.bytes = allocate((size,), np.uint8)
        return memory.address_of(self.bytes)

    def reserve_cell(self, size, extends):
        """A limit that stays at 0 makes the bytecode ask each time."""
        old, self.bytes = self.bytes, allocate((max(size, self.bytes.size * extends),), np.uint8)
        self.bytes[: old.size * extends] = old[: old.size * extends]
        return memory.address_of(self.bytes)

    def reserve_on_device(self, arena, mirrors):
        wanted = [((Space.ARENA, i), size) for i, size in enumerate(arena)]
        for key, size in wanted + [((Space.EXTERNAL, i), size) for i, size in mirrors.items()]:
            self.memories[key] = block = self.allocate(size + GUARD + -size % word_of(self))
            block.write(np.full(block.size, 0xFF, np.uint8))
            guarded.append(block)

    def extend_on_device(self, cell, size, stream):
        old = self.memories.get(key := (Space.EXTERNAL, cell))
        kept = max(old.size - GUARD, 0) if old else 0
        reserve_on_device(self, [], {cell: max(size, kept)})
        if kept:
            stream.copy(old, self.memories[key], kept)
            stream.finish()

    guarded = collections.deque(maxlen=256)
    monkeypatch.setattr(Slots, "reserve", reserve_on_device)
    if emulator:  # so that each weight ends at a forbidden page
        monkeypatch.setattr("onnxjit.devices.cuda.backend.Cuda.pack", Backend.pack)
    monkeypatch.setattr(Slots, "extend", extend_on_device)
    monkeypatch.setattr(arrays, "empty", allocate)
    monkeypatch.setattr(arrays, "SMALL", 0)
    monkeypatch.setattr(memory.GrowableBlock, "reserve", reserve)
    monkeypatch.setattr(memory.Cell, "reserve", reserve_cell)
    yield
    for block in blocks:
        block.check()
    for block in guarded:
        block.read(content := np.empty(block.size, np.uint8))
        assert (content[block.size - GUARD :] == 0xFF).all(), "a kernel wrote past a buffer"


@pytest.fixture(scope="session")
def store(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    return shared_code.Store((own if worker_id == "master" else own.parent) / "compiled")


@pytest.fixture(autouse=True)
def shared_work(request, monkeypatch, store):
    """Trimming the heap takes as long as a small compile in this old process, and counting the
    cores reads a dozen files."""
    if any(map(request.node.get_closest_marker, ("real_memory", "unshared"))):
        return
    monkeypatch.setattr(system, "trim_heap", lambda: None)
    monkeypatch.setattr(system, "drop_code", lambda _: None)
    monkeypatch.setattr(cores, "host", ONCE_COUNTED)
    if HAS_EXTRAS:
        from onnxjit.compiler.render import cubins

        monkeypatch.setattr(objects, "_Unit", store.llvm())
        monkeypatch.setattr(cubins, "_compile", store.nvrtc(cubins._compile))


@pytest.fixture(autouse=True)
def stores_end_with_their_test(monkeypatch):
    yield
    later.finish()


@pytest.fixture
def stores_at_once(monkeypatch):
    """For tests that look into the cache's folder."""
    monkeypatch.setattr(later, "_is_forked", True)


@pytest.fixture(autouse=True)
def expected_driver():
    """Oclgrind exits with 0 whatever it finds, so its log is read after each test."""
    if wanted := os.environ.get("ONNXJIT_TEST_DRIVER"):
        assert wanted in onnxjit.devices.get("opencl:0").description
    yield
    if "OCLGRIND_LOG" in os.environ:
        log = Path(os.environ["OCLGRIND_LOG"])
        findings = log.read_text().strip("\0")
        log.write_text("")
        assert not findings, findings[:3000]


@pytest.fixture(autouse=True)
def compiler_bugs_are_errors(monkeypatch):
    """Even without `strict`, or a plainer compile would hide the bug."""
    monkeypatch.setattr(driver, "Fallbacks", lambda allowed: faults.Fallbacks(False))


@pytest.fixture(autouse=True)
def fmas_on_any_gpu(request, monkeypatch):
    """The usual tolerances are those of FMAs, which the emulator's first GPU takes for float32."""
    if not request.node.get_closest_marker("three_products"):
        monkeypatch.setattr("onnxjit.compiler.kernels.gpu.engines._FAST_PAIRS", ())


@pytest.fixture(autouse=True)
def no_self_check(request, monkeypatch):
    """The emulator would take seconds for it in each process."""
    if not request.node.get_closest_marker("self_checked"):
        monkeypatch.setattr("onnxjit.api.providers.require_right_answers", lambda _: None)


@pytest.fixture(autouse=True)
def rules_of_cuda():
    yield
    assert not (findings := emulator and emulator.findings()), findings[:3000]


@pytest.fixture
def emulated():
    if not (emulator and emulator.is_installed()):
        pytest.skip("this takes the emulated driver")


@pytest.fixture
def shape_opencl(monkeypatch):
    """Changes the properties that the first OpenCL device reports."""

    def change(**traits):
        backend = backend_of(onnxjit.devices.get("opencl:0"))
        monkeypatch.setattr(backend, "traits", dataclasses.replace(backend.traits, **traits))

    return change


@pytest.fixture
def use_device(monkeypatch, shape_opencl):
    """Sends `support.load` to the CPU, to CUDA, or to WebGPU or OpenCL with some knobs."""

    def use(name):
        if name.startswith("cuda"):
            provider = provider_for(support.device(name))
            monkeypatch.setattr(support, "PROVIDERS", [provider])
        elif name in adapters.FORMS:
            monkeypatch.setitem(discovery._opened, "webgpu:0", adapters.device(name))
            adapters.check_barriers(monkeypatch)
            monkeypatch.setattr(support, "PROVIDERS", [(support.WEBGPU, {"device_id": 0})])
        elif name != "cpu":
            shape_opencl(**support.SHAPES[name])
            monkeypatch.setattr(support, "PROVIDERS", [support.OPENCL])

    return use


def pytest_addoption(parser):
    parser.addoption("--every-knob", action="store_true", help="Try all combinations of knobs.")
    parser.addoption("--every-case", action="store_true", help="Leave out no slow case.")
    parser.addoption(
        "--on",
        choices=support.GPUS,
        help="Run every model on CUDA, or on WebGPU or OpenCL with the knobs of such a GPU.",
    )
    parser.addoption("--gpu", action="store_true", help="Use NVIDIA's driver, not the emulator.")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    if config.getoption("--gpu"):
        onnxjit.devices.get("cuda:0")  # says what is missing
    elif emulator and shutil.which(emulator.COMPILER):
        emulator.install()
    config.addinivalue_line("filterwarnings", "ignore:onnxjit has not run on a GPU")
    config.addinivalue_line("markers", "opencl: needs a driver, though it may not open one itself")
    if NO_OPENCL and config.getoption("--on") in support.SHAPES:
        raise pytest.UsageError(f"--on needs OpenCL, but {SKIPPED_OPENCL}.")
    if NO_OPENCL:
        skip_what_opens_opencl()


def skip_what_opens_opencl():
    open_device = discovery._open

    def open_or_skip(name, *others):
        if name.startswith("opencl"):
            pytest.skip(SKIPPED_OPENCL)
        return open_device(name, *others)

    discovery._open = open_or_skip


LEFT_OUT = {
    "discrete-gpu": "other_forms attention results_have_the_same_bits_at_any_thread_count band "
    "few_queries_and_a_cache quantized_band narrow_groups support_vector_machines "
    "the_option_makes_zeros_of_them",
    "opencl": "recurrent_layers weights_of_a_few_bits_stay_packed one_plan_resizes_by_any_scale "
    "a_cast_is_the_same_in_a_kernel_as_when_folded a_count_of_zero_compiles_nothing functions",
}
"""The tests that compile longest for a device. They take it only under `--on` or `--every-case`."""

SAMPLED = {
    "discrete-gpu": "every_engine_at_every_knob convolution programs_on_a_gpu matmul reductions "
    "quantized_products_are_exact_in_every_form convolutions_along_lines products "
    "depthwise_pools_adds_and_concatenations_work_on_bytes blocks_of_weights_times_int8 "
    "convolution_is_correlation_with_the_window_flipped matmul_in_other_types",
    "opencl": "one_plan_covers_an_empty_and_a_filled_cache every_mode_at_every_edge "
    "a_row_with_every_key_masked_leaves_the_others_alone an_addend_is_not_a_bias "
    "bytes_are_exact_and_then_rounded_and_saturated",
    "cuda": "recurrent_layers a_cast_is_the_same_in_a_kernel_as_when_folded functions "
    "one_plan_covers_an_empty_and_a_filled_cache weights_of_a_few_bits_stay_packed "
    "bytes_are_exact_and_then_rounded_and_saturated",
    "16-lanes": "quantized_products_are_exact_in_every_form quantized_band "
    "blocks_of_weights_times_int8",
}
"""Likewise, but every fifth case of these stays."""


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    cases = collections.defaultdict(itertools.count)

    def is_left(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        name = item.originalname.removeprefix("test_")
        for device in (str(given.get(x)) for x in (*DEVICE_FIXTURES, "device")):
            if name in SAMPLED.get(device, "").split():
                return bool(next(cases[item.path, name, device]) % 5)
            if name in LEFT_OUT.get(device, "").split():
                return True
        return False

    if not config.getoption("--on"):
        left = {} if config.getoption("--every-case") else dict.fromkeys(filter(is_left, items))
        config.hook.pytest_deselected(items=list(left))
        items[:] = [item for item in items if item not in left]
        for item in items:
            if item.path.name == "test_onnx_cases.py":  # a worker takes 9 s to make the cases
                item.add_marker(pytest.mark.xdist_group("cases"))


def pytest_runtest_setup(item):
    """A test that leaves OpenCL to another process has the marker, or the word in a parameter."""
    parameters = item.name.partition("[")[2].lower()
    if NO_OPENCL and (item.get_closest_marker("opencl") or "opencl" in parameters):
        pytest.skip(SKIPPED_OPENCL)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except onnxjit.Error as error:
        if item.config.getoption("--on") in adapters.FORMS and "has no float64" in str(error):
            pytest.skip("WebGPU has no float64")
        if item.config.getoption("--on") in adapters.FORMS and "loops short" in str(error):
            pytest.skip("Mesa 22 cuts long loops short")
        raise


def report_engines(terminalreporter):
    """Prints how many of the random graphs of each form had a kernel of each engine."""
    reports = terminalreporter.stats.get("passed", [])
    rows = sorted(value for x in reports for key, value in x.user_properties if key == "engines")
    names = sorted({name for *_, reached in rows for name in reached})
    if rows:
        terminalreporter.section("random graphs that reached each engine", "-")
        terminalreporter.line(" " * 32 + "".join(f"{x[-9:]:>10}" for x in ("graphs", *names)))
    for form, count, reached in rows:
        counts = (count, *(reached.get(name, 0) for name in names))
        terminalreporter.line(f"{form:32}" + "".join(f"{n:10}" for n in counts))


def pytest_terminal_summary(terminalreporter):
    report_engines(terminalreporter)
    skipped = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])]
    if count := sum(adapters.SKIPPED in text for text in skipped):
        title = f"WEBGPU WAS NOT TESTED: {count} tests were skipped, since {adapters.SKIPPED}"
        terminalreporter.section(title, "!", red=True, bold=True)
    if NO_OPENCL:
        count = sum(SKIPPED_OPENCL in text for text in skipped)
        title = f"OPENCL WAS NOT TESTED: {count} tests were skipped, since {SKIPPED_OPENCL}"
        terminalreporter.section(title, "!", red=True, bold=True)
        if opencl_driver.RECORD.exists():
            terminalreporter.line(opencl_driver.RECORD.read_text())


def pytest_generate_tests(metafunc):
    """PoCL compiles slowly, so each test gets one set of knobs. `make test-opencl` takes all."""
    only = metafunc.config.getoption("--on")
    for fixture, usual in DEVICE_FIXTURES.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [only] if only else usual, indirect=True)


@pytest.fixture(autouse=True)
def chosen_device(request, use_device):
    use_device(request.config.getoption("--on") or "cpu")


@pytest.fixture
def any_device(request, use_device):
    use_device(request.param)
    return request.param


@pytest.fixture
def cpu_and_gpu(request, use_device):
    use_device(request.param)
    return request.param


@pytest.fixture
def any_target(request, monkeypatch, use_device):
    """Generates code in the shapes that AVX-512, NEON and GPUs get, for this machine to run."""
    if request.param in support.GPUS:
        use_device(request.param)
    elif request.param != "cpu":
        _with_lanes(monkeypatch, int(request.param.split("-")[0]))
    return request.param


@pytest.fixture
def any_processor(request, monkeypatch):
    if request.param == "4-lanes":
        _with_lanes(monkeypatch, 4)


def _with_lanes(monkeypatch, lanes):
    host = target.host_target()
    shaped = target.Target(host.triple, host.cpu, host.features, 4 * lanes, registers=32)
    monkeypatch.setattr(target, "host_target", lambda: shaped)


@pytest.fixture
def sine_on_host(monkeypatch):
    """Takes the lowerings of Sin and Cos away, so that they become host tasks."""

    def refuse(g, x):
        raise Unsupported("it has no kernel")

    for name in ("Sin", "Cos"):
        monkeypatch.setitem(OPERATORS, name, dataclasses.replace(OPERATORS[name], function=refuse))


@pytest.fixture
def wide_vectors(monkeypatch):
    """Gives every machine the choices that one with AVX-512 makes."""
    _with_lanes(monkeypatch, 16)


@pytest.fixture
def allocations(monkeypatch):
    """A list of the sizes that OpenCL is asked for."""
    import pyopencl

    sizes, buffer = [], pyopencl.Buffer
    monkeypatch.setattr(pyopencl, "Buffer", lambda *a: sizes.append(a[2]) or buffer(*a))
    return sizes


@pytest.fixture
def prefer_engines(monkeypatch):
    """Makes later sessions take these engines, with these knobs, wherever they can."""

    def prefer(*names, **knobs):
        def choose(_, menu):
            able = [name for name in names if name in menu.applicable()]
            return EngineChoice(able[0], knobs) if able else EngineChoice()

        monkeypatch.setattr(StoredTuning, "__call__", choose)

    return prefer


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows with each plan compiled, or attempted."""
    from onnxjit.execution import compiling

    calls, compile_model = [], compiling.compile_model
    monkeypatch.setattr(compiling, "compile_model", lambda *a: calls.append(1) or compile_model(*a))
    return calls
