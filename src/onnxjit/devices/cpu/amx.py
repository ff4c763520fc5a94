"""Decides whether a session uses AMX, and asks the operating system for it."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from onnxjit.devices.cpu import identity
from onnxjit.errors import InvalidArgument

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def matrix_unit(by_default: bool) -> str:
    """The `matrix_unit` of a session's target. `by_default` holds unless ONNXJIT_AMX is set."""
    wish = os.environ.get("ONNXJIT_AMX", "").strip().lower()
    if wish not in ("", "0", "1", "emulated"):
        raise InvalidArgument(f"ONNXJIT_AMX must be 0, 1 or emulated, not {wish!r}.")
    if wish == "emulated":
        return wish
    return "amx" if (wish == "1" if wish else by_default) and _is_granted() else ""


@functools.cache
def _is_granted() -> bool:
    """Linux ends a process that uses the tiles without having asked once."""
    if sys.platform != "linux" or not {"amx_bf16", "amx_int8"} <= identity.abilities():
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return not ctypes.CDLL(None).syscall(*request)
