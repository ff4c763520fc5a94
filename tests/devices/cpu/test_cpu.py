import ctypes
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import Net, assert_close, check, normal, run

from onnxjit.compiler import target
from onnxjit.compiler.driver import CompileOptions, compile_model
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.devices.cpu import commands, linker
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.storage.source import Source


def every_engine():
    net = Net()
    y = net.Conv(net.input("x", ["n", 3, 20, 20]), normal(64, 3, 3, 3), pads=[1] * 4)
    y = net.MaxPool(net.Gelu(net.Conv(y, normal(64, 1, 3, 3), group=64)), kernel_shape=[2, 2])
    y = net.Sin(net.Cast(net.Cast(net.Reshape(y, [0, 64, -1]), to=11), to=1))
    net.MatMul(net.Softmax(net.MatMul(y, net.Transpose(y, perm=[0, 2, 1]))), y)
    return net.model()


def test_mcjit_links_the_same_code(monkeypatch):
    monkeypatch.setattr(commands, "link", linker.link_with_llvm)
    check(every_engine(), {"x": normal(2, 3, 20, 20)}, tolerance=1e-3)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "tile"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma", "6x16"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f", "6x64"),
        ("x86_64-unknown-linux-gnu", "nehalem", "+sse4.2", "6x8"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", "6x16"),
    ],
)
def test_other_processors_get_their_own_tile_and_need_no_library(triple, cpu, features, tile):
    model = Model(Source(every_engine().SerializeToString()))
    plan = compile_model(
        model, CompileOptions([target.DeviceTarget("cpu", target.describe(triple, cpu, features))])
    )
    assert tile in next(task.detail[-1] for task in plan.segments[0].tasks if task.engine == "conv")
    module = plan.devices[0].module
    for code in (*module.objects, module.pool):
        assert linker._Elf(code).undefined == []


@pytest.mark.real_memory
def test_a_forked_child_has_its_own_workers():
    net, x = Net(), normal(400, 400)
    net.MatMul(net.input("x", x.shape), x)
    session = net.session()
    expected = session.run(None, {"x": x})[0]
    if (child := os.fork()) == 0:
        signal.alarm(60)
        same = np.array_equal(session.run(None, {"x": x})[0], expected)
        os._exit(0 if same and len(os.listdir("/proc/self/task")) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant below is x86's")
def test_workers_take_the_callers_rounding_mode():
    net, upward, libm = Net(), 0x800, ctypes.CDLL("libm.so.6")
    net.Add(net.input("x", ["n"]), 1e-12)
    session, x = net.session(threads=4), np.ones(4_000_000, np.float32)
    assert_close(run(session, x=x), [x], 0)
    libm.fesetround(upward)
    try:
        results = [session.run(None, {"x": x})[0] for _ in range(5)]
    finally:
        libm.fesetround(0)
    assert all((y > 1).all() for y in results)


def test_a_long_run_returns_to_python_between_tasks(monkeypatch):
    monkeypatch.setattr(commands, "EFFORT_PER_CALL", 1000)
    checks = []
    monkeypatch.setattr("onnxjit.stopping.check", lambda: checks.append(1))
    check(every_engine(), {"x": normal(1, 3, 20, 20)}, tolerance=1e-3)
    assert len(checks) > 10


def test_the_process_exits_cleanly_while_workers_spin_or_sleep():
    script = (
        "import sys, time; from support import *; x = normal(300, 300); apply('MatMul', x, x);"
        "time.sleep(float(sys.argv[1]))"
    )
    for pause in ("0", "0.1"):
        tests = Path(__file__).parents[2]
        assert subprocess.run([sys.executable, "-c", script, pause], cwd=tests).returncode == 0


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
def test_default_threads(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert default_threads(tmp_path) == threads
