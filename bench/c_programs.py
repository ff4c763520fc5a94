"""Exports models, builds C++ programs on ONNX Runtime's headers, and steers `c_api.cc`."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from bench.models import CACHE

DRIVER = Path(__file__).with_name("c_api.cc")


def export(folder: Path, *arguments: object) -> Path:
    command = [sys.executable, "-m", "onnxjit", "export", "-o", folder, *arguments]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return folder


def _headers() -> Path:
    if not (home := CACHE / "onnxruntime-cpp").exists():
        command = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--prefix", home]
        channel = "--override-channels", "--channel", "conda-forge"
        subprocess.run([*command, *channel, "onnxruntime-cpp>=1.24=*cpu"], check=True)
    return next(home.glob("include/**/onnxruntime_cxx_api.h")).parent


def build(source: Path, library: Path, program: Path, compiler: Sequence[str] = ("c++",)) -> Path:
    flags = "-std=c++17", "-O1", "-pthread", "-I", _headers(), "-L", library, "-lonnxruntime"
    subprocess.run([*compiler, source, *flags, "-o", program], check=True)
    return program


def peer_library() -> Path:
    """A folder with the library of ONNX Runtime's wheel, under the name that programs ask for."""
    import onnxruntime

    (link := CACHE / "onnxruntime-library/libonnxruntime.so.1").parent.mkdir(
        parents=True, exist_ok=True
    )
    link.unlink(missing_ok=True)
    link.symlink_to(next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")))
    return link.parent


def write_feeds(folder: Path, feeds: Sequence[dict[str, np.ndarray]]) -> None:
    for number, feed in enumerate(feeds):
        code = onnx.helper.np_dtype_to_tensor_dtype
        rows = ((name, code(x.dtype), x.ndim, *x.shape) for name, x in feed.items())
        (folder / f"feed{number}.txt").write_text("\n".join(" ".join(map(str, x)) for x in rows))
        (folder / f"feed{number}.bin").write_bytes(b"".join(x.tobytes() for x in feed.values()))


class Client:
    """A process of the driver, with the library in one folder."""

    def __init__(self, command: Sequence, library: Path, model: Path, folder: Path, threads=2):
        self._folder, found_in = (
            folder,
            dict.fromkeys(("LD_LIBRARY_PATH", "WINEPATH"), str(library)),
        )
        self.process = subprocess.Popen(
            list(map(str, (*command, model, threads, folder))),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | found_in | {"ORT_DISABLE_TELEMETRY": "1"},
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def call(self, command: str, number: float = 0) -> float:
        print(command, number, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.stderr.read()} It ended with {self.process.wait()}.")
        return float(answer)

    def outputs(self, like: Sequence[np.ndarray], feed: int = 0) -> list[np.ndarray]:
        self.call("save", feed)
        with (self._folder / "outputs.bin").open("rb") as file:
            found = [np.fromfile(file, x.dtype, x.size).reshape(x.shape) for x in like]
            if file.read():
                raise RuntimeError("The outputs are larger than expected.")
        return found
