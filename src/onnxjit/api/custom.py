"""`register_op`: the user's own operators, in Python or in a shared library."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from onnxjit.errors import InvalidArgument
from onnxjit.execution.custom_ops import (
    add,
    registration,
)
from onnxjit.files import PACKAGE


def register_op(
    domain: str,
    name: str,
    function: Callable[..., Any] | None = None,
    *,
    library: str | os.PathLike[str] | None = None,
    symbol: str | None = None,
    outputs: Callable[..., Any] | None = None,
) -> None:
    """Adds an operator, or replaces one, for the sessions that are created from now on.

    Give a Python `function` from the node's inputs to its outputs, or a `library` and the `symbol`
    of a C function in it. `outputs` is the shape rule: from an object with `shape` and `dtype` for
    each input, to a `(shape, dtype)` for each output. Without it, the one output is like the first
    input. Python functions get the node's attributes that they have a parameter for.
    """
    if not isinstance(domain, str) or not isinstance(name, str) or not name:
        raise InvalidArgument(f"An operator has a domain and a name, not {domain!r} and {name!r}.")
    if (function is None) == (library is None) or (library is None) != (symbol is None):
        raise InvalidArgument("register_op takes either function=, or library= and symbol=.")
    for key, given in (("function", function), ("outputs", outputs)):
        if given is not None and not callable(given):
            raise InvalidArgument(f"{key} must be a function, not {given!r}.")
    domain = "" if domain == "ai.onnx" else domain
    add(domain, name, registration(function, library, symbol, outputs))


def get_include() -> str:
    """The folder of `onnxjit_op.h`, the C header for native operators."""
    return os.path.join(PACKAGE, "include")
