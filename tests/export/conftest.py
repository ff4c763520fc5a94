import functools
import json
import sys

import onnx
import pytest
from c_client import Api
from typer.testing import CliRunner

from onnxjit.cli.main import app
from onnxjit.compiler.target import host_target

LIBRARY = {"win32": "onnxruntime.dll", "darwin": "libonnxruntime.dylib"}.get(
    sys.platform, "libonnxruntime.so"
)
LEVEL = "neon" if host_target().is_arm else "avx2" if host_target().has("avx2") else "sse4"


class Exported:
    """Models that are saved under their names, and their library for one level."""

    def __init__(self, folder, models, *flags, level=LEVEL):
        self.paths, self.folder = {name: folder / f"{name}.onnx" for name in models}, folder / "out"
        for name, model in models.items():
            if model is not None:
                onnx.save(model, self.paths[name])
        target = ["--target", level] if level else []
        command = ["export", *self.paths.values(), "-o", self.folder, "--json", *target, *flags]
        done = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
        self.report = json.loads(done.stdout)
        self.library = self.folder / LIBRARY

    @functools.cached_property
    def api(self):
        return Api(self.library)

    def session(self, name, **options):
        return self.api.session(self.paths[name], **options)

    def plans(self, name):
        return self.report["models"][list(self.paths).index(name)]["plans"]


@pytest.fixture(scope="session")
def exported():
    return Exported
