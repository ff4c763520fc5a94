"""The user's own operators, in Python or in a shared library."""

from __future__ import annotations

import ctypes
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from onnxjit.errors import InvalidArgument, NoSuchFile, printable
from onnxjit.frozen import frozen


@frozen()
class Registration:
    """A custom operator: a Python function or a native symbol, and its shape rule."""

    function: Callable[..., Any] | None
    address: int
    """The address of the native function. ctypes never unloads a library."""
    outputs: Callable[..., Any] | None
    library: str | None
    symbol: str | None


Registry = dict[tuple[str, str], Registration]


_registered: Registry = {}


def registration(function: Any, library: Any, symbol: Any, outputs: Any) -> Registration:
    path, address = (None, 0) if library is None else _find(library, symbol)
    return Registration(function, address, outputs, path, symbol)


def add(domain: str, name: str, operator: Registration) -> None:
    _registered[domain, name] = operator


def registered() -> Registry:
    """A copy of the registry. A session keeps the operators as they are when it is created."""
    return dict(_registered)


def _find(library: object, symbol: object) -> tuple[str, int]:
    if not isinstance(library, str | os.PathLike) or not isinstance(symbol, str):
        raise InvalidArgument(f"Expected a path and a name, not {library!r} and {symbol!r}.")
    path = os.fsdecode(library)
    if not path or "\0" in path + symbol:
        raise InvalidArgument(f"{path!r} and {symbol!r} are no library and symbol.")
    # The system's loader would not look for a bare name in the working folder.
    exists = os.path.exists(path)
    try:
        loaded = ctypes.CDLL(whole := os.path.abspath(path) if exists else path)
    except OSError as error:
        kind = InvalidArgument if exists else NoSuchFile
        raise kind(f"Cannot load the library {path!r}: {printable(str(error))}") from error
    try:
        return whole, ctypes.cast(loaded[symbol], ctypes.c_void_p).value or 0
    except (AttributeError, UnicodeError):
        raise InvalidArgument(
            f'The library {path!r} has no symbol {symbol!r}. In C++, declare it extern "C".'
        ) from None


def accepted(function: Callable[..., Any], inputs: int, attributes: Mapping[str, Any]) -> Any:
    """The attributes that a function has parameters for, after those that take the inputs."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # not every built-in function has a signature
        return {}
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        return attributes
    names = {
        one.name
        for position, one in enumerate(parameters)
        if one.kind is one.KEYWORD_ONLY
        or (one.kind is one.POSITIONAL_OR_KEYWORD and position >= inputs)
    }
    return {name: value for name, value in attributes.items() if name in names}
