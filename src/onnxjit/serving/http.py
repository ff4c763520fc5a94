"""The little of HTTP that the service needs, on top of ASGI."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import orjson

from onnxjit.errors import InvalidArgument

Scope: TypeAlias = Mapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]

_UPLOAD_SECONDS = 60
"""The time limit of an upload. A request holds its place in the queue while it arrives."""

_PIECE = 1 << 18
"""A long answer is sent in pieces, between which other requests get their turn."""


class Refusal(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Answer(NamedTuple):
    body: bytes
    status: int = 200
    type: str = "application/json"
    headers: Sequence[tuple[str, str]] = ()

    @staticmethod
    def of(content: object) -> Answer:
        return Answer(orjson.dumps(content))

    @staticmethod
    def error(status: int, cause: str) -> Answer:
        body = orjson.dumps({"error": cause.encode(errors="backslashreplace").decode()})
        return Answer(body, status, headers=[("retry-after", "1")] * (status == 503))

    async def send(self, send: Send) -> None:
        size = len(self.body)
        named = ("content-type", self.type), ("content-length", str(size)), *self.headers
        headers = [(name.encode(), text.encode()) for name, text in named]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        for end in range(_PIECE, size + _PIECE + (not size), _PIECE):
            piece = self.body[end - _PIECE : end]
            await send({"type": "http.response.body", "body": piece, "more_body": end < size})
            if end < size:
                await asyncio.sleep(0)


def headers_of(scope: Scope) -> dict[str, str]:
    return {
        name.decode("latin-1").lower(): text.decode("latin-1") for name, text in scope["headers"]
    }


def check_size(size: int, most: int) -> None:
    if size > most:
        raise Refusal(413, f"The request is too large. The limit is {most:,} bytes.")


async def read_body(receive: Receive, most: int) -> bytes:
    parts, size, has_more = [], 0, True
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            while has_more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise Refusal(408, "The client left before its request had arrived.")
                parts.append(message.get("body", b""))
                check_size(size := size + len(parts[-1]), most)
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise Refusal(408, f"The request did not arrive in {_UPLOAD_SECONDS} s.") from None
    return b"".join(parts)


def inflate(body: bytes, encoding: str, most: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # it tells gzip and deflate apart
    try:
        body = inflater.decompress(body, most + 1)
    except zlib.error as error:
        raise InvalidArgument(f"The request is not {encoding}: {error}.") from None
    check_size(len(body), most)
    if not inflater.eof:
        raise InvalidArgument(f"The request's {encoding} data is cut short.")
    return body
