"""Bounds the files that sessions hold open, so that a process with many does not run out."""

from __future__ import annotations

import os
import weakref

holders: weakref.WeakSet[object] = weakref.WeakSet()
"""The objects that each hold one descriptor."""


def has_spare() -> bool:
    """All holders together get at most a quarter of the descriptors that the process may have."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return limit < 0 or len(holders) < limit // 4
