"""How many threads this process can keep busy."""

from __future__ import annotations

from onnxjit.devices.cpu.abi import MOST_THREADS
from onnxjit.system import host


def default_threads() -> int:
    """One thread for each fast physical core that the process may use."""
    return max(1, min(host.cores(), MOST_THREADS))


def threads_to_copy(size: int) -> int:
    """The threads that are worth starting for so many bytes. A few fill the memory's bandwidth."""
    return min(default_threads(), 4) if size >= 4 << 20 else 1
