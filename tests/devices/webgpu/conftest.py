import adapters
import pytest

from onnxjit.devices import discovery


@pytest.fixture
def adapter(monkeypatch):
    """Puts a device with these properties in the first adapter's place, for one test."""

    def put(limits=(), **changes):
        monkeypatch.setitem(
            discovery._opened, "webgpu:0", made := adapters.opened(limits, **changes)
        )
        return made

    return put


@pytest.fixture(autouse=True)
def on_webgpu(request, use_device):
    chosen = request.config.getoption("--on")
    use_device(chosen if chosen in adapters.FORMS else "webgpu")
