"""What tuning has found: a small file for each problem, so that no tuner undoes another's work."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from onnxjit.compiler.kernels.engine import EngineCandidates, EngineChoice
from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.files import replacing
from onnxjit.storage import cache
from onnxjit.system import host

FORMAT = 1
_LARGEST_FILE = 1 << 16


def folder() -> Path | None:
    """The folder of tuning results, or None if `ONNXJIT_CACHE` is `off`."""
    return root / "tuning" if (root := cache.home()) else None


def _name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def save(place: Path, key: str, pick: EngineChoice) -> None:
    record = {"format": FORMAT, "problem": key, "engine": pick.engine, "knobs": dict(pick.knobs)}
    try:
        cache.make_folder(place)
        with replacing(place / _name(key), mode=0o644) as file:
            file.write(json.dumps(record, indent=2).encode() + b"\n")
    except OSError as error:
        raise Fail(
            f"Cannot store tuning results in {str(place)!r}: {error.strerror}. Set ONNXJIT_CACHE "
            "to a folder that can be written."
        ) from error


class StoredTuning:
    """Chooses engines from the tuning files. A file that cannot be used costs only speed."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._folder, self._names = warn, folder(), set[str]()
        if self._folder and os.path.isdir(self._folder):
            try:
                self._names = set(os.listdir(self._folder))
            except OSError as error:
                warn(
                    f"The tuning results in {str(self._folder)!r} are ignored: {error.strerror}. "
                    f"Let this user read them with `{host.LET_READ}`."
                )

    def __call__(self, menu: EngineCandidates) -> EngineChoice:
        if not self._folder or not self._names or (name := _name(menu.key)) not in self._names:
            return EngineChoice()
        try:
            pick = _read(self._folder / name)
            menu.resolve(pick)
        except FileNotFoundError:
            return EngineChoice()
        except (OSError, ValueError, RecursionError) as error:
            self._names.discard(name)
            self._warn(
                f"The tuning result {str(self._folder / name)!r} is ignored: "
                f"{printable(str(error)).rstrip('.')}. Delete it, or run `onnxjit tune` again."
            )
            return EngineChoice()
        return pick


def _read(path: Path) -> EngineChoice:
    if not path.is_file():
        raise InvalidArgument("it is not a file")
    with path.open("rb") as file:
        content = file.read(_LARGEST_FILE)
    try:
        record = json.loads(content)
    except ValueError:
        raise InvalidArgument("it is not JSON") from None
    match record:
        case {"format": 1, "engine": str(engine), "knobs": dict(knobs)}:
            return EngineChoice(engine, knobs)
        case {"format": int(newer)} if newer > FORMAT:
            raise InvalidArgument(f"it has format {newer}, which needs a later onnxjit")
    raise InvalidArgument("it lacks a format, an engine or knobs")
