"""Errors in OpenAI's form, whose client picks the class to raise by the status."""

from __future__ import annotations

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from onnxjit.serving import http

TOO_LONG = "context_length_exceeded"


class Refusal(HTTPException):
    """`param` is the request's field that is at fault."""

    def __init__(
        self, cause: str, param: str | None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(status, cause)
        self.param, self.code = param, code


def described(error: Exception) -> dict[str, Any]:
    status, cause = http.diagnosis(error)
    param, code = (error.param, error.code) if isinstance(error, Refusal) else (None, None)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": cause, "type": kind, "param": param, "code": code}}


def response(error: Exception) -> Response:
    return http.error_response(error, described(error))
