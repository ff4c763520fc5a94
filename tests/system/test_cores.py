"""Counts of cores, from what each system reports."""

import os
import sys

import pytest

if sys.platform == "win32":
    pytest.skip("these are POSIX systems", allow_module_level=True)

from onnxjit.system.linux import Linux
from onnxjit.system.macos import MacOS


def quota(group, cores):
    """The files of cgroup v1."""
    limits = {"quota": max(1000 * cores, -1), "period": 1000}
    return {f"sys/fs/cgroup/{group}/cpu.cfs_{name}_us": str(n) for name, n in limits.items()}


CONTAINER = {
    "proc/self/mountinfo": "31 30 0:7 /c /sys/fs/cgroup/x\\040y ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 30 0:8 /c /sys/fs/cgroup/sets ro - cgroup cgroup rw,cpuset"
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"sys/devices/cpu_atom/cpus": "2-5,7"}, 3),
        ({"sys/devices/cpu_atom/cpus": "0-7"}, 8),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/cpu_capacity": str(capacity)
                for i, capacity in enumerate([400] * 4 + [870] * 3 + [1024])
            },
            4,
        ),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "50000 100000"}, 1),
        (quota("cpu", 2), 2),
        (quota("cpu", -1), 8),
        (quota("cpu,cpuacct/a", 3) | {"proc/self/cgroup": "4:cpu,cpuacct:/a/b"}, 3),
        (quota("cpu/b", 1) | {"proc/self/cgroup": "4:cpu:/a\n3:memory:/b\n2:cpuset:/b"}, 8),
        ({"proc/self/cgroup": "3:memory:/b\n0::/a", "sys/fs/cgroup/b/cpu.max": "1 1"}, 8),
        (
            quota("x y", 5)
            | quota("x y/job", 2)
            | CONTAINER
            | {"proc/self/cgroup": "4:cpu:/c/job"},
            2,
        ),
        (quota("x y", 5) | quota("x y/c", 2) | CONTAINER | {"proc/self/cgroup": "4:cpu:/c"}, 5),
        (quota("x y", 5) | quota("sets", 1) | CONTAINER | {"proc/self/cgroup": "4:cpu:/../d"}, 5),
        (
            {
                "proc/self/mountinfo": "30 20 0:9 / /groups rw shared:4 - cgroup2 none rw",
                "proc/self/cgroup": "0::/a:b",
                "groups/a:b/cpu.max": "4000 1000",
            },
            4,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": str(i // 2)
                for i in range(8)
            },
            4,
        ),
    ],
)
def test_linux(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert Linux(tmp_path).cores() == threads


def test_a_mac_counts_its_fast_cores_and_lists_its_features(monkeypatch):
    numbers = {"hw.physicalcpu": 10, "hw.perflevel0.physicalcpu": 6, "hw.optional.neon": 1}
    numbers |= {"hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_I8MM": 0}

    def sysctl(_, name):
        return numbers[name].to_bytes(4, sys.byteorder) if name in numbers else b""

    monkeypatch.setattr(MacOS, "sysctl", sysctl)
    assert (MacOS().cores(), MacOS().llvm_features()) == (6, ["neon", "dotprod"])
    del numbers["hw.perflevel0.physicalcpu"]
    assert MacOS().cores() == 10
