"""What this processor is and can do, found without LLVM."""

from __future__ import annotations

import functools
import platform
import sys

from onnxjit.system import host

processor = functools.cache(host.processor)


def system() -> str:
    """The operating system and the architecture."""
    return f"{sys.platform} {platform.machine()}"


def abilities() -> frozenset[str]:
    """The processor's instruction sets. Code compiled here runs wherever all of them are."""
    return processor().abilities | {system()}


def is_amd() -> bool:
    return "AuthenticAMD" in processor().design
