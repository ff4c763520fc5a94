"""Compiles CUDA C to cubins. That takes neither a driver nor a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from onnxjit.errors import Fail, Unavailable, printable

OLDEST = 75


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str
    names: list[str]
    """The mangled name of each expression that was asked for."""


@functools.cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        raise Unavailable(
            'NVRTC is not installed. Install the extra: pip install "onnxjit[cuda]".'
        ) from None
    return major, minor


def architectures() -> list[int]:
    version()
    return [number for number in _result(nvrtc.nvrtcGetSupportedArchs()) if number >= OLDEST]


def compile_cuda(
    source: str, architecture: int, options: Sequence[str] = (), names: Sequence[str] = ()
) -> Compiled:
    """Compiles a source to a cubin. Several threads may compile at the same time."""
    # Only sm_90a has `wgmma`. Its cubins run on sm_90 alone, but no later GPU runs those of sm_90.
    target = f"sm_{architecture}{'a' * (architecture == 90)}"
    # NVRTC's own cache would start the driver, and we have one of our own.
    own = [f"--gpu-architecture={target}", *["--no-cache"] * (version() >= (12, 9))]
    flags = [flag.encode() for flag in (*own, *options)]
    with _program(source) as program:
        for name in names:
            _result(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status:
            lines = "\n".join(map(printable, (log.strip() or status.name).splitlines()))
            raise Fail(f"The kernels do not build for sm_{architecture}:\n{lines}")
        return Compiled(
            _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
            log,
            [_text(_result(nvrtc.nvrtcGetLoweredName(program, x.encode()))) for x in names],
        )


@contextlib.contextmanager
def _program(source: str) -> Iterator[Any]:
    program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise Fail(f"NVRTC failed with {returned[0].name}.")
    return returned[-1]


def _fetch(program: Any, size: Any, content: Any) -> bytes:
    _result(content(program, buffer := bytearray(_result(size(program)))))
    return bytes(buffer)


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace")
