"""The emulator finds the faults that the other tests count on it for."""

import ctypes
import signal

import emulator
import numpy as np
import pytest
import support
from cuda.bindings import driver as cu
from emulator.translate import to_host

from onnxjit.compiler.language.intrinsics import INTRINSICS
from onnxjit.compiler.render import ptx
from onnxjit.compiler.render.cuda import Cuda
from onnxjit.devices import Module
from onnxjit.devices.device import backend_of

pytestmark = pytest.mark.usefixtures("emulated")


def launch(gpu, body, size=64, preamble=""):
    x = gpu.zeros(size, np.float32)
    module = Module(f"{preamble}__global__ void bad(float *x) {{ {body} }}", "cuda")
    module["bad"](x, grid=2, block=64).wait()
    return x.numpy()


@pytest.mark.parametrize(
    ("body", "words"),
    [("x[63] = 1;", "wrote outside"), ("if (threadIdx.x) __syncthreads();", "part of a block")],
)
def test_faults_in_kernels_are_reported(gpu, body, words):
    launch(gpu, body, size=63)
    assert words in emulator.findings()


@pytest.mark.parametrize(("barrier", "right"), [("", False), ("__syncthreads();", True)])
def test_a_missing_barrier_gives_nan(gpu, barrier, right):
    body = f"__shared__ float s[64]; int i = threadIdx.x; s[i] = 1; {barrier} x[i] += s[0];"
    assert (launch(gpu, body) == 2).all() == right


@pytest.mark.parametrize(
    ("body", "death"),
    [
        ("x[0] = x[64];", signal.SIGSEGV),
        ("__shared__ float s[60]; s[threadIdx.x] = 1; x[0] = s[1];", signal.SIGSEGV),
        ("*(float4 *)(x + 1) = float4{};", (signal.SIGILL, signal.SIGTRAP)),
    ],
)
def test_a_stray_access_is_fatal(body, death, in_new_process):
    module = f"Module('__global__ void bad(float *x) {{ {body} }}', 'cuda')"
    script = f"onnxjit.devices.{module}['bad'](gpu().zeros(64, 'f4'), grid=1, block=64).wait()"
    assert -in_new_process(script, check=False).returncode in np.atleast_1d(death)


COPY = """
__shared__ __align__(16) float s[256];
float *mine = s + 4 * threadIdx.x, *source = x + 4 * threadIdx.x;
copy_async((unsigned *)mine, (unsigned *)source, false); commit_copies();
wait_for_copies_{pending}(); float seen = *mine; wait_for_copies_0();
if (blockIdx.x) *source = seen + 1;
"""


@pytest.mark.parametrize(("pending", "right"), [(1, False), (0, True)])
def test_an_asynchronous_copy_lands_only_at_its_wait(gpu, pending, right):
    body = COPY.format(pending=pending)
    preamble = Cuda().preamble(backend_of(gpu).traits, body)
    assert (launch(gpu, body, 256, preamble)[::4] == 1).all() == right


PRODUCT = """
__shared__ __align__(1024) unsigned s[1024];
copy_async(s + 4 * threadIdx.x, (unsigned *)x, true); commit_copies(); wait_for_copies_0();
show_to_products(); __syncthreads(); begin_products();
wgmma_float16_32({}, matrix_address(s) + (1ull << 62), {});
commit_products(); wait_for_products(); __syncthreads();
"""


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        ("show_to_products();", "without a proxy fence"),
        ("begin_products();", "lacks its fence"),
        ("wait_for_products();", "in flight"),
    ],
)
def test_a_wgmma_out_of_order_is_reported(missing, words):
    gpu = support.device("cuda:2")
    preamble = Cuda().preamble(backend_of(gpu).traits, PRODUCT)
    launch(gpu, PRODUCT.replace(missing, ""), preamble=preamble)
    assert words in emulator.findings()


@pytest.mark.parametrize(("stride", "conflicts", "used"), [(1, 0, 1), (2, 1, 0.5), (32, 31, 0.125)])
def test_conflicts_and_sectors_are_counted(gpu, stride, conflicts, used):
    access = f"s[threadIdx.x * {stride}] = x[threadIdx.x * {stride}];"
    # NVRTC drops the access, and the emulator finds a source by its cubin, so those must differ.
    own = f"if (blockIdx.x == 100) x[0] = {stride};"
    with emulator.counting() as counts:
        launch(gpu, f"__shared__ float s[2048]; {own} {Cuda.main_loop} {{ {access} break; }}", 2048)
    (found,) = counts.values()
    assert (found.conflicts / found.requests, found.used / found.fetched) == (conflicts, used)


@pytest.mark.parametrize("name", INTRINSICS)
def test_each_intrinsic_has_a_meaning(name):
    assert "asm" not in to_host(ptx.function(name, Cuda().type), "")


def test_misuse_of_the_driver_is_reported(gpu):
    driver, host = backend_of(gpu)._driver, (ctypes.c_char * 8)()
    assert cu.cuMemAlloc(8)[0] and "no context" in emulator.findings()
    with driver:
        address, stream = driver.call(cu.cuMemAlloc, 8), driver.new_stream()
        assert cu.cuMemcpyDtoHAsync(host, address, 9, stream)[0]
        assert "passes the end" in emulator.findings()
        driver.call(cu.cuMemcpyDtoHAsync, host, address, 8, stream)
        assert host.raw == bytes(8)  # nothing has waited for it
        driver.call(cu.cuMemFree, address)
        driver.call(cu.cuStreamSynchronize, stream)
        assert "freed before" in emulator.findings()
        driver.call(cu.cuStreamDestroy, stream)
        assert cu.cuStreamSynchronize(stream)[0] and "not valid" in emulator.findings()
