"""Makes stray accesses show in every test: buffers end at a forbidden page and start as NaN."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import hypothesis
import numpy as np
import pytest
from support import Fenced

from onnxjit.compiler import target
from onnxjit.devices.cpu import memory
from onnxjit.runtime import executable

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fenced_memory(request, monkeypatch):
    if request.node.get_closest_marker("real_memory"):
        yield
        return
    blocks = []

    def allocate(shape, dtype):
        blocks.append(Fenced(shape, dtype))
        if len(blocks) > 256:
            blocks.pop(0).check()
        return blocks[-1].array

    def reserve(self, size):
        self.bytes = allocate((size,), np.uint8)
        return memory.address_of(self.bytes)

    monkeypatch.setattr(executable, "allocate", allocate)
    monkeypatch.setattr(memory.Growable, "reserve", reserve)
    yield
    for block in blocks:
        block.check()


@pytest.fixture(params=["host", "16 lanes", "4 lanes"])
def any_width(request, monkeypatch):
    """Generates code in the shape that AVX-512 and NEON get, for this machine's instructions."""
    host = target.host_target()
    if request.param != "host":
        width = 4 * int(request.param.split()[0])
        shaped = target.Target(host.triple, host.cpu, host.features, width, registers=32)
        monkeypatch.setattr(target, "host_target", lambda: shaped)


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows with each plan compiled, or attempted."""
    from onnxjit.api import variants

    calls, compile_model = [], variants.compile_model
    monkeypatch.setattr(variants, "compile_model", lambda *a: calls.append(1) or compile_model(*a))
    return calls
