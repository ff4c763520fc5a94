"""Counts of cores, from what each system reports."""

import os
import struct
import sys

import pytest

if sys.platform == "win32":
    pytest.skip("these are POSIX systems", allow_module_level=True)

from onnxjit.system.linux import Linux
from onnxjit.system.macos import MacOS
from onnxjit.system.processor_groups import fast_cores, group_for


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


@pytest.mark.parametrize(
    ("groups", "path", "content", "limit"),
    [
        ("0::/a/b", "a/memory.max", "5000", 5000),
        ("0::/a/b", "a/memory.max", "max", None),
        ("4:cpu:/b\n3:memory:/a", "memory/a/memory.limit_in_bytes", "7000", 7000),
        ("4:cpu:/a\n3:memory:/b", "memory/a/memory.limit_in_bytes", "7000", None),
    ],
)
def test_the_memory_of_a_cgroup(tmp_path, groups, path, content, limit):
    physical = Linux(tmp_path).memory()
    for name, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{path}": content}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert physical > 1 << 28 and Linux(tmp_path).memory() == (limit or physical)


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ({}, 20),
        ({"Performance": 6, "Efficiency": 4}, 6),
        ({"Super": 4, "Efficiency": 6}, 4),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Standard": 3}, 3),
    ],
)
def test_a_mac_counts_its_fast_cores(levels, threads, monkeypatch):
    values = {"hw.physicalcpu": bytes([20]), "hw.nperflevels": bytes([len(levels)])}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = bytes([count])
    monkeypatch.setattr(MacOS, "sysctl", lambda _, name: values.get(name, b""))
    assert MacOS().cores() == threads


def records_of(*groups):
    """Each group is the classes of its cores, which have two logical processors each."""
    return b"".join(
        struct.pack("<IIBB20xHQH6x", 0, 48, 1, performance, 1, 3 << 2 * core, group)
        for group, classes in enumerate(groups)
        for core, performance in enumerate(classes)
    )


@pytest.mark.parametrize(
    ("groups", "own", "allowed", "expected"),
    [
        ([[0] * 24] * 2, 0, None, [0] * 24 + [1] * 24),
        ([[0] * 24] * 2, 1, None, [1] * 24 + [0] * 24),
        ([[0] * 24] * 2, 1, 0b110111, [1] * 3),
        ([[1, 1, 0, 0, 0]], 0, None, [0] * 2),
        ([[1, 1, 0, 0, 0]], 0, 0b1111110000, [0] * 3),
    ],
)
def test_windows_counts_the_cores_of_every_group(groups, own, allowed, expected):
    assert [core.group for core in fast_cores(records_of(*groups), own, allowed)] == expected


def test_windows_moves_only_the_workers_that_their_first_group_has_no_core_for():
    cores = fast_cores(records_of([0] * 3, [0] * 2), 1, None)
    places = [group_for(cores, thread) for thread in range(6)]
    assert places == [None] * 2 + [(0, 0b111111)] * 3 + [None]
