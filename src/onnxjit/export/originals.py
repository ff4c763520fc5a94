"""Notes what the library needs in order to recognise a model's files."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.compiler.render import llvm
from onnxjit.compiler.render.objects import Object, compile_objects
from onnxjit.compiler.target import describe, host_target
from onnxjit.devices.cpu.levels import Platform
from onnxjit.devices.cpu.linker import Image, link
from onnxjit.devices.cpu.memory import address_of
from onnxjit.execution.variants import Variants
from onnxjit.export.library.digests import digest
from onnxjit.export.library.language import Unit

_READ = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


@functools.cache
def _native_digest() -> tuple[Callable[..., int], Image]:
    unit, target = Unit(Platform("", "", ())), describe(host_target().triple, "", "")
    symbol = unit.need(digest)
    compile_objects([compiled := Object(llvm.render(unit.functions.values(), target), target)])
    image = link([compiled.code], [[symbol]])
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, _READ, *[ctypes.c_int64] * 3)
    return kind(image.addresses[0][symbol]), image


def _described(path: Path, location: str, content: bytes | memoryview) -> dict[str, Any]:
    array = np.frombuffer(content, np.uint8)
    read = _READ(lambda start, offset, _: start + offset)
    sample, whole = (_native_digest()[0](read, address_of(array), array.size, x) for x in (1, 0))
    stamp = {"size": array.size, "modified": path.stat().st_mtime_ns // 1000}
    return {"location": location, "sample": sample, "whole": whole, **stamp}


def files_of(variants: Variants, path: Path) -> Iterator[dict[str, Any]]:
    """The fields of `File` records. The source gives only the bytes that were compiled."""
    source = variants.source
    yield _described(path, "", source.view())
    for location, _ in source.data_files(variants.summary.locations):
        data = path.parent / location
        yield _described(data, location, source.external(location, 0, data.stat().st_size))
