"""Reads the requests of the Open Inference Protocol (KServe v2), with its binary tensors."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array, DType

HEADER_LENGTH = "Inference-Header-Content-Length"

NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
"""JSON has no such numbers. They travel as these strings, as in Protobuf's JSON."""

_TYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"{x}{n}": np.dtype(f"{x.lower()}{n}") for x in ("UINT", "INT") for n in (8, 16, 32, 64)},
    **{f"FP{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
NAMES = {dtype: name for name, dtype in _TYPES.items()}
_JSON_KINDS: dict[str, set[type]] = {"b": {bool}, "O": {str}, "i": {int}, "u": {int}}
_UNSUPPORTED = ("shared_memory_region", "classification")
_MOST_AXES = 32
_NUMBERS = ("data", "shape")
_END_OF_KEY = re.compile(rb'"\s*:')

_T = TypeVar("_T")


class Request(NamedTuple):
    id: str | None
    feed: dict[str, Array]
    outputs: dict[str, bool]
    """The outputs that the request asks for, and whether it wants each in binary."""
    binary: bool
    """Whether all outputs are in binary, for a request that names none."""
    timeout: float | None = None
    """The seconds after which it should no longer start."""

    def in_binary(self, output: str) -> bool:
        return self.outputs.get(output, self.binary)


def can_carry(port: Port) -> bool:
    """Whether the protocol has a type for a port. An untyped output may turn out to be a tensor."""
    return port.dtype in NAMES or port.type == "tensor(undefined)"


def describe(port: Port) -> dict[str, Any]:
    if port.type.startswith("seq(map"):
        return {"name": port.name, "datatype": "FP32", "shape": [-1, -1]}
    if port.type.startswith(("seq", "map", "optional(seq")):
        return {"name": port.name, "datatype": "BYTES", "shape": [-1]}
    shape = [-1] if port.shape is None else [n if isinstance(n, int) else -1 for n in port.shape]
    datatype = "INVALID" if port.dtype is None else NAMES.get(port.dtype, "INVALID")
    return {"name": port.name, "datatype": datatype, "shape": shape}


def read_request(body: bytes, header_length: str | None, inputs: Sequence[Port] = ()) -> Request:
    """Parses a request for a model of these inputs. Any fault raises `InvalidArgument`."""
    given = str(len(body)) if header_length is None else header_length
    if not (given.isdecimal() and len(given) < 20 and int(given) <= len(body)):
        raise InvalidArgument(f"{HEADER_LENGTH} must be a number up to the {len(body)} bytes sent.")
    if header_length is not None and not int(given):
        return Request(None, _raw_feed(body, inputs), {}, binary=True)
    try:
        message = _parsed(body[: int(given)])
    except InvalidArgument:
        raise
    except (ValueError, RecursionError) as error:
        hint = f" Binary tensors need the header {HEADER_LENGTH}." * (header_length is None)
        raise InvalidArgument(f"The request is not JSON: {error}.{hint}") from None
    rest, feed = memoryview(body)[int(given) :], {}
    for tensor in _field(message, "inputs", list, "The request"):
        if (name := _field(tensor, "name", str, "An input")) in feed:
            raise InvalidArgument(f"Input {name!r} is there twice.")
        feed[name], rest = _read_tensor(tensor, f"Input {name!r}", rest)
    if rest:
        raise InvalidArgument(f"The request has {len(rest)} bytes that belong to no input.")
    parameters = _parameters(message, "The request")
    binary = _field(parameters, "binary_data_output", bool, "The request", False)
    outputs: dict[str, bool] = {}
    for output in _field(message, "outputs", list, "The request", []):
        owner = f"Output {(name := _field(output, 'name', str, 'An output'))!r}"
        in_binary = _field(_parameters(output, owner), "binary_data", bool, owner, binary)
        if outputs.setdefault(name, in_binary) != in_binary:
            raise InvalidArgument(f"{owner} is asked for both in binary and in JSON.")
    identifier = _field(message, "id", str, "The request", "").encode(errors="replace").decode()
    if not 0 <= (microseconds := _field(parameters, "timeout", int, "The request", 0)) < 1 << 64:
        raise InvalidArgument("The request's timeout must be a count of microseconds.")
    return Request(identifier or None, feed, outputs, binary, microseconds / 1e6 or None)


def _parsed(text: bytes) -> Any:
    """orjson is quicker. Python's parser takes the bare NaN of Python's clients, and it can tell
    which key is repeated, where orjson keeps the last."""
    import orjson

    with contextlib.suppress(ValueError):
        message = orjson.loads(text)
        if _keys_in(message) == len(_END_OF_KEY.findall(text)):
            return message
    return json.loads(text, object_pairs_hook=_unique, parse_float=_finite)


def _keys_in(message: Any) -> int:
    """The keys of a message. It leaves out the tensors' data, where none belong."""
    count, values = 0, [message]
    for value in values:
        if type(value) is dict:
            count += len(value)
            values += [x for key, x in value.items() if key not in _NUMBERS]
        elif type(value) is list:
            values += value
    return count


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidArgument(f"The request has the key {key[:100]!r} twice in one object.")
    return found


def _finite(numeral: str) -> float:
    if math.isinf(number := float(numeral)):
        raise InvalidArgument(f"The request has the number {numeral[:100]}, which no type holds.")
    return number


def _raw_feed(body: bytes, inputs: Sequence[Port]) -> dict[str, Array]:
    """A request with no header is the bytes of the one input, whose size gives its shape."""
    if len(inputs) != 1 or (dtype := inputs[0].dtype) is None:
        raise InvalidArgument(f"A raw request needs a model of one input, not of {len(inputs)}.")
    owner, shape = f"Input {inputs[0].name!r}", describe(inputs[0])["shape"]
    if shape.count(-1) > 1 and shape[0] == -1:  # as in Triton, that is a batch of one
        shape[0] = 1
    content = len(body).to_bytes(4, "little") + body if dtype.hasobject else body
    flat = _from_bytes(memoryview(content), dtype, owner)
    try:
        return {inputs[0].name: flat.reshape(shape)}
    except ValueError:
        raise InvalidArgument(
            f"{owner} has the shape {shape}, which {flat.size} raw values do not decide."
        ) from None


def _field(holder: Any, key: str, kind: type[_T], owner: str, default: _T | None = None) -> _T:
    if not isinstance(holder, dict):
        raise InvalidArgument(f"{owner} must be a JSON object.")
    value = default if (given := holder.get(key)) is None else given
    if type(value) is not kind:
        names = {list: "an array", str: "a string", dict: "an object", bool: "true or false"}
        raise InvalidArgument(f"{owner} needs {key!r} as {names.get(kind, 'a whole number')}.")
    return value


def _parameters(holder: Any, owner: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(holder, "parameters", dict, owner, {})
    for name in filter(parameters.get, _UNSUPPORTED):
        raise InvalidArgument(f"{owner} has the parameter {name!r}, which is not supported.")
    return parameters


def _read_tensor(tensor: Any, owner: str, rest: memoryview) -> tuple[Array, memoryview]:
    shape, datatype = _field(tensor, "shape", list, owner), _field(tensor, "datatype", str, owner)
    if (dtype := _TYPES.get(datatype)) is None:
        raise InvalidArgument(f"{owner} has the datatype {datatype!r}. There are {list(_TYPES)}.")
    counts = len(shape) <= _MOST_AXES and all(type(n) is int and n >= 0 for n in shape)
    if not counts or math.prod(filter(None, shape)) >= 1 << 40:
        raise InvalidArgument(f"{owner} cannot have the shape {str(shape)[:100]}.")
    parameters = _parameters(tensor, owner)
    size = _field(parameters, "binary_data_size", int, owner, 0)
    if parameters.get("binary_data_size") is None:
        data = _flattened(_field(tensor, "data", list, owner), shape, owner)
        flat = _from_json(data, dtype, owner)
    elif tensor.get("data"):
        raise InvalidArgument(f"{owner} has both 'data' and 'binary_data_size'. Give one of them.")
    elif 0 <= size <= len(rest):
        flat, rest = _from_bytes(rest[:size], dtype, owner), rest[size:]
    else:
        raise InvalidArgument(f"{owner} claims {size} bytes, and the request has {len(rest)} left.")
    if flat.size != math.prod(shape):
        raise InvalidArgument(f"{owner} has {flat.size} values, and the shape {shape}.")
    return flat.reshape(shape), rest


def _flattened(data: list[Any], shape: list[int], owner: str) -> list[Any]:
    """Lists may be nested only where the shape has a border between axes, and must be even."""
    borders = set(itertools.accumulate(shape, operator.mul, initial=1))
    while data and type(data[0]) is list:
        if set(map(type, data)) != {list} or len(set(map(len, data))) > 1:
            raise InvalidArgument(f"{owner} has nested lists that differ in length or depth.")
        if len(data) not in borders:
            raise InvalidArgument(
                f"{owner} has {len(data)} lists of {len(data[0])}, which are not the rows of the "
                f"shape {shape}."
            )
        data = list(itertools.chain.from_iterable(data))
    return data


def _from_json(data: list[Any], dtype: DType, owner: str) -> Array:
    kinds = set(map(type, data))
    if str in kinds and dtype.kind in "fV":
        data = [float(x) if x in NOT_FINITE.values() else x for x in data]
        kinds = set(map(type, data))
    if kinds <= _JSON_KINDS.get(dtype.kind, {int, float}):
        with contextlib.suppress(OverflowError, UnicodeError):
            if dtype.hasobject:
                "".join(data).encode()  # JSON can spell half of a surrogate pair
            if dtype.kind not in "fV":
                return np.array(data, dtype)
            with np.errstate(all="ignore"):
                typed = (wide := np.array(data, np.float64)).astype(dtype)
            infinities = np.count_nonzero(np.isinf(typed))
            if not infinities or infinities == np.count_nonzero(np.isinf(wide)):
                return typed
    raise InvalidArgument(f"{owner} has values that are no {NAMES[dtype]}.")


def _from_bytes(content: memoryview, dtype: DType, owner: str) -> Array:
    if dtype.kind == "O":
        return np.array(_strings(content, owner), object)
    if len(content) % dtype.itemsize:
        raise InvalidArgument(f"{owner} has {len(content)} bytes, which are no {NAMES[dtype]}.")
    if dtype.kind == "b":  # kernels count on 0 and 1
        return np.frombuffer(content, np.uint8).astype(bool)
    return np.frombuffer(content, dtype)


def _strings(content: memoryview, owner: str) -> list[str]:
    strings, start = [], 0
    while start < len(content):
        end = start + 4 + int.from_bytes(content[start : start + 4], "little")
        if end > len(content):
            raise InvalidArgument(f"{owner} has a string that is cut short.")
        try:
            strings.append(str(content[start + 4 : end], "utf-8"))
        except UnicodeError:
            raise InvalidArgument(f"{owner} has a string that is not UTF-8.") from None
        start = end
    return strings
