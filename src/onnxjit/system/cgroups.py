"""The limits that Linux's control groups set on a process's share of the processor and memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Mount(NamedTuple):
    """A hierarchy of cgroups that can limit a resource."""

    controller: str
    """The controller's name in `/proc/self/cgroup`, which is empty for cgroup v2."""
    group: str
    """The cgroup at the top of the mount. In a container, that is often the container's own."""
    point: str


_USUAL_MOUNTS = [
    _Mount("", "/", "/sys/fs/cgroup"),
    *(_Mount("cpu", "/", f"/sys/fs/cgroup/{x}") for x in ("cpu", "cpu,cpuacct", "cpuacct,cpu")),
    _Mount("memory", "/", "/sys/fs/cgroup/memory"),
]


def read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of the process's cgroups and of those above them."""
    for folder, is_v1 in _folders(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        limit = [word for name in names for word in read_text(folder / name).split()]
        if len(limit) == 2 and all(part.isdecimal() and int(part) for part in limit):
            yield int(limit[0]) / int(limit[1])


def memory_limits(root: Path) -> Iterator[int]:
    """The limits, in bytes, of the process's cgroups and of those above them."""
    for folder, is_v1 in _folders(root, "memory"):
        limit = read_text(folder / ("memory.limit_in_bytes" if is_v1 else "memory.max"))
        if limit.isdecimal():
            yield int(limit)


def _folders(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The cgroups that may limit a resource of the process, and whether each is of cgroup v1."""
    groups = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups.update(dict.fromkeys(controllers.split(","), path))
    usual = [mount for mount in _USUAL_MOUNTS if mount.controller in ("", controller)]
    for mount in list(_mounts(root, controller)) or usual:
        group, top = PurePosixPath(groups.get(mount.controller, "/")), root / mount.point[1:]
        is_visible = group.is_relative_to(mount.group) and ".." not in group.parts
        within = group.relative_to(mount.group) if is_visible else PurePosixPath()
        for folder in (within, *within.parents):
            yield top / folder, bool(mount.controller)


def _mounts(root: Path, controller: str) -> Iterator[_Mount]:
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        own, _, file_system = line.partition(" - ")
        match own.split(" "), file_system.split(" "):
            case [_, _, _, group, point, *_], ["cgroup2", *_]:
                yield _Mount("", _unescaped(group), _unescaped(point))
            case [_, _, _, group, point, *_], ["cgroup", _, has] if controller in has.split(","):
                yield _Mount(controller, _unescaped(group), _unescaped(point))


def _unescaped(path: str) -> str:
    """The kernel writes a space or a backslash in a mount's paths as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)
