"""Owners and mode bits. The group's bits also bound what a POSIX access control list grants."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import BinaryIO

from onnxjit.system.access.writers import Writers

LET_READ, STOP_WRITING = "chmod -R a+rX", "chmod -R go-w"


def writers_of(file: BinaryIO | Path) -> Writers:
    status = os.stat(file if isinstance(file, Path) else file.fileno())
    is_shared = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return Writers(owner=status.st_uid not in (0, os.geteuid()), others=is_shared)


def make_folder(path: Path, private: bool) -> None:
    """Makes a folder that no other user can write to. The umask says who can read it, unless it is
    private."""
    path.mkdir(0o700 if private else 0o755)
