"""How many threads this process can keep busy."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onnxjit.devices.cpu.abi import MOST_THREADS


class _Mount(NamedTuple):
    """A hierarchy of cgroups that can limit the processor."""

    controller: str
    """The controller's name in `/proc/self/cgroup`, which is empty for cgroup v2."""
    group: str
    """The cgroup at the top of the mount. In a container, that is often the container's own."""
    point: str


_USUAL_MOUNTS = [
    _Mount("", "/", "/sys/fs/cgroup"),
    *(_Mount("cpu", "/", f"/sys/fs/cgroup/{x}") for x in ("cpu", "cpu,cpuacct", "cpuacct,cpu")),
]


def default_threads(root: Path = Path("/")) -> int:
    """One thread for each physical core that the process may use, within its cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    return max(1, min([cores, MOST_THREADS, *map(math.ceil, _quotas(root))]))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of the process's cgroups and of those above them."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups.update(dict.fromkeys(controllers.split(","), path))
    for mount in list(_mounts(root)) or _USUAL_MOUNTS:
        group, top = PurePosixPath(groups.get(mount.controller, "/")), root / mount.point[1:]
        is_visible = group.is_relative_to(mount.group) and ".." not in group.parts
        within = group.relative_to(mount.group) if is_visible else PurePosixPath()
        for folder in (within, *within.parents):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if mount.controller else ("cpu.max",)
            limit = [word for name in names for word in _read(top / folder / name).split()]
            if len(limit) == 2 and all(part.isdecimal() and int(part) for part in limit):
                yield int(limit[0]) / int(limit[1])


def _mounts(root: Path) -> Iterator[_Mount]:
    for line in _read(root / "proc/self/mountinfo").splitlines():
        own, _, file_system = line.partition(" - ")
        match own.split(" "), file_system.split(" "):
            case [_, _, _, group, point, *_], ["cgroup2", *_]:
                yield _Mount("", _unescaped(group), _unescaped(point))
            case [_, _, _, group, point, *_], ["cgroup", _, flags] if "cpu" in flags.split(","):
                yield _Mount("cpu", _unescaped(group), _unescaped(point))


def _unescaped(path: str) -> str:
    """The kernel writes a space or a backslash in a mount's paths as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def threads_to_copy(size: int) -> int:
    """The threads that are worth starting for so many bytes. A few fill the memory's bandwidth."""
    return min(default_threads(), 4) if size >= 4 << 20 else 1
