"""`onnxjit devices --check` reaches the engines, and tells a wrong result from a right one."""

import json

import pytest
from typer.testing import CliRunner

from onnxjit.cli import check, check_cases
from onnxjit.cli.main import app
from onnxjit.compiler.kernels.gpu import flash_attention


@pytest.fixture
def checked(monkeypatch, emulated):
    """All cases take minutes on the emulator, so `make test-cuda` runs those."""

    def run(*flags, wanted=("attention", "float16", "")):
        every = check_cases.cases(4)
        cases = [x for x in every if not wanted or (x.name, x.dtype, x.rounding) == wanted]
        monkeypatch.setattr(check, "cases", lambda _: cases)
        return CliRunner().invoke(app, ["devices", "--check", "-d", "cuda:0", *flags])

    return run


def test_each_engine_that_can_serve_a_case_is_run(checked, request):
    done = checked("--json", **{"wanted": None} if request.config.getoption("--on") else {})
    (device,) = json.loads(done.stdout)["devices"]
    reached = {name for x in device["findings"] for name in x["engines"].split(", ")}
    assert not done.exit_code and not device["failures"], done.stdout
    assert reached >= {f"{x}{y}attention" for x in ("", "tensor_") for y in ("", "flash_")}


def test_a_wrong_kernel_is_named(checked, monkeypatch):
    right = flash_attention._exp
    monkeypatch.setattr(flash_attention, "_exp", lambda k, x: right(k, x * 1.1))
    done = checked()
    wrong = [line for line in done.stdout.splitlines() if "wrong at size 7" in line]
    assert done.exit_code == 1 and len(wrong) == 2 and all("flash" in line for line in wrong)
    assert "2 of 4 checks agree" in done.stdout and "Emulated GPU, sm_86" in done.stdout
