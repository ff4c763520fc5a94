"""Compiles each CUDA kernel to its own cubin, so that plans share them and cores work in
parallel."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from onnxjit.devices.cpu.cores import default_threads
from onnxjit.devices.cuda import nvrtc

_OPTIONS = ("--fmad=false", "--ptxas-options=-v")
"""NVRTC's options. It may fuse only the FMAs that a template asks for, as on every device."""


class Cubin(NamedTuple):
    code: bytes
    registers: int
    spilled: int
    """The bytes of registers that the kernel spills to memory."""


@functools.lru_cache(1024)
def _cubin(source: str, architecture: int) -> Cubin:
    usual = _compile(source, architecture, _OPTIONS)
    # ptxas spills a few registers where that fits one more block on a unit, unless one will do.
    roomy = *_OPTIONS, "--ptxas-options=--minnctapersm=1"
    return _compile(source, architecture, roomy) if usual.spilled else usual


def _compile(source: str, architecture: int, options: Sequence[str]) -> Cubin:
    compiled = nvrtc.compile_cuda(source, architecture, options)
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    counts = (sum(map(int, re.findall(pattern, compiled.log))) for pattern in patterns)
    return Cubin(compiled.cubin, *counts)


def compile_cubins(sources: Sequence[str], architecture: int) -> list[Cubin]:
    pool = ThreadPoolExecutor(default_threads(), "onnxjit-nvrtc")
    try:
        return list(pool.map(_cubin, sources, [architecture] * len(sources)))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C waits only for those under way
