"""What the service adds to Starlette: limits on reading a request and on sending its answer."""

from __future__ import annotations

import asyncio
import gzip
import io
import time
import zlib
from collections.abc import Callable
from typing import TypeVar

import orjson
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Send

from onnxjit.errors import InvalidArgument
from onnxjit.serving.rules import STALL_SECONDS

_T = TypeVar("_T")

QUICK_JSON, QUICK_BINARY = 8 << 10, 1 << 20
"""So many bytes take less time to decode or encode than to hand to another thread."""

_UPLOAD_SECONDS = 60
"""The time limit of an upload. A request holds its place in the queue while it arrives."""

_SMALL = 1 << 16
"""An answer of so many bytes may be left in the server's buffer, which has this size."""

_PIECE = 1 << 18
"""A long answer is sent in pieces, between which other requests get their turn."""


class Json(JSONResponse):
    def render(self, content: object) -> bytes:
        return orjson.dumps(content)


async def off_the_loop(is_quick: bool, work: Callable[[], _T]) -> _T:
    return work() if is_quick else await asyncio.to_thread(work)


def diagnosis(error: Exception) -> tuple[int, str]:
    """The status for an error, and its cause."""
    status, cause = 400 if isinstance(error, InvalidArgument) else 500, str(error)
    if isinstance(error, HTTPException):
        status, cause = error.status_code, error.detail
    elif isinstance(error, MemoryError):
        cause = "The server has too little memory for this request."
    return status, cause.encode(errors="backslashreplace").decode()


def error_response(error: Exception, content: object = None) -> Response:
    status, cause = diagnosis(error)
    headers = {"retry-after": "1"} if status == 503 else None
    return Json(content or {"error": cause}, status, headers)


async def departure(receive: Receive) -> HTTPException:
    """Waits until the client of a request that has been read leaves."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return HTTPException(408, "The client left before its answer was ready.")


async def deliver(response: Response, send: Send) -> bool:
    """Returns once the server has passed the body on, or False if the client stops reading.

    A response that sends itself would leave its whole body in the server's buffer, and so free its
    place in the queue for clients that read nothing.
    """
    body, loop = response.body, asyncio.get_running_loop()
    head = {"status": response.status_code, "headers": response.raw_headers}
    try:
        async with asyncio.timeout(STALL_SECONDS) as limit:
            await send({"type": "http.response.start", **head})
            for start in range(0, len(body) if len(body) > _SMALL else 0, _PIECE):
                await asyncio.sleep(0)
                piece = body[start : start + _PIECE]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                limit.reschedule(loop.time() + STALL_SECONDS)
            # A server takes a message only when it is rid of those before.
            await send({"type": "http.response.body", "body": b"" if len(body) > _SMALL else body})
    except TimeoutError:
        return False
    return True


def header(headers: Headers, name: str) -> str | None:
    """A header that is repeated stands for the list of its values."""
    return ", ".join(values) if (values := headers.getlist(name)) else None


def check_size(size: int, most: int) -> None:
    if size > most:
        raise HTTPException(413, f"The request is too large. The limit is {most:,} bytes.")


async def read_request(
    headers: Headers, receive: Receive, most: int, parse: Callable[[bytes], _T]
) -> tuple[_T, float]:
    """The parsed body, and the seconds of decoding it. Bad headers are refused before the body."""
    encoding = (header(headers, "content-encoding") or "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(
            415, f"The encoding {encoding!r} is not supported. Use gzip or deflate."
        )
    body = await read_body(headers, receive, most)

    def decoded() -> tuple[_T, float]:
        start = time.monotonic()
        asked = parse(body if encoding == "identity" else inflate(body, encoding, most))
        return asked, time.monotonic() - start

    return await off_the_loop(encoding == "identity" and len(body) <= QUICK_JSON, decoded)


async def read_body(headers: Headers, receive: Receive, most: int) -> bytes:
    check_size(int(headers.get("content-length", "0").partition(",")[0]), most)
    parts, size, has_more = [], 0, True
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            while has_more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise HTTPException(408, "The client left before its request had arrived.")
                parts.append(message.get("body", b""))
                check_size(size := size + len(parts[-1]), most)
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise HTTPException(408, f"The request did not arrive in {_UPLOAD_SECONDS} s.") from None
    return b"".join(parts)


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
