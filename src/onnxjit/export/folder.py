"""Writes the folder of a library. Nothing in it changes until all of its files are complete."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxjit.devices.cpu.levels import Platform
from onnxjit.errors import Error, Fail
from onnxjit.export.catalog import Catalog
from onnxjit.export.formats import elf, macho, pe
from onnxjit.export.formats.contents import Contents
from onnxjit.export.library.table import module_for
from onnxjit.export.rehearsal import Rehearsal
from onnxjit.storage import digests
from onnxjit.storage.cache import Cache
from onnxjit.storage.kernels import KernelCache
from onnxjit.system import host

_FORMATS = {"linux": elf.write, "windows": pe.write, "macos": macho.write}


def write(
    models: Iterable[tuple[Path, Rehearsal]], platform: Platform, folder: Path
) -> dict[str, int]:
    """Gives the size of each file. The models are taken one at a time, so that one is in memory."""
    if platform.system == "macos":
        macho.require_linker()
    catalog, store = Catalog(platform), KernelCache(cache) if (cache := Cache.current()) else None
    with _staged(folder) as stage:
        for path, rehearsal in models:
            if not (weights := stage / _weights_name(path, rehearsal)).exists():  # or it came twice
                catalog.add(path, rehearsal, weights)
            del rehearsal
        contents = Contents(module_for(platform, tuple(catalog.math)), *catalog.finish(), store)
        for name, content in _FORMATS[platform.system](contents, platform.machine).items():
            (stage / name).write_bytes(content)
        if store:
            store.store()
        return {file.name: file.stat().st_size for file in sorted(stage.iterdir())}


def _weights_name(path: Path, rehearsal: Rehearsal) -> str:
    """Many models are called model.onnx, so the name has some of the digest too."""
    source, locations = rehearsal.variants.source, rehearsal.variants.summary.locations
    digest = digests.of_text(*map(source.digest, (None, *locations)))
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', path.stem)[:60]}-{digest[:8]}.weights"


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """The files replace any old ones by renaming, so that processes which have those go on."""
    is_new = False
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as stage:
            yield Path(stage)
            for file in sorted(Path(stage).iterdir(), key=lambda x: x.suffix != ".weights"):
                host.replace(file, folder / file.name, spare=folder / f".{file.name}.old")
    except Error:
        raise
    except OSError as error:
        raise Fail(f"Cannot write to {str(folder)!r}: {error.strerror}.") from error
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # unless it has files
