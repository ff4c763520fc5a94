"""What every system has to provide, tried on the one that runs the tests."""

import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import support
from support import Net, normal

import onnxjit
from onnxjit.devices.cpu import memory
from onnxjit.files import replacing
from onnxjit.storage.cache import Cache
from onnxjit.system import host


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        cwd=Path(support.__file__).parent,
        env=os.environ | environment,
    )


@pytest.fixture
def model(tmp_path):
    """It has a megabyte of weights, so its file is hashed and its plan is mapped."""
    (folder := tmp_path / "мои модели 模型").mkdir()
    net = Net()
    net.MatMul(net.input("x→", ["n", 600]), normal(600, 600))
    (path := folder / "a model.onnx").write_bytes(net.model().SerializeToString())
    return path


@pytest.mark.skipif(sys.platform == "darwin", reason="it maps only what root owns")
def test_a_mapped_file_can_be_replaced(tmp_path):
    (path := tmp_path / "plan").write_bytes(b"old" * 5000)
    with host.open_to_read(path) as file:
        mapped = host.map_file(file, 15000)
    with replacing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new" and bytes(mapped[:3]) == b"old"


@pytest.mark.skipif(sys.platform == "darwin", reason="it maps only what root owns")
def test_a_mapping_keeps_its_bytes_or_its_writers_out(tmp_path):
    (path := tmp_path / "plan").write_bytes(b"old" * 5000)
    with host.open_to_read(path) as file:
        mapped = host.map_file(file, 15000)
    with contextlib.suppress(PermissionError), open(path, "r+b") as file:
        file.write(b"new")
    assert bytes(mapped) == b"old" * 5000


def test_a_file_that_is_being_written_is_not_mapped(tmp_path):
    (path := tmp_path / "plan").write_bytes(b"old" * 5000)
    with open(path, "r+b"), host.open_to_read(path) as file:
        assert host.map_file(file, 15000) is None


def test_threads_read_one_file_at_once(tmp_path):
    (path := tmp_path / "numbers").write_bytes(np.arange(4000, dtype=np.int32).tobytes())
    with host.open_to_read(path) as file, ThreadPoolExecutor(4) as pool:
        words = list(pool.map(lambda n: host.read_at(file, 4 * n, 4), range(4000)))
    assert b"".join(words) == path.read_bytes()


def test_a_change_shows_in_a_files_state(tmp_path):
    (path := tmp_path / "file").write_bytes(b"one")
    with host.open_to_read(path) as file:
        before = host.state_of(file)
        assert abs(time.time_ns() - before.changed_ns) < 60 * 10**9
        time.sleep(0.05)
        path.write_bytes(b"two")
        assert host.state_of(file).changed_ns > before.changed_ns


@pytest.mark.real_memory
def test_a_block_grows_where_it_is():
    block = memory.GrowableBlock()
    address = block.reserve(40 << 20)
    assert block.reserve(70 << 20) == address and block.bytes.size >= 70 << 20
    block.bytes[-1] = 1
    assert (block.bytes.size == 70 << 20) == (sys.platform == "win32")
    assert block.reserve(200 << 20) and not block.bytes[-1]


def test_the_guard_page_is_fatal():
    script = "import ctypes, support; x = support.normal(9); y = support.fenced(x); print(flush=1);"
    done = python("-c", script + "ctypes.string_at(y.ctypes.data, y.nbytes + 1)")
    assert done.stdout and done.returncode


def test_the_processor():
    assert 1 <= host.cores() <= os.cpu_count() and host.processor().abilities
    assert host.peak_memory() > 20 << 20


def test_the_cache_lets_one_process_in_at_a_time(tmp_path):
    script = (
        "import sys, time, pathlib; from onnxjit.storage import cache; cache._LONGEST_WAIT = 1\n"
        "start = time.monotonic()\n"
        "with cache.Cache(pathlib.Path(sys.argv[1])).lock('a'): print(time.monotonic() - start)"
    )
    with Cache(tmp_path).lock("a"):
        assert float(python("-c", script, tmp_path).stdout) >= 1


WARM = """
import hashlib, sys, numpy, onnxjit
from onnxjit.system import host
read, host.read_at = host.read_at, lambda *a: sizes.append(a[2]) or read(*a)
sizes = []
session = onnxjit.InferenceSession(sys.argv[1])
for rows in sys.argv[2:]:
    session.run(None, {"x\\u2192": numpy.ones((int(rows), 600), "f4")})
print("llvmlite" in sys.modules, sum(sizes) > 1 << 20)
"""


def test_a_warm_start_stores_and_finds_its_variants(model):
    def start(*rows):
        done = python("-c", WARM, model, *rows, ONNXJIT_CACHE=str(model.with_name("кэш")))
        assert not done.returncode, done.stderr
        return done.stdout.split()

    assert start(3) == [b"True", b"True"]
    assert start(3, 0)[0] == b"True"  # no rows take a variant, while the first plan is mapped
    assert start(0, 3) == [b"False", b"False"]


def test_commands_on_a_console_that_is_not_utf8(model):
    done = python("-m", "onnxjit", "run", model, PYTHONIOENCODING="cp437")
    assert not done.returncode and rb"x\u2192" in done.stderr and b"1x600" in done.stdout


def test_exec_gives_a_script_the_alias_and_returns_its_status(model):
    (script := model.with_name("мой script.py")).write_text(
        "import sys, onnxruntime; sys.exit(7 * hasattr(onnxruntime, '__onnxjit__') + len(sys.argv))"
    )
    assert python("-m", "onnxjit", "exec", script, "two words").returncode == 9


SPAWN = """
import multiprocessing, operator, pickle, sys, numpy
session, feed = pickle.load(open(sys.argv[1], "rb")), {"x\\u2192": numpy.ones((2, 600), "f4")}
with multiprocessing.get_context("spawn").Pool(1) as pool:
    (theirs,) = pool.apply(operator.methodcaller("run", None, feed), [session])
sys.exit(not numpy.array_equal(theirs, session.run(None, feed)[0]))
"""


def test_a_session_goes_to_a_spawned_process(model):
    (path := model.with_name("pickle")).write_bytes(pickle.dumps(onnxjit.InferenceSession(model)))
    done = python("-c", SPAWN, path)
    assert not done.returncode, done.stderr


INTERRUPT = """
import signal, threading, numpy, support
net, body = support.Net(), support.Net(prefix="b")
body.input("i", [], numpy.int64)
going, x = body.input("going", [], bool), body.input("state", [4])
net.Loop("", True, net.input("x", [4]), body=body.body(going, body.Neg(x)))
session = net.session()
threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
try:
    session.run(None, {"x": numpy.ones(4, "f4")})
except KeyboardInterrupt:
    print("stopped")
"""


def test_ctrl_c_stops_an_endless_loop():
    assert python("-c", INTERRUPT).stdout.strip() == b"stopped"


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has processor groups")
def test_a_worker_can_be_moved_within_processor_groups(monkeypatch):
    """With one group, a narrower mask has to stand in for another group."""
    from onnxjit.system import processor_groups, windows

    def moved():
        host.place_thread(threading.get_ident(), 1)
        place = (ctypes.c_uint64 * 2)()
        assert ctypes.windll.kernel32.GetThreadGroupAffinity(ctypes.c_void_p(-2), place)
        return list(place)

    monkeypatch.setattr(windows, "_SPREADS_THREADS", 1 << 30)
    monkeypatch.setattr(windows, "group_for", lambda *_: processor_groups.Affinity(0, 1))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(moved).result() == [1, 0]
