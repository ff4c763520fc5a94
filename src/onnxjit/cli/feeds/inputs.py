"""Builds a feed from the files, shapes and sizes on the command line."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onnxjit.cli.feeds import readers
from onnxjit.cli.feeds.made_up import make_up
from onnxjit.cli.feeds.numerals import is_float
from onnxjit.cli.feeds.sizes import read_dims, read_shape
from onnxjit.errors import InvalidArgument, NoSuchFile
from onnxjit.plan.interface import Interface, Port
from onnxjit.plan.records import Array, DType


def split_name(entry: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """`NAME=FILE` or `FILE`. A name and a path may both have `=` in them."""
    name = next((name for name in names if entry.startswith(f"{name}=")), None)
    return name, Path(entry if name is None else entry[len(name) + 1 :]).expanduser()


class Feed:
    """The arrays for a model's inputs, and where they came from."""

    def __init__(
        self, interface: Interface, files: Sequence[str], shapes: Sequence[str], dims: Sequence[str]
    ) -> None:
        self._ports = ports = {x.name: x for x in (*interface.inputs, *interface.overridable)}
        self._required = [port.name for port in interface.inputs]
        self.files: list[Path] = []
        self.notes: list[str] = []
        """What was converted or left out, for the user to check."""
        self._unused: list[tuple[Path, str]] = []
        given = [pair for entry in files for pair in self._load(entry)]
        asked = [read_shape(entry, self._required) for entry in shapes]
        names = [name for name, _ in (*given, *asked)]
        for name in names:
            self._check_name(name)
            if names.count(name) > 1:
                raise InvalidArgument(f"Input {name!r} is given more than once.")
        self._check_spelling([name for name in self._required if name not in names])
        self.arrays = dict(given)
        known = dict(asked) | {name: array.shape for name, array in given}
        self.made_up = [x for x in dict.fromkeys((*self._required, *known)) if x not in self.arrays]
        """The names of the arrays that no file gave."""
        sizes = read_dims(dims, ports.values())
        self.arrays |= make_up(self.made_up, ports, known, sizes, interface.implied)

    def _check_name(self, name: str) -> None:
        if name not in self._ports:
            raise InvalidArgument(
                f"The model has no input {name!r}. Its inputs are {self._required}."
            )

    def _check_spelling(self, missing: Sequence[str]) -> None:
        """An array that is left out must not be the one meant for an input that is made up."""
        for path, key in self._unused:
            if meant := difflib.get_close_matches(key.lower(), map(str.lower, missing), 1, 0.8):
                name = next(name for name in missing if name.lower() == meant[0])
                raise InvalidArgument(
                    f"The model has no input {key!r}, which {str(path)!r} has. If that is "
                    f"{name!r}, rename it."
                )

    def _load(self, entry: str) -> list[tuple[str, Array]]:
        name, path = split_name(entry, list(self._ports))
        try:
            if name is None and "=" in entry and not path.exists():
                self._check_name(entry.partition("=")[0])
            paths = sorted(path.glob("input_*.pb")) if name is None and path.is_dir() else []
        except OSError:  # reading it says why
            paths = []
        return [pair for one in paths or [path] for pair in self._load_file(one, name)]

    def _load_file(self, path: Path, name: str | None) -> list[tuple[str, Array]]:
        def note(text: str) -> None:
            self.notes.append(f"In {str(path)!r}, {text}.")

        self.files.append(path)
        try:
            with readers.opened(path, list(self._ports.values()), name, note) as tensors:
                keys = self._match(path, list(tensors), name)
                if name is None and (unused := [x for x in tensors if x not in keys.values()]):
                    self._unused += [(path, key) for key in unused]
                    note(f"no input takes {', '.join(map(repr, unused))}")
                return [(x, _read(tensors[key], self._ports[x], note)) for x, key in keys.items()]
        except FileNotFoundError:
            raise NoSuchFile(f"{str(path)!r} does not exist.") from None
        except OSError as error:
            raise InvalidArgument(f"Cannot read {str(path)!r}: {error.strerror}.") from error
        except MemoryError:
            raise InvalidArgument(f"Cannot read {str(path)!r}: it is too large.") from None
        except InvalidArgument as error:
            raise InvalidArgument(f"Cannot read {str(path)!r}: {error}") from error

    def _match(self, path: Path, keys: Sequence[str], name: str | None) -> dict[str, str]:
        """For each input that the file gives, the key of its tensor."""
        if not keys:
            raise InvalidArgument("it has no arrays.")
        if name is not None:
            if len(keys) > 1 and name not in keys:
                raise InvalidArgument(f"it has no array named {name!r}, only {keys}.")
            return {name: name if name in keys else keys[0]}
        if named := {key: key for key in keys if key in self._ports}:
            return named
        if len(keys) == 1 and path.stem in self._ports:
            return {path.stem: keys[0]}
        if len(keys) == len(self._required) == 1:
            return {self._required[0]: keys[0]}
        numbered = {readers.position_of(path, key): key for key in keys}
        by_position = {x: numbered[i] for i, x in enumerate(self._required) if i in numbered}
        # One array of an .npz does not say which of several inputs it is, as input_1.pb does.
        is_whole = len(keys) == len(self._required) or keys[0][:4] != "arr_"
        if is_whole and len(by_position) == len(keys):
            return by_position
        if len(keys) == 1:
            raise InvalidArgument(f"say which of {self._required} it is for: --input NAME={path}")
        raise InvalidArgument(f"it has {keys}, but the model's inputs are {self._required}.")


def _read(tensor: Callable[[Port], Array], port: Port, note: Callable[[str], None]) -> Array:
    if _lacks_batch(array := tensor(port), port):
        note(f"{port.name!r} has no batch axis, and is taken as a batch of 1")
        array = array[np.newaxis]
    return array if port.dtype is None else _converted(array, port, port.dtype)


def _lacks_batch(array: Array, port: Port) -> bool:
    shape = (1, *array.shape)
    return len(port.shape or ()) == len(shape) and all(
        declared == size or not isinstance(declared, int)
        for declared, size in zip(port.shape or (), shape, strict=True)
    )


def _converted(array: Array, port: Port, dtype: DType) -> Array:
    """Converts an array to an input's type. A float may round, but no other value may change."""
    if array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind in "US"):
        return array
    needs = f"input {port.name!r} must be {port.type}"
    if array.dtype.name == f"void{8 * dtype.itemsize}" and dtype.kind == "V":
        return array.view(dtype)  # NumPy saves bfloat16 and its like as plain bytes
    if dtype.kind == "O" or not np.can_cast(array.dtype, np.complex128, "same_kind"):
        found = "numbers beyond 64 bits" if array.dtype.hasobject else array.dtype
        raise InvalidArgument(f"{needs}, but it has {found}.")
    if array.dtype.kind == "c" != dtype.kind:
        raise InvalidArgument(f"{needs}, but it has {array.dtype}.")
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
        if is_float(port) or dtype.kind == "c":
            kept = (np.isfinite(typed) == np.isfinite(array)) & (np.isnan(typed) == np.isnan(array))
            if dtype.itemsize == 1:  # a type without infinity or NaN saturates
                kept &= ~np.isfinite(array) | (abs(array) < _overflow(dtype))
            if array.dtype.kind in "iu":
                kept &= typed.astype(array.dtype) == array
        else:
            kept = typed == array
    if not kept.all():
        place = np.unravel_index(np.argmin(kept), array.shape)
        raise InvalidArgument(
            f"{needs}, which cannot hold the {array[place]} at {list(map(int, place))}."
        )
    return typed


def _overflow(dtype: DType) -> float:
    """The least magnitude that is nearer to the step after a float type's largest value."""
    import ml_dtypes

    about = ml_dtypes.finfo(dtype)
    return float(about.max) + 2.0 ** (about.maxexp - 1) * float(about.eps) / 2
