"""Reads and writes the files of a `Module`.

A `.cl` or `.cu` file is the source, in UTF-8. A `.bin` file is a zip archive, whose checksums keep
a damaged binary from the driver. It holds `module.json`, `source`, and each device's `binary/N`.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnxjit.devices.base import Binary, Parameter
from onnxjit.errors import Fail, InvalidArgument, NoSuchFile, Unimplemented
from onnxjit.files import saving

_FORMAT, _VERSION = "onnxjit-module", 1
_LANGUAGES = {".cl": "opencl", ".cu": "cuda"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_MISREAD = (KeyError, TypeError, ValueError, AttributeError)


class Contents(NamedTuple):
    source: str
    language: str
    binaries: Mapping[str, Binary]
    """The binaries, by the description of the device and its driver."""


def format_of(path: object) -> Literal["source", "binary"]:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidArgument(f"{path!r} is not a path.")
    suffix = Path(path).suffix.lower()
    if suffix not in (*_LANGUAGES, ".bin"):
        raise InvalidArgument(
            f"{os.fspath(path)!r} has an unknown file format. A module's file ends in .cl or .cu "
            "for source, or in .bin for binaries."
        )
    return "source" if suffix in _LANGUAGES else "binary"


def write_source(path: Path, source: str, language: str) -> None:
    if _LANGUAGES[path.suffix.lower()] != language:
        raise InvalidArgument(
            f"{str(path)!r} would not load as {language!r}. There are {_LANGUAGES}."
        )
    _replace(path, source.encode())


def write_binary(path: Path, contents: Contents) -> None:
    devices = [
        {
            "device": device,
            "functions": {
                name: list(map(dataclasses.asdict, parameters))
                for name, parameters in binary.functions.items()
            },
        }
        for device, binary in contents.binaries.items()
    ]
    index = {"format": _FORMAT, "version": _VERSION, "language": contents.language}
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("module.json", json.dumps(index | {"binaries": devices}))
        archive.writestr("source", contents.source)
        for number, binary in enumerate(contents.binaries.values()):
            archive.writestr(f"binary/{number}", binary.code)
    _replace(path, content.getvalue())


def _replace(path: Path, content: bytes) -> None:
    with saving("the module", path) as file:
        file.write(content)


def read(path: str | os.PathLike[str]) -> Contents:
    kind, cannot = format_of(path), f"Cannot load the module {os.fspath(path)!r}"
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        raise (NoSuchFile if missing else Fail)(f"{cannot}: {error.strerror}.") from error
    if kind == "source":
        wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        language = _LANGUAGES[Path(path).suffix.lower()]
        try:
            return Contents(content.decode("utf-16" if wide else "utf-8-sig"), language, {})
        except UnicodeDecodeError:
            raise InvalidArgument(f"{cannot}: it is not text in UTF-8.") from None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            index = json.loads(archive.read("module.json"))
            if index["format"] != _FORMAT:
                raise KeyError("format")
            if index["version"] != _VERSION:
                raise Unimplemented(
                    f"{cannot}: its format has version {index['version']!r}, and this onnxjit "
                    f"reads version {_VERSION}. Upgrade onnxjit."
                )
            binaries = {
                entry["device"]: Binary(archive.read(f"binary/{n}"), _table(entry["functions"]))
                for n, entry in enumerate(index["binaries"])
            }
            return Contents(archive.read("source").decode(), index["language"], binaries)
    except (*_DAMAGE, *_MISREAD) as error:
        raise InvalidArgument(
            f"{cannot}: it is damaged, or in a format that Module.save does not write."
        ) from error


def _table(functions: Mapping[str, Any]) -> dict[str, tuple[Parameter, ...]]:
    return {name: tuple(Parameter(**one) for one in each) for name, each in functions.items()}
