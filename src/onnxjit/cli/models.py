"""Finds the model that a command names: an ONNX file, or a saved plan that the user trusts."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxjit
from onnxjit.api.models import hub
from onnxjit.api.providers import PROVIDERS, provider_for
from onnxjit.errors import InvalidArgument, printable
from onnxjit.execution.device_configs import Provider
from onnxjit.storage.archive import MAGIC

_KINDS = {provider.lower(): kind for kind, provider in PROVIDERS.items()}


@dataclass(frozen=True)
class ModelFile:
    path: Path
    is_saved: bool
    """Whether `onnxjit compile` wrote it."""

    @staticmethod
    def find(model: str, trust: bool) -> ModelFile:
        path = hub.download(model) if model.startswith(hub.SCHEME) else Path(model)
        if (is_saved := _is_saved(path)) and not trust:
            raise InvalidArgument(
                f"{printable(model)} is a saved plan, which holds machine code. If you trust "
                "whoever made it, add --trust."
            )
        return ModelFile(path, is_saved)

    @property
    def open(self) -> Callable[..., onnxjit.InferenceSession]:
        """A function from options and providers to a session. It pickles without this module."""
        opener = onnxjit.load if self.is_saved else onnxjit.InferenceSession
        return functools.partial(opener, self.path)


def _is_saved(path: Path) -> bool:
    """Whether a file is a saved plan. One that cannot be read is left to the loader's error."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def devices_named(entries: Sequence[str] | None) -> list[onnxjit.devices.Device]:
    """Each entry is a device or a provider in any letter case, or several with commas between."""
    found = []
    for name in (name for entry in entries or () for name in re.split(r"\s*,\s*", entry.strip())):
        kind, colon, index = name.lower().partition(":")
        kind = _KINDS.get(kind, kind)
        found.append(onnxjit.devices.get(kind + colon + index if kind in PROVIDERS else name))
    return found


def providers_named(entries: Sequence[str] | None) -> list[Provider]:
    return [provider_for(device) for device in devices_named(entries)]
