"""Reads `--shape` and `--dim`, and works out the sizes of the inputs' open axes from them."""

from __future__ import annotations

import ast
import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port

Shape: TypeAlias = tuple[int, ...]

_SIZE = "[0-9]{1,18}"
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def read_shape(entry: str, required: Sequence[str]) -> tuple[str, Shape]:
    """`NAME=1x3x224`, or the sizes as Python or JSON prints them. A sole input needs no name."""
    name, named, text = entry.rpartition("=" if "=" in entry else ":")
    text = re.sub(r"^\((.*)\)$|^\[(.*)\]$", r"\1\2", text.strip()).strip().removesuffix(",")
    sizes = re.split(r"\s*[xX×,*]\s*|\s+", text) if text else []
    if not all(re.fullmatch(_SIZE, size) for size in sizes) or (not named and len(required) != 1):
        example = f"{required[0] if required else 'name'}=1x3x224x224"
        raise InvalidArgument(f"Cannot read the shape {entry!r}. Write it like --shape {example}")
    return name.strip() if named else required[0], tuple(map(int, sizes))


def read_dims(entries: Iterable[str], ports: Iterable[Port]) -> dict[str, int]:
    """Each entry is `NAME=N`, or several with commas between."""
    known = list(dict.fromkeys(name for port in ports for name in _names(port)))
    terms = [term for name in known for term in _terms(name)]
    sizes: dict[str, int] = {}
    for entry in entries:
        pair = rf"\s*([^=]+?)\s*=\s*({_SIZE})\s*(?:,|$)"
        if not re.fullmatch(f"(?:{pair})+", entry):
            example = shlex.quote(f"{known[0] if known else 'batch'}=8")
            raise InvalidArgument(f"Cannot read the size {entry!r}. Write it like --dim {example}")
        for name, size in re.findall(pair, entry):
            if name not in known and name not in terms:
                others = f"Its named sizes are {known}." if known else "It names none: use --shape."
                raise InvalidArgument(f"The model's inputs have no size named {name!r}. {others}")
            if sizes.setdefault(name, int(size)) != int(size):
                raise InvalidArgument(f"--dim gives {name!r} two different sizes.")
    return sizes


def sizes_of(
    ports: Mapping[str, Port], shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, int]:
    """The named sizes: those of `--dim`, and of the known shapes. An open first axis is a batch."""
    sizes = {name: 1 for port in ports.values() for name in _names(port, axes=1) if _is_plain(name)}
    for name, shape in shapes.items():
        for dim, size in zip(ports[name].shape or (), shape, strict=False):
            if isinstance(dim, str):
                sizes[dim] = size
                if dims.get(dim, size) != size:
                    raise InvalidArgument(
                        f"--dim makes {dim!r} {dims[dim]}, but input {name!r} has the shape "
                        f"{list(shape)}, in which it is {size}."
                    )
    return sizes | dict(dims)


def shape_of(port: Port, sizes: Mapping[str, int]) -> list[int | None]:
    """An input's shape under the known sizes. None stands for each size that is still open."""
    shape = [_evaluate(dim, sizes) if isinstance(dim, str) else dim for dim in port.shape or ()]
    return [1, *shape[1:]] if port.shape and port.shape[0] is None else shape


def still_open(ports: Sequence[Port], sizes: Mapping[str, int]) -> InvalidArgument:
    """The error for these inputs, with the options that would settle their shapes."""
    port = ports[0]
    shape = "x".join("N" if size is None else str(size) for size in shape_of(port, sizes)) or "N"
    names = (name for port in ports for name in _names(port) if _evaluate(name, sizes) is None)
    missing = (x for name in names for x in _terms(name) or [name] if x not in sizes)
    dims = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in dict.fromkeys(missing))
    return InvalidArgument(
        f"Input {port.name!r} has open sizes, {list(port.shape or ())}. Give them with "
        f"{f'{dims} or ' * bool(dims)}--shape {port.name}={shape}, or give a file with --input."
    )


def _names(port: Port, axes: int | None = None) -> list[str]:
    return [dim for dim in (port.shape or ())[:axes] if isinstance(dim, str)]


def _formula(name: str) -> ast.BinOp | None:
    """Exporters name some sizes by a formula of others, such as `past + sequence`."""
    if len(name) > 200 or not re.fullmatch(r"[\w\s+*/()-]+", name):
        return None
    try:
        tree = ast.parse(name.strip(), mode="eval").body
    except SyntaxError:
        return None
    parts = (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_ARITHMETIC)
    is_formula = all(isinstance(part, parts) for part in ast.walk(tree))
    return tree if is_formula and isinstance(tree, ast.BinOp) else None


def _is_plain(name: str) -> bool:
    """A hyphen with no spaces, as in `batch-size`, is more often part of a name than a minus."""
    return _formula(name) is None or bool(re.fullmatch(r"[^\W\d]+(-[^\W\d]+)+", name))


def _terms(name: str) -> list[str]:
    return [] if _is_plain(name) else re.findall(r"\b[^\W\d]\w*", name)


def _evaluate(name: str, sizes: Mapping[str, int]) -> int | None:
    def value(part: ast.expr | None) -> int:
        match part:
            case ast.Constant(int(number)):
                return number
            case ast.Name(term):
                return sizes[term]
            case ast.BinOp(left, operation, right):
                return _ARITHMETIC[type(operation)](value(left), value(right))
        raise KeyError(name)

    try:
        size = sizes[name] if name in sizes else value(_formula(name))
    except (KeyError, ZeroDivisionError):
        return None
    return size if size >= 0 else None
