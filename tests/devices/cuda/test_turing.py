"""Some GPUs of sm_75 have no tensor cores, which only their names tell."""

import numpy as np
import pytest
import support
from support import Net, assert_close, engines, normal, run

from onnxjit.devices.cuda import gpus
from onnxjit.devices.device import backend_of

WITHOUT = ["GeForce GTX 1660 Ti", "GeForce GTX 1650", "GeForce MX450", "T600", "Quadro T2000"]
WITH = ["Tesla T4", "Tesla T10", "T4G", "GeForce RTX 2060", "TITAN RTX", "Quadro RTX 4000", ""]


@pytest.mark.parametrize("name", WITHOUT + WITH)
def test_names(name):
    assert bool(gpus.traits(75, 24, f"NVIDIA {name}").tensor_types) == (name in WITH)


def test_a_product_of_halves_takes_fmas(emulated, use_device, monkeypatch):
    use_device("cuda:1")
    backend = backend_of(support.device("cuda:1"))
    monkeypatch.setattr(backend, "traits", gpus.traits(75, 4, "NVIDIA GeForce GTX 1660"))
    net, a, b = Net(), normal(40, 64, dtype=np.float16), normal(64, 32, dtype=np.float16)
    net.MatMul(net.input("a", a.shape, np.float16), b)
    session = net.session()
    assert engines(session)[-1] == "matmul"
    assert_close(run(session, a=a), [a @ b], 2e-3, floor=1)
