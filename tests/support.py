"""Builds small models, runs them, and gets independent answers to compare with."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
import sys

import adapters
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxjit
from onnxjit.api.state import SessionState
from onnxjit.compiler import target
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import Witness, lower
from onnxjit.compiler.graph.interpreter import interpret
from onnxjit.compiler.passes.flow import enclose_loops
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.host import Host
from onnxjit.storage.source import Source
from onnxjit.system import host

CPU, OPENCL, CUDA, WEBGPU = (
    f"{kind}ExecutionProvider" for kind in ("CPU", "OpenCL", "CUDA", "WebGpu")
)

PROVIDERS = None
"""What `load` takes by default. The fixture `use_device` sets it."""

_GPU = {"serial": False, "vector_bytes": 16, "group": 256, "shared_bytes": 32768}
SHAPES = {
    "opencl": {},
    "discrete-gpu": _GPU | {"units": 4, "fast_shared": True, "shares_memory": False},
    "large-gpu": _GPU | {"units": 128, "fast_shared": True, "shares_memory": False},
    "mobile-gpu": _GPU | {"units": 4, "fast_shared": False, "group": 64},
}
"""Properties that give the kernels of such a device, which any driver can then run."""

GPUS = [*SHAPES, *adapters.FORMS, "cuda", "cuda:1", "cuda:2"]
"""The emulator's first GPU is an Ampere, its second a Turing, and its third a Hopper."""


def device(name):
    """Skips the test where it is missing, as CUDA is without a C++ compiler for its emulator."""
    if name in adapters.FORMS:
        return adapters.device(name)
    try:
        return onnxjit.devices.get(name)
    except onnxjit.Error as error:
        if name == "opencl:0":
            raise
        pytest.skip(str(error))


def forbid(address):
    """Makes any access to the page there fatal."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert host.libc.mprotect(*page, 0) == 0


class Fenced:
    """An array of 0xFF bytes (NaN as floats), with more before it and a forbidden page after."""

    def __init__(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        end = size + 256 + -(size + 256) % mmap.PAGESIZE
        pages = host.map_pages(end + mmap.PAGESIZE)
        content = np.frombuffer(pages, np.uint8, end)
        content[:] = 0xFF
        forbid(content.ctypes.data + end)
        self._before = content[: end - size]
        self.array = content[end - size :].view(dtype).reshape(shape)

    def check(self):
        assert (self._before == 0xFF).all(), "a kernel wrote before the start of a buffer"


def fenced(array):
    copy = Fenced(array.shape, array.dtype).array
    copy[...] = array
    return copy


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


class Net:
    """`net.Add(x, 1.0)` adds a node and gives its output's name. Other operands become
    initializers: Python floats as float32, and Python ints as int64."""

    def __init__(self, opset=21, prefix=""):
        self.opset, self.prefix = opset, prefix
        self.graph = helper.make_graph([], "test", [], [])

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.graph.input.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"{self.prefix}c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, name=None, **attributes):
            name = name or f"{self.prefix}{operator.lower()}{len(self.graph.node)}"
            operands = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            results = [f"{name}:{i}" for i in range(outputs)]
            node = helper.make_node(operator, operands, results, name, **attributes)
            self.graph.node.append(node)
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        """With no outputs named, the last node's."""
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(d, 1) for d in {n.domain for n in self.graph.node} - {""}]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=10)
        names = outputs or self.graph.node[-1].output
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return model

    def body(self, *outputs):
        """As a subgraph. Its names must differ from those around it."""
        self.graph.output.extend(onnx.ValueInfoProto(name=self.Identity(x)) for x in outputs)
        return self.graph

    def session(self, *outputs, **options):
        return load(self.model(*outputs), **options)


def waiting_session(model, options):
    """The plans of a model whose runs all share their states, as a generator's do."""
    state = SessionState(options, ["CPUExecutionProvider"], None)
    state.settings = dataclasses.replace(state.settings, waits_for_a_run=True)
    state.open(model.SerializeToString(), state.start_providers())
    return state.variants


def load(model, strict=True, threads=2, quiet=False, providers=None, **more):
    options = onnxjit.SessionOptions(
        strict=strict, intra_op_num_threads=threads, log_severity_level=3 if quiet else -1, **more
    )
    return onnxjit.InferenceSession(model.SerializeToString(), options, providers or PROVIDERS)


def run(session, **feed):
    return session.run(None, {name: fenced(np.asarray(value)) for name, value in feed.items()})


def one_node(operator, *inputs, opset=21, constants=(), symbolic=False, outputs=1, **attributes):
    """A model of one node and its feed. `constants` are the positions of initializers."""
    net, feed, operands = Net(opset), {}, []
    for position, value in enumerate(inputs):
        if isinstance(value, np.ndarray) and position not in constants:
            feed[f"x{position}"] = value
            shape = [None] * value.ndim if symbolic and position == 0 else value.shape
            value = net.input(f"x{position}", shape, value.dtype)
        operands.append(value)
    getattr(net, operator)(*operands, outputs=outputs, **attributes)
    return net.model(), feed


def apply(operator, *inputs, **attributes):
    model, feed = one_node(operator, *inputs, **attributes)
    return run(load(model), **feed)[0]


def flushes():
    """Whether the device under test takes subnormal numbers for 0, as WebGPU allows."""
    return bool(PROVIDERS) and PROVIDERS[0][0] == WEBGPU and _adapter_flushes()


@functools.cache
def _adapter_flushes():
    return not apply("Add", *np.float32([[1e-40]] * 2)).any()


def as_held(x):
    """The numbers, with 0 for those that the device under test would flush."""
    return np.where(abs(x) < np.finfo(x.dtype).tiny, 0 * x, x) if flushes() else x


def onnxruntime_result(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def unfused_result(model, feed):
    """The primitives as the frontend made them, evaluated one by one in NumPy."""
    graph = lower(Model(Source(model.SerializeToString())), Witness(feed)).graph
    return list(interpret(enclose_loops(graph), feed).values())


def assert_close(actual, expected, tolerance=2e-5, floor=0):
    """A float may differ by `tolerance` of its own size, plus that of a small one among its kind.

    The second part is for sums that cancel. It is the lower quartile of the sizes other than 0, so
    that large values cannot hide errors in small ones. Where most values cancel, `floor` gives it.
    """
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
            small = max(np.quantile(sizes, 0.25, method="lower") if sizes.size else 1e-30, floor)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * small)
        else:
            np.testing.assert_array_equal(got, wanted)


def error(got, wanted):
    """The relative L2 distance."""
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def in_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def check(model, feed, tolerance=2e-5, floor=0, **options):
    """Asserts that the compiled model agrees with ONNX Runtime, and returns its session."""
    session = load(model, **options)
    assert_close(run(session, **feed), onnxruntime_result(model, feed), tolerance, floor)
    return session


def without_features(monkeypatch, lacks):
    """Compiles for this processor, less the features whose names begin with one of these words."""
    host, starts = target.host_target(), tuple(lacks.split())
    features = filter(None, host.features.split(","))
    found = {x[1:]: x[0] == "+" and not x[1:].startswith(starts) for x in features}
    older = target.describe(host.triple, host.cpu, target.usable_features(found, host.is_arm))
    monkeypatch.setattr(target, "host_target", lambda: older)


def engines(session):
    return [t.engine for t in session.explain().tasks if t.engine not in ("upload", "download")]


@contextlib.contextmanager
def python_inside_runs():
    """Gives a list of the Python functions that the interpreter calls on this thread."""
    starters, calls = {Executable.run_unchecked.__code__, Host.interpret.__code__}, []

    def note(frame, event, _):
        if event == "call" and frame.f_back.f_code in starters:
            calls.extend({frame.f_code.co_name} - {"<listcomp>"})

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


class Watched:
    """Run options that count how often their flag is read, and set it after so many times."""

    def __init__(self, patience=math.inf):
        self.reads, self._patience = 0, patience

    @property
    def terminate(self):
        self.reads += 1
        return self.reads > self._patience
