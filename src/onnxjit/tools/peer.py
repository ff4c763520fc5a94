"""Finds the installed ONNX Runtime, which commands compare with and nothing else uses."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxjit.api import alias
from onnxjit.errors import Fail, Unavailable
from onnxjit.storage.source import Source

PEER = "onnxruntime"

IS_ALIAS = (
    "Here `import onnxruntime` gives onnxjit's alias, so onnxjit would be compared with itself. "
    "Run this without `onnxjit exec` or `onnxjit.install()`, where ONNX Runtime is installed."
)


def require_peer() -> None:
    """Raises `Unavailable` unless `import onnxruntime` would give the real one."""
    if hasattr(sys.modules.get(PEER), "__onnxjit__"):
        raise Unavailable(IS_ALIAS)
    found = importlib.util.find_spec(PEER)
    if not found or not found.origin:
        raise Unavailable("ONNX Runtime is not installed: pip install onnxruntime")
    if not alias.is_real(Path(found.origin).parent):
        raise Unavailable(IS_ALIAS)


@contextlib.contextmanager
def unpacked(source: Source, locations: Iterable[str]) -> Iterator[Path]:
    """A temporary ONNX file with its external data, for the model inside a saved plan."""
    with tempfile.TemporaryDirectory(prefix="onnxjit-") as folder:
        model = Path(folder, f"{Path(folder).name}.onnx")
        try:
            model.write_bytes(source.content())
            for location, pieces in source.data_files(locations):
                (path := Path(folder, location)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(pieces)
        except OSError as error:
            raise Fail(f"Cannot unpack {source} into {folder}: {error.strerror}.") from error
        yield model
