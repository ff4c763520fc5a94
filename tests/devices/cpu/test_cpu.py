import ctypes
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding import ffi
from support import Net, Watched, assert_close, check, normal, one_node, run

from onnxjit import stopping
from onnxjit.compiler import target
from onnxjit.compiler.driver import CompileOptions, compile_model
from onnxjit.compiler.families.cpu import CpuFamily
from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.formats import FORMATS
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span
from onnxjit.compiler.render import llvm, objects
from onnxjit.devices.cpu import abi, identity, linker, relocations
from onnxjit.storage.source import Source
from onnxjit.system.base import known_by_design


def every_engine():
    net = Net()
    y = first = net.Conv(net.input("x", ["n", 3, 20, 20]), normal(64, 3, 3, 3), pads=[1] * 4)
    y = net.MaxPool(net.Gelu(net.Conv(y, normal(64, 1, 3, 3), group=64)), kernel_shape=[2, 2])
    y = net.Sin(net.Cast(net.Cast(net.Reshape(y, [0, 64, -1]), to=11), to=1))
    y = net.MatMul(net.Softmax(net.MatMul(y, net.Transpose(y, perm=[0, 2, 1]))), y)
    return net.model(y, first)  # as an output, the first convolution joins no chain


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "tile"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma", "6x16"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f", "6x64"),
        ("x86_64-unknown-linux-gnu", "nehalem", "+sse4.2", "6x8"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", "6x16"),
        ("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma", "6x16"),
        ("arm64-apple-darwin23.1.0", "apple-m1", "+neon,+dotprod", "6x16"),
    ],
)
def test_other_processors_get_their_own_tile_and_need_no_library(triple, cpu, features, tile):
    model = Model(Source(every_engine().SerializeToString()))
    family = CpuFamily(target.describe(triple, cpu, features))
    plan = compile_model(model, CompileOptions([DeviceTarget("cpu", family)]))
    assert tile in next(task.detail[-1] for task in plan.segments[0].tasks if task.engine == "conv")
    module = plan.devices[0].module
    image, offsets = linker.lay_out([*module.objects, *module.pool], module.routines)
    assert all(0 <= offset < len(image) for found in offsets for offset in found.values())


@pytest.mark.parametrize(
    ("cpu", "features", "engine"),
    [
        ("haswell", "", "matmul"),
        ("skylake-avx512", ",+avx512f,+avx512bw", "matmul"),
        ("alderlake", ",+avxvnni", "int16_matmul"),
    ],
)
def test_half_takes_int16_only_where_that_is_faster(cpu, features, engine):
    model, _ = one_node("MatMul", normal(96, 256), normal(256, 192), constants=[1])
    chosen = target.describe("x86_64-unknown-linux-gnu", cpu, "+avx,+avx2,+fma" + features)
    options = CompileOptions([DeviceTarget("cpu", CpuFamily(chosen))], formats=FORMATS["half"])
    (task,) = compile_model(Model(Source(model.SerializeToString())), options).segments[0].tasks
    assert task.engine == engine


def crowded():
    """A function with more live values than there are registers, and a frame of several pages."""
    k = Code("crowded", arity=1)
    words = k.argument(0).pointer(np.dtype(np.int64))
    live = [(words + n).load() for n in range(30)]
    vectors = [(words + 8 * n).load(Span(8)) for n in range(150)]
    words.atomic("add", 1)
    for n, (word, vector) in enumerate(itertools.zip_longest(live, vectors)):
        (words + 8 * n).store(vector * (word or 3))
    k.call("crowded", words.address())
    return k


def assembly(triple, cpu):
    chosen = target.describe(triple, cpu, "")
    unit = objects._Unit(llvm.render([crowded()], chosen), chosen)
    return objects._idle_machines[chosen, objects._LEVEL][0].emit_assembly(unit.module)


@pytest.mark.unshared
def test_llvmlites_private_call_takes_no_lock_and_emits_what_its_public_one_does():
    source, locks = llvm.render([crowded()], chosen := target.host_target()), []
    unit, other = (objects._Unit(source, chosen) for _ in range(2))
    expected = objects._idle_machines[chosen, objects._LEVEL][0].emit_object(other.module)
    ffi.register_lock_callback(*(callbacks := (lambda: locks.append(1), bool)))
    try:
        unit.emit()
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert not locks and unit.code() == expected


def test_numpys_private_table_has_the_processors_features():
    baseline = np.show_config("dicts")["SIMD Extensions"]["baseline"]
    assert baseline and known_by_design("name", "design").abilities > {"design", *baseline}


@pytest.mark.unshared
def test_apples_and_windows_conventions_on_arm():
    assert "x18" in assembly("aarch64-unknown-linux-gnu", "generic")
    for triple in ("arm64-apple-darwin23.1.0", "aarch64-pc-windows-msvc"):
        code = assembly(triple, "generic")
        assert not re.search(r"\b[xw]18\b", code) and re.search(r"(mov|add)\s+x29, sp", code)
    assert re.search(r"#1, lsl #12.*\n\s+(str|ldr)\s+xzr, \[sp\]", code)  # a probe of each page


@pytest.mark.unshared
def test_the_convention_of_windows_on_x86():
    code = assembly("x86_64-pc-windows-msvc", "x86-64")
    prologue = code.partition("(%rcx)")[0]
    assert all(re.search(rf"movaps\s+%xmm{n}, \d+\(%rsp\)", prologue) for n in range(6, 16))
    assert re.search(r"subq\s+\$4096, %rsp.*\n\s+movq\s+\$0, \(%rsp\)", code)
    assert "(%rcx)" in code and "__chkstk" not in code


@pytest.mark.parametrize(
    ("kind", "instruction", "here", "symbol", "linked"),
    [
        (275, 0x90000008, 0x1FFC, 0x7010, 0xD0000028),  # adrp x8, six pages on
        (275, 0x90000008, 0x3000, 0x2FF0, 0xF0FFFFE8),  # and one back
        (277, 0x91000108, 0, 0x7123, 0x91048D08),  # add x8, x8, #0x123
        (299, 0x3DC00100, 0, 0x7120, 0x3DC04900),  # ldr q0, [x8, #0x120]
        (283, 0x94000000, 0x40, 0x20, 0x97FFFFF8),  # bl, 32 bytes back
    ],
)
def test_arms_relocations(kind, instruction, here, symbol, linked):
    image = bytearray(here) + instruction.to_bytes(4, "little")
    relocations.apply(image, relocations.AARCH64, kind, here, symbol)
    assert int.from_bytes(image[here:], "little") == linked


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and counts threads in /proc")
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


@pytest.mark.skipif(identity.system() != "linux x86_64", reason="the constant below is theirs")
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


def test_a_long_run_can_be_stopped_between_tasks(monkeypatch):
    monkeypatch.setattr(abi, "EFFORT_PER_PIECE", 1000)
    with stopping.watching(options := Watched()):
        session = check(every_engine(), {"x": normal(1, 3, 20, 20)}, tolerance=1e-3)
    assert options.reads >= len(session.explain().tasks) > 5


def test_the_process_exits_cleanly_while_workers_spin_or_sleep():
    script = (
        "import sys, time; from support import *; x = normal(300, 300); apply('MatMul', x, x);"
        "time.sleep(float(sys.argv[1]))"
    )
    for pause in ("0", "0.1"):
        tests = Path(__file__).parents[2]
        assert subprocess.run([sys.executable, "-c", script, pause], cwd=tests).returncode == 0
