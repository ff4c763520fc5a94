"""The steps of the manual's Dockerfile, taken in a temporary folder and without Docker."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PROGRAMS = Path(__file__).with_name("programs.py")

APP = """
import importlib.metadata, json, os, sys
from magika import Magika

label = Magika().identify_bytes(json.dumps(list(range(999))).encode()).output.label
print(label, os.getuid(), "llvmlite" in sys.modules, importlib.metadata.version("onnxruntime"))
"""


def as_user(name):
    return {"user": name, "group": "nogroup", "extra_groups": []} if name else {}


def base_python():
    """One that every user can run, which one in root's home is not."""
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        try:
            subprocess.run([python, "-c", "import tomllib"], check=True, **as_user("nobody"))
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    pytest.skip("this takes root, and a Python 3.11 or later that other users can run")


class Image:
    def __init__(self, folder):
        self.folder, self.user, self.command = folder, None, None
        self.environment = {x: y for x, y in os.environ.items() if not x.startswith("PYTHON")}

    def run(self, line, user=None, **variables):
        how = {"cwd": self.folder, "env": self.environment | variables, "umask": 0o022}
        done = subprocess.run(line, capture_output=True, text=True, **how, **as_user(user))
        assert not done.returncode, done.stdout + done.stderr
        return done

    def step(self, verb, rest):
        match verb, shlex.split(rest):
            case "FROM", _:
                self.run([base_python(), "-m", "venv", "python"])
                self.environment["PATH"] = f"{self.folder}/python/bin:{os.environ['PATH']}"
            case "WORKDIR", [path]:
                assert path == str(self.folder)
            case "COPY", ["onnxjit", target]:
                shutil.copytree(ROOT / "src", self.folder / target / "src")
                for name in ("pyproject.toml", "README.md"):
                    shutil.copy(ROOT / name, self.folder / target)
            case "COPY", ["app.py", "."]:
                (self.folder / "app.py").write_text(APP)
            case "ENV", settings:
                self.environment |= dict(x.split("=") for x in settings)
            case "RUN", _:
                self.run(["sh", "-c", rest], self.user)
            case "USER", [name]:
                self.user = name
            case "CMD", _:
                self.command = json.loads(rest)
            case _:
                pytest.fail(f"This test cannot take the step {verb} {rest}")


@pytest.fixture(scope="module")
def image():
    page = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    (dockerfile,) = re.findall(r"(?s)```text\n(FROM .*?)```", page)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        built = Image(Path(folder))
        for line in dockerfile.replace("/app", folder).splitlines():
            if line and not line.startswith("#"):
                built.step(*line.split(" ", 1))
        yield built


def test_another_user_starts_from_the_cache(image):
    done = image.run(image.command, image.user)
    assert done.stdout.split() == ["json", "65534", "False", "1.32.0"] and not done.stderr
    listed = json.loads(image.run(["onnxjit", "cache", "--json"], image.user).stdout)
    assert len(listed["plans"]) == 1 and not listed["unused"] and not listed["problem"]


def test_a_native_program_is_reported(image):
    done = image.run(["onnxjit", "exec", "magika", "app.py"], image.user)
    assert "python" in done.stdout.lower() and "the alias was not used" in done.stderr


def test_later_clients_leave_it_out_too_and_run_with_no_onnxruntime_at_all(image, tmp_path):
    image.run(["pip", "install", "fastembed"])
    image.run(["pip", "check"])
    assert not list(image.folder.rglob("onnxruntime_pybind11_state*"))
    image.run(["pip", "uninstall", "--yes", "onnxruntime"])
    program = [PROGRAMS, "fastembed", tmp_path]
    ours = image.run(["onnxjit", "exec", "--strict", *program], ONNXJIT_CACHE="off")
    theirs = image.run([sys.executable, *program])
    ours, theirs = (json.loads(x.stdout)["numbers"] for x in (ours, theirs))
    assert len(ours) == 768 and ours == pytest.approx(theirs, abs=1e-4)
