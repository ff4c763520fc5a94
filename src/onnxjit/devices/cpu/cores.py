"""How many threads this process can keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from onnxjit.devices.cpu.abi import MOST_THREADS


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use, within its cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    return max(1, min([cores, MOST_THREADS, *map(math.ceil, _quotas(root))]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of the process's cgroups and of those above them."""
    mount = root / "sys/fs/cgroup"
    groups = [line.split(":", 2)[-1] for line in _read(root / "proc/self/cgroup").splitlines()]
    for group in {
        folder for name in ("/", *groups) for folder in (Path(name), *Path(name).parents)
    }:
        within = str(group).lstrip("/")
        old = [_read(mount / "cpu" / within / f"cpu.cfs_{kind}_us") for kind in ("quota", "period")]
        for limit in (_read(mount / within / "cpu.max").split(), old):
            if len(limit) == 2 and all(part.isdigit() and int(part) for part in limit):
                yield int(limit[0]) / int(limit[1])
