"""Has Zig's toolchain make a dylib, since macOS wants one that is signed."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from onnxjit.errors import Fail, printable
from onnxjit.export.formats.contents import Contents
from onnxjit.export.library.language import CATALOG, IMPORT, KERNELS, STATE, TEXTS
from onnxjit.export.library.state import STATE_BYTES

NAMES = "libonnxruntime.1.dylib", "libonnxruntime.dylib"

_TARGET = "aarch64-macos.11.0"


def require_linker() -> None:
    if not importlib.util.find_spec("ziglang"):
        raise Fail('A library for macOS needs a linker: pip install "onnxjit[export-macos]".')


def _assembly(contents: Contents) -> str:
    """It defines what the library's code names, and the functions that clients call."""

    def define(section: str, name: str, power: int, body: str) -> str:
        return f"{section}\n.private_extern _{name}\n.p2align {power}\n_{name}:\n{body}"

    module, parts = contents.module, ((".text", KERNELS), (".const", TEXTS), (".const", CATALOG))
    lines = [define(section, name, 12, f'.incbin "{name}"') for section, name in parts]
    lines += (define(".data", IMPORT + name, 3, f".quad _{name}") for name in module.imports)
    lines.append(define(".data", STATE, 7, f".space {STATE_BYTES}"))
    lines += (f".text\n.globl _{x}\n.p2align 2\n_{x}:\nb _{y}" for x, y in module.exports.items())
    return "\n".join(lines) + "\n"


def write(contents: Contents, machine: str) -> dict[str, bytes]:
    source = contents.module.source.partition("\n")[2]  # without the triple for ELF
    files = {"code.ll": source.encode(), "data.s": _assembly(contents).encode()}
    blobs = {KERNELS: contents.kernels, TEXTS: contents.module.texts, CATALOG: contents.catalog}
    command = [sys.executable, "-m", "ziglang", "cc", "-target", _TARGET, "-shared", "-O1", "-s"]
    command += "-Wno-override-module", f"-Wl,-install_name,@rpath/{NAMES[0]}", "-o", NAMES[0]
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files | blobs).items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run([*command, *files], cwd=folder, capture_output=True, errors="replace")
        if done.returncode:
            raise Fail(f"The linker failed: {printable(done.stderr[-600:])}")
        return dict.fromkeys(NAMES, Path(folder, NAMES[0]).read_bytes())
