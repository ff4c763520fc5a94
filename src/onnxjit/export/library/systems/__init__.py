"""What the library asks of each operating system."""

from __future__ import annotations

from onnxjit.export.library.language import Writer
from onnxjit.export.library.systems.base import System
from onnxjit.export.library.systems.linux import Linux
from onnxjit.export.library.systems.macos import MacOs
from onnxjit.export.library.systems.windows import Windows

_SYSTEMS: dict[str, System] = {"linux": Linux(), "windows": Windows(), "macos": MacOs()}


def system_of(f: Writer) -> System:
    return _SYSTEMS[f.unit.platform.system]
