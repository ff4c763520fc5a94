"""The little of HTTP that the service needs, on top of ASGI."""

from __future__ import annotations

import asyncio
import gzip
import io
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import orjson

from onnxjit.errors import Error, InvalidArgument
from onnxjit.serving.rules import STALL_SECONDS

Scope: TypeAlias = Mapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]

_T = TypeVar("_T")

_UPLOAD_SECONDS = 60
"""The time limit of an upload. A request holds its place in the queue while it arrives."""

_SMALL = 1 << 16
"""An answer of so many bytes may be left in the server's buffer, which has this size."""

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

    async def send(self, send: Send) -> bool:
        """Returns once the server has passed the body on, or False if the client stops reading."""
        size, loop = len(self.body), asyncio.get_running_loop()
        named = ("content-type", self.type), ("content-length", str(size)), *self.headers
        headers = [(name.encode(), text.encode()) for name, text in named]
        try:
            async with asyncio.timeout(STALL_SECONDS) as limit:
                await send(
                    {"type": "http.response.start", "status": self.status, "headers": headers}
                )
                for start in range(0, size * (size > _SMALL), _PIECE):
                    await asyncio.sleep(0)
                    piece = self.body[start : start + _PIECE]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    limit.reschedule(loop.time() + STALL_SECONDS)
                # A server takes a message only when it is rid of those before.
                await send(
                    {"type": "http.response.body", "body": b"" if size > _SMALL else self.body}
                )
        except TimeoutError:
            return False
        return True


async def or_error(answering: Awaitable[_T]) -> _T | Answer:
    try:
        return await answering
    except Refusal as refusal:
        return Answer.error(refusal.status, str(refusal))
    except Error as error:
        return Answer.error(400 if isinstance(error, InvalidArgument) else 500, str(error))
    except MemoryError:
        return Answer.error(500, "The server has too little memory for this request.")


def headers_of(scope: Scope) -> dict[str, str]:
    """A header that is repeated stands for the list of its values."""
    headers: dict[str, str] = {}
    for key, value in scope["headers"]:
        name, text = key.decode("latin-1").lower(), value.decode("latin-1")
        headers[name] = f"{headers[name]}, {text}" if name in headers else text
    return headers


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


async def disconnection(receive: Receive) -> None:
    """Waits until the client goes, after its request has arrived."""
    while (await receive())["type"] != "http.disconnect":
        pass


def inflate(body: bytes, encoding: str, most: int) -> bytes:
    """A gzip body may have several members. Nothing else may follow the compressed data."""
    try:
        if encoding == "gzip":
            plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(most + 1)
            check_size(len(plain), most)
            return plain
        plain = (inflater := zlib.decompressobj()).decompress(body, most + 1)
        check_size(len(plain), most)
        if not inflater.eof:
            raise EOFError
    except EOFError:
        raise InvalidArgument(f"The request's {encoding} data is cut short.") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise InvalidArgument(f"The request, or its end, is not {encoding}: {error}.") from None
    if extra := len(inflater.unused_data):
        raise InvalidArgument(f"The request has {extra} bytes after its deflate data.")
    return plain
