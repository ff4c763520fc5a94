"""`import onnxruntime` under `onnxjit.install()` and `onnxjit exec`."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distributions

import onnx
import pytest
from support import Net, normal

from onnxjit.api import alias

EXEC = sys.executable, "-m", "onnxjit", "exec"
UNUSED = "the alias was not used"


def execute(*command, **how):
    return subprocess.run([*EXEC, *map(str, command)], capture_output=True, text=True, **how)


@pytest.fixture
def path(tmp_path):
    net = Net()
    net.MatMul(net.input("x", ["batch", 30]), normal(30, 40))
    onnx.save(onnx.shape_inference.infer_shapes(net.model()), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


PROGRAM = """
import importlib.util, multiprocessing, pathlib, sys
import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

def work(path):
    session = onnxruntime.InferenceSession(path)
    try:
        session.run(None, {"x": np.ones(3)})
    except InvalidArgument:
        native = "onnxruntime_pybind11" in pathlib.Path("/proc/self/maps").read_text()
        return type(session).__module__.split(".")[0], native

if __name__ == "__main__":
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(sys.argv[1], sys.argv[2])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(work(sys.argv[2]), pool.apply(work, sys.argv[1:2]), sys.argv[3:])
    assert importlib.util.find_spec("onnxruntime") and onnxruntime.__version__ >= "1.19"
    sys.exit(7)
"""


def test_exec_holds_in_children_and_keeps_the_offline_tools(path):
    path.with_name("their script.py").write_text(PROGRAM)
    command = [
        sys.executable,
        "-m",
        "onnxjit",
        "exec",
        "their script.py",
        "m.onnx",
        "q.onnx",
        "--help",
    ]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (
        7,
        "('onnxjit', False) ('onnxjit', False) ['--help']",
    ), done.stderr
    assert UNUSED not in done.stderr


def test_install_replaces_what_was_imported_and_keeps_the_quantizers():
    script = (
        "import onnxruntime, onnxjit; onnxjit.install(); onnxjit.install();"
        "import onnxruntime.backend;"
        "from onnxruntime.capi._pybind_state import quantize_matmul_4bits;"
        "assert onnxruntime.InferenceSession is onnxjit.InferenceSession;"
        "onnxruntime.backend.prepare"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)
    without = script.replace("import onnxruntime, ", "import ")
    subprocess.run([sys.executable, "-c", without], check=True)


WITHOUT_IT = """
import importlib.metadata, os, sys, onnxjit, onnxjit.api.alias
sys.path[:] = [x for x in sys.path if not os.path.isdir(os.path.join(x, "onnxruntime"))]
onnxjit.install()
import onnxruntime as ort
from onnxruntime.capi import build_and_package_info as built
assert "onnxjit.api.memory_info" not in sys.modules and not ort.__path__
from onnxruntime import *
assert "onnx" not in sys.modules and ModelCompiler is onnxjit.ModelCompiler
print(importlib.metadata.version("onnxruntime"), ort.__version__, ort.version, built.__version__)
"""


def test_the_alias_is_a_distribution_where_onnx_runtime_is_not():
    versions = subprocess.check_output([sys.executable, "-c", WITHOUT_IT], text=True).split()
    project = tomllib.loads((alias.FOLDER / "pyproject.toml").read_text())["project"]
    (on_the_path,) = distributions(path=[str(alias.FOLDER)])
    assert {*versions, project["version"], on_the_path.version} == {alias.VERSION}


def test_a_python_without_onnxjit_is_told_what_to_install(tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin/python"
    done = execute("sh", "-c", f"PYTHONPATH={alias.FOLDER} {python} -c 'import onnxruntime'")
    assert done.returncode == 1 and f"`{python} -m pip install PATH`" in done.stderr
    assert UNUSED in done.stderr


def test_a_program_without_the_alias_is_reported_and_keeps_its_status_and_files(tmp_path):
    read, write = os.pipe()
    script = f"echo out; echo more > /dev/fd/{write}; exit 3"
    done = execute("sh", "-c", script, pass_fds=[write], env=os.environ | {"TMPDIR": str(tmp_path)})
    os.close(write)
    with open(read) as pipe:
        assert (done.returncode, done.stdout, pipe.read()) == (3, "out\n", "more\n")
    assert UNUSED in done.stderr and "'sh'" in done.stderr and not os.listdir(tmp_path)


def test_defaults_reach_the_sessions_of_child_processes(tmp_path):
    child = "import onnxruntime as r; o = r.SessionOptions(); print(o.precision, o.skip_padding)"
    script = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    done = execute("--precision", "half", "--skip-padding", "-c", script, cwd=tmp_path)
    assert done.stdout.split() == ["half", "True"]


def test_strict_reaches_a_session_that_silences_its_warnings(tmp_path):
    net = Net(7)
    x = net.input("x", [1, 2])
    net.BatchNormalization(x, *[[1.0, 1.0]] * 4, spatial=0)  # which has no lowering
    onnx.save(net.model(), tmp_path / "m.onnx")
    script = (
        "import onnxruntime as r; r.set_default_logger_severity(3); r.InferenceSession('m.onnx')"
    )
    done = execute("--strict", "-c", script, cwd=tmp_path)
    assert done.returncode and "strict forbids" in done.stderr and UNUSED not in done.stderr


SIGNALS = """
import os, signal
awaited = signal.SIGINT, signal.SIGUSR1
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while True:
    print(signal.sigwait(awaited).name, flush=True)
"""


@contextlib.contextmanager
def in_a_terminal():
    """Yields the running command, and the terminal's end to type into."""
    keyboard, terminal = pty.openpty()
    start = "import os, sys; os.setsid(); open(os.ttyname(0)); os.execv(sys.argv[1], sys.argv[1:])"
    line = [sys.executable, "-c", start, *EXEC, "-c", SIGNALS]
    with subprocess.Popen(line, stdin=terminal, stdout=subprocess.PIPE, text=True) as command:
        try:
            assert command.stdout.readline() == "ready\n"
            yield command, keyboard
        finally:
            command.kill()
            os.close(keyboard), os.close(terminal)


def test_each_signal_reaches_the_program_once_and_its_end_is_the_commands():
    with in_a_terminal() as (command, keyboard):
        os.write(keyboard, b"\x03")
        assert command.stdout.readline() == "SIGINT\n"
        for number in (signal.SIGUSR1, signal.SIGINT):
            command.send_signal(number)
            assert command.stdout.readline() == f"{number.name}\n"
        command.terminate()
        assert command.stdout.read() == "" and command.wait() == -signal.SIGTERM


def test_killing_the_command_kills_the_program(tmp_path, monkeypatch):
    """Without a terminal, whose hangup would end the program too."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([*EXEC, "-c", SIGNALS], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        command.kill()
        assert command.stdout.read() == b""
