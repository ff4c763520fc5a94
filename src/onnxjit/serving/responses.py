"""Writes the protocol's answers, in which every output is a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response

from onnxjit.errors import Fail
from onnxjit.plan.records import Array
from onnxjit.serving.protocol import HEADER_LENGTH, NAMES, NOT_FINITE, Request

_PIECE = 1 << 15
"""The values that are encoded at a time. Other threads can run only in between."""


def write(model: str, version: str, request: Request, results: Mapping[str, Any]) -> Response:
    """If binary tensors follow the JSON, a header has the length of that."""
    message = {"model_name": model, "model_version": version}
    message |= {"id": request.id} if request.id else {}
    head, tails = [orjson.dumps(message)[:-1], b',"outputs":['], list[Any]()
    for position, (name, result) in enumerate(results.items()):
        array, parameters = _as_tensor(name, result)
        if request.in_binary(name):
            tails.append(_to_bytes(array))
            parameters["binary_data_size"] = len(tails[-1])
        output = {"name": name, "datatype": NAMES[array.dtype], "shape": array.shape}
        text = orjson.dumps(output | ({"parameters": parameters} if parameters else {}))
        data = [] if request.in_binary(name) else [b',"data":[', *_to_json(array.ravel()), b"]"]
        head += [b"," * bool(position), text[:-1], *data, b"}"]
    head.append(b"]}")
    if not tails:
        return Response(b"".join(head), media_type="application/json")
    length = {HEADER_LENGTH: str(sum(map(len, head)))}
    return Response(b"".join([*head, *tails]), 200, length, "application/octet-stream")


def _as_tensor(name: str, result: Any) -> tuple[Array, dict[str, Any]]:
    """The maps of a classifier become a matrix. Other sequences get a JSON text for each item."""
    if isinstance(result, list) and result and isinstance(result[0], dict):
        rows = np.array([list(row.values()) for row in result], np.float32)
        return rows, {"labels": orjson.dumps(list(result[0])).decode()}
    if result is None or isinstance(result, list | dict):
        items = result if isinstance(result, list) else [result] * (result is not None)
        return np.array([_json_text(item) for item in items], object), {}
    if not isinstance(result, np.ndarray) or result.dtype not in NAMES:
        raise Fail(f"Output {name!r} is of no type that the protocol has.")
    return result, {}


def _json_text(item: Any) -> str:
    if isinstance(item, dict):
        return orjson.dumps(item, option=orjson.OPT_NON_STR_KEYS).decode()
    data = b"".join(_to_json(item.ravel()))
    return (b'{"shape":%b,"data":[%b]}' % (orjson.dumps(item.shape), data)).decode()


def _to_json(flat: Array) -> Iterator[bytes]:
    for start in range(0, flat.size, _PIECE):
        piece: Any = flat[start : start + _PIECE]
        if flat.dtype.hasobject:
            piece = [_utf8(x).decode(errors="replace") for x in piece]
        elif flat.dtype.kind in "fV" and flat.itemsize < 4:
            piece = piece.astype(np.float32)
        text = orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)
        if b"n" in text and not flat.dtype.hasobject:  # orjson writes null for what is not finite
            text = orjson.dumps([NOT_FINITE.get(repr(x), x) for x in piece.tolist()])
        yield b"," * bool(start) + text[1:-1]


def _utf8(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text


def _to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.kind != "O":
        return array.ravel().view(np.uint8).data
    return b"".join(len(x).to_bytes(4, "little") + x for x in map(_utf8, array.flat))
