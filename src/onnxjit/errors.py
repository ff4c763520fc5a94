"""The errors that onnxjit raises. Subclasses are named after their ONNX Runtime counterparts."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar


class Error(Exception):
    """The base of every error that onnxjit raises."""


class Fail(Error):
    """Something went wrong while compiling or running."""


class InvalidArgument(Error, ValueError):
    """A feed or an option that the model cannot take."""


class InvalidGraph(Fail):
    """A model that breaks ONNX's rules. ONNX Runtime reports most such models as `Fail`."""


class InvalidProtobuf(Error):
    """A file that is not an ONNX model."""


class NoSuchFile(Error, FileNotFoundError):
    """A model file, or its external data, is missing."""


class Unimplemented(Fail):
    """A valid model that onnxjit cannot run, or may not under `strict`."""


class Unavailable(Error):
    """A device that is missing, or cannot be used."""


_E = TypeVar("_E", bound=Error)


def also(own: type[_E], *others: type[Exception]) -> type[_E]:
    """The error class `own`, extended by the classes that ONNX Runtime raises in the same case."""
    if all(issubclass(own, other) for other in others):
        return own
    parts = dict.fromkeys(part for kind in (own, *others) for part in _parts_of(kind))
    bases = [a for a in parts if not any(a is not b and issubclass(b, a) for b in parts)]
    combined: type[_E] = _combined(*bases) if len(bases) > 1 else bases[0]
    return combined


@contextmanager
def also_raising(*others: type[Exception]) -> Iterator[None]:
    """Extends the class of each onnxjit error that leaves the block."""
    try:
        yield
    except Error as error:
        error.__class__ = also(type(error), *others)
        raise


def _parts_of(kind: type) -> tuple[Any, ...]:
    parts: tuple[Any, ...] = vars(kind).get("_parts", (kind,))
    return parts


@functools.cache
def _combined(*bases: Any) -> Any:
    """Pickle cannot find this class by its name, so its errors pickle with its bases."""
    members = {"__module__": __name__, "__reduce__": _reduce, "_parts": bases}
    return type(bases[0].__name__, bases, members)


def _reduce(error: Any) -> object:
    return _restored, (error._parts, error.args), vars(error)


def _restored(parts: tuple[Any, ...], arguments: tuple[object, ...]) -> Any:
    return _combined(*parts)(*arguments)


RejectedInput = also(InvalidArgument, Fail)
"""A node cannot take the shapes or values that a run gives it."""

UnknownOperator = also(Unimplemented, InvalidGraph)
"""The model names an operator that nothing defines."""

WrongType = also(InvalidArgument, TypeError)
"""An argument is of a Python type that the function does not take."""

InvalidCall = also(InvalidArgument, RuntimeError)
"""An argument that ONNX Runtime refuses in its Python bindings, before its core sees it."""


def printable(text: str) -> str:
    """Text from a model file with its control characters escaped, so that it is safe to show."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def too_long(name: str, axis: int, size: int, limit: int) -> str:
    found = f"it has {size} elements on axis {axis}"
    return f"Input {name!r} is too long: {found}, and the limit is {limit}."
