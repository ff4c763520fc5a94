"""Device memory that other libraries own or use: through DLPack, and by its address."""

import ctypes
import gc
import weakref

import emulator
import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu
from support import Net, assert_close, normal

import onnxjit
from onnxjit import OrtValue
from onnxjit.devices.device import backend_of

pytestmark = pytest.mark.real_memory
X, W = normal(4, 8), normal(8, 8)
_DELETER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Managed(ctypes.Structure):
    """`DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", _DELETER),
    )


def _python(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = _python("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
open_capsule = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


class Library:
    """Another user of the GPU. It works on a stream of its own, and waits only to read."""

    def __init__(self, gpu):
        self.driver, self.kept, self.released = backend_of(gpu)._driver, [], 0
        with self.driver:
            self.stream = self.driver.new_stream()

    def call(self, function, *arguments):
        with self.driver:
            return self.driver.call(function, *arguments)

    def write(self, address, array):
        self.kept.append(array := np.ascontiguousarray(array))
        self.call(cu.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.stream)

    def read(self, address):
        array = np.empty_like(X)
        self.call(cu.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self.stream)
        self.call(cu.cuStreamSynchronize, self.stream)
        return array

    def tensor(self, array, offset=0, strides=None):
        address = int(self.call(cu.cuMemAlloc, array.nbytes + offset))
        self.write(address + offset, array)
        sizes = ctypes.c_int64 * array.ndim
        code = (2 if array.dtype.kind == "f" else 4), 8 * array.itemsize, 1, 0
        deleter = _DELETER(lambda _: setattr(self, "released", self.released + 1))
        layout = sizes(*array.shape), strides and sizes(*strides), offset
        self.kept.append(managed := Managed(address, (2, 0), array.ndim, code, *layout, 0, deleter))
        return Tensor(self, managed)


class Tensor:
    def __init__(self, library, managed):
        self.library, self.managed, self.address = library, managed, managed.data + managed.offset

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        if call := stream and self.library.call:
            call(cu.cuEventRecord, event := call(cu.cuEventCreate, 0), self.library.stream)
            call(cu.cuStreamWaitEvent, stream, event, 0)
        return new_capsule(ctypes.addressof(self.managed), b"dltensor", None)


@pytest.fixture(autouse=True)
def quick_collections():
    """A collection then looks only at what this test has made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def library(gpu):
    yield (made := Library(gpu))
    gc.collect()
    made.call(cu.cuStreamSynchronize, made.stream)


@pytest.fixture
def session():
    net = Net()
    net.Relu(net.MatMul(net.Neg(net.input("x", ["n", 8])), W), name="y")
    return net.session()


def expected(x):
    return [np.maximum(-x @ W, 0)]


def run_bound(session, x, y):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y:0", y)
    session.run_with_iobinding(binding)


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("as_capsule", [False, True])
def test_their_tensors_are_used_in_place_and_in_order(library, session, as_capsule, offset):
    x, y = library.tensor(X, offset), library.tensor(0 * X, offset)
    values = [OrtValue.from_dlpack(t.__dlpack__() if as_capsule else t) for t in (x, y)]
    np.testing.assert_array_equal(values[0].buffer().numpy(), X)
    assert values[0].data_ptr() == x.address and values[0].device_name() == "cuda"
    for fed in (X, -X, 2 * X):
        library.write(x.address, fed)
        run_bound(session, *values)
        assert_close([library.read(y.address)], expected(fed))
    assert not library.released
    del values
    gc.collect()
    assert library.released == 2


def test_work_on_a_queue_follows_what_they_had_queued(library, gpu):
    copy = gpu.zeros(X.shape, X.dtype)
    value = OrtValue.from_dlpack(library.tensor(X))
    gpu.queue().copy(value.buffer(), copy)
    np.testing.assert_array_equal(copy.numpy(), X)


def test_memory_is_not_freed_under_their_work(library, gpu):
    value = OrtValue.ortvalue_from_numpy(X, "cuda")
    capsule = value.__dlpack__(stream=int(library.stream))
    library.write(value.data_ptr(), X)
    del value, capsule
    gc.collect()
    gpu._allocator.spares.clear()
    gc.collect()
    assert not emulator.findings()


def test_our_values_are_complete_and_live_as_long_as_their_capsule(library, gpu):
    value = OrtValue.ortvalue_from_numpy(X, "cuda")
    assert value.__dlpack_device__() == (2, 0)
    capsule, buffer = value.__dlpack__(stream=int(library.stream)), weakref.ref(value.buffer())
    del value
    others = [gpu.zeros(X.shape, X.dtype).numpy() for _ in range(3)]
    managed = Managed.from_address(open_capsule(capsule, b"dltensor"))
    assert (managed.device[:], managed.type[:], managed.shape[:2]) == (
        [2, 0],
        [2, 32, 1, 0],
        [4, 8],
    )
    np.testing.assert_array_equal(library.read(managed.data + managed.offset), X)
    library.write(managed.data, X)  # still queued when they let go
    del capsule, managed, others
    gc.collect()
    assert buffer() is None and not gpu.zeros(X.shape, X.dtype).numpy().any()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int64, np.uint8, bool])
@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}], ids=str)
def test_types_survive(dtype, options):
    value = OrtValue.ortvalue_from_numpy(array := (X * X).astype(dtype), "cuda")
    same = OrtValue.from_dlpack(value.__dlpack__(**options))
    assert same.data_ptr() == value.data_ptr()
    np.testing.assert_array_equal(same.numpy(), array, strict=True)


def test_addresses_are_bound_even_where_they_overlap(library, session):
    both, binding = library.tensor(np.concatenate([X, X])), session.io_binding()
    for gap in (X.nbytes, 32, 0):
        library.write(both.address, X)
        binding.bind_input("x", "cuda", 0, np.float32, X.shape, both.address)
        binding.bind_output("y:0", "cuda", 0, np.float32, X.shape, both.address + gap)
        session.run_with_iobinding(binding)
        assert_close([library.read(both.address + gap)], expected(X))


def test_misuse_is_explained(library, session):
    x, binding = library.tensor(X), session.io_binding()
    used = x.__dlpack__()
    value = OrtValue.from_dlpack(used)
    for action, words in (
        (lambda: binding.bind_input("x", "cuda", 0, "f4", X.shape, X.ctypes.data), "no address"),
        (lambda: binding.bind_input("x", "cuda", 0, "f4", [1 << 30, 8], x.address), "has only"),
        (lambda: OrtValue.from_dlpack(library.tensor(X, strides=(1, 4))), "contiguous"),
        (lambda: OrtValue.from_dlpack(used), "has been used"),
    ):
        with pytest.raises(onnxjit.Error, match=words):
            action()
    with pytest.raises(BufferError, match="only shared where it is"):
        value.__dlpack__(dl_device=(1, 0))


def _torch():
    torch = pytest.importorskip("torch")
    return torch.cuda.stream(torch.cuda.Stream()), lambda x: torch.tensor(x).cuda(), torch


def _cupy():
    cupy = pytest.importorskip("cupy")
    return cupy.cuda.Stream(non_blocking=True), cupy.asarray, cupy


@pytest.mark.parametrize("start", [_torch, _cupy])
def test_real_libraries(start, session, request):
    if not request.config.getoption("--gpu"):
        pytest.skip("this takes a real GPU")
    stream, upload, module = start()
    with stream:
        x, busy = upload(X), upload(normal(4096, 4096))
        for _ in range(20):
            busy = busy @ busy * 0
        x += busy[:4, :8] + 1
        value = OrtValue.from_dlpack(x)
        y = OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cuda")
        run_bound(session, value, y)
        theirs = module.from_dlpack(y)
        assert_close([np.float32(theirs.tolist())], expected(X + 1))
        theirs += 1
        assert_close([OrtValue.from_dlpack(theirs).numpy() - 1], expected(X + 1))
        assert OrtValue.from_dlpack(theirs).data_ptr() == y.data_ptr()
