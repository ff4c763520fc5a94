"""Checks what a caller feeds against the model's inputs, and brings it into shape for kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxjit.api.values import OrtValue, unwrapped
from onnxjit.devices import Buffer
from onnxjit.errors import InvalidArgument, InvalidCall, RejectedInput, WrongType, also
from onnxjit.plan.interface import Interface, Port
from onnxjit.plan.records import Array, DType
from onnxjit.runtime.run import dense


class FeedChecker:
    """Checks a feed's names, types and shapes, and makes its tensors dense."""

    def __init__(self, interface: Interface) -> None:
        self._required = {port.name for port in interface.inputs if not port.is_optional}
        self._weights = interface.weights
        self._ports: dict[str, tuple[Port, list[tuple[int, int]]]] = {}
        for declared in (*interface.inputs, *interface.overridable):
            port = declared.given
            fixed = [(axis, n) for axis, n in enumerate(port.shape or ()) if isinstance(n, int)]
            self._ports[port.name] = port, fixed

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise also(WrongType, AttributeError)(
                f"The feed must map input names to arrays, but is {type(feed)}."
            )
        checked: dict[str, Any] = {}
        for name, value in feed.items():
            if value is None and name not in self._required:  # it counts as left out
                continue
            if name not in self._ports:
                self.check_name(name, self._missing(feed))
            port, fixed = self._ports[name]
            if isinstance(value, OrtValue):
                value = unwrapped(value)
            if port.dtype is None:
                checked[name] = _non_tensor(port, value)
            else:
                checked[name] = _tensor(port, port.dtype, fixed, value)
        if not self._required <= checked.keys():
            raise InvalidArgument(f"{self._missing(checked)}It has {list(feed)}.")
        return checked

    def check_name(self, name: str, note: str = "") -> None:
        if name in self._ports:
            return
        if name in self._weights:
            raise InvalidArgument(
                f"The model has no input {name!r}: that is a weight, which the plan owns and has "
                "packed. To feed it, list it among the graph's inputs too (IR version 4 or later)."
            )
        raise (InvalidArgument if isinstance(name, str) else WrongType)(
            f"The model has no input {name!r}. {note}Its inputs are {list(self._ports)}."
        )

    def check_one(self, name: str, value: Any) -> None:
        self.check_name(name)
        port, fixed = self._ports[name]
        if port.dtype is not None:
            _tensor(port, port.dtype, fixed, unwrapped(value))

    def _missing(self, feed: Mapping[str, Any]) -> str:
        names = sorted(self._required - feed.keys())
        return f"Required inputs {names} are missing from the feed. " if names else ""


def names_in(given: Any) -> list[str]:
    """The names of outputs in any collection or iterator. None stands for no names."""
    if given is None or (isinstance(given, str) and not given):
        return []
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        names = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in given]
        if all(isinstance(name, str) for name in names):
            return names
    raise WrongType(f"output_names must be a list of names or None, not {given!r}.")


def _non_tensor(port: Port, value: Any) -> Any:
    """Converts a fed sequence or map. A sequence may hold `OrtValue`s."""
    if not (element := port.element):
        return value
    if not isinstance(value, list | tuple):
        raise InvalidCall(f"Input {port.name!r} must be a list, but is {type(value).__name__}.")
    items = [x.numpy() if isinstance(x, OrtValue) else x for x in value]
    if (dtype := element.dtype) is None:
        return items
    return [
        x if type(x) is np.ndarray and x.dtype == dtype else _converted(element, dtype, x)
        for x in items
    ]


def _tensor(port: Port, dtype: DType, fixed: list[tuple[int, int]], value: Any) -> Any:
    if isinstance(value, Buffer):
        if value.dtype != dtype:
            raise InvalidArgument(f"Input {port.name!r} must be {port.type}, but is {value.dtype}.")
    elif type(value) is not np.ndarray or value.dtype != dtype:
        value = _converted(port, dtype, value)
    if port.shape:  # as in ONNX Runtime, what is declared as a scalar may have any shape
        shape = value.shape
        if len(shape) != len(port.shape):
            raise _misshapen(port, value, f"rank {len(port.shape)}")
        for axis, size in fixed:
            if shape[axis] != size:
                raise _misshapen(port, value, f"size {size} on axis {axis}")
    return value if isinstance(value, Buffer) else dense(value)


def _misshapen(port: Port, value: Array, wanted: str) -> InvalidArgument:
    return InvalidArgument(
        f"Input {port.name!r} has shape {list(value.shape)}, but the model needs {wanted}: "
        f"{list(port.shape or ())}."
    )


def retyped(numbers: Array, dtype: DType) -> Array | None:
    """Converts numbers to a type. Floats may round, and any other change of a value gives None."""
    with np.errstate(all="ignore"):
        typed = numbers.astype(dtype)
    return typed if dtype.kind in "fV" or np.array_equal(typed, numbers) else None


def _converted(port: Port, dtype: DType, value: Any) -> Array:
    """Python lists and numbers take the input's type, where that loses nothing. Arrays do not."""
    needs = f"Input {port.name!r} must be {port.type}"
    if value is None:
        raise RejectedInput(f"{needs}, but is None.")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidCall(f"{needs}, but is no array: {error}") from error
    if np.can_cast(array.dtype, dtype, "equiv") or (dtype.hasobject and array.dtype.kind in "UST"):
        array = np.char.decode(array) if array.dtype.kind == "S" else array
        return array.astype(dtype, copy=False)
    if isinstance(value, np.ndarray | np.generic):
        raise InvalidCall(f"{needs}, but is {array.dtype}. Convert it with .astype('{dtype}').")
    if isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf":
        if dtype.kind in "iu" and array.dtype.kind == "f" and retyped(array, dtype) is not None:
            array = np.array(value, object)  # a float among large integers has rounded them
        typed = array.astype(str).astype(dtype) if dtype.hasobject else retyped(array, dtype)
        if typed is not None:
            return typed
    raise InvalidCall(f"{needs}, which this {type(value).__name__} does not convert to.")
