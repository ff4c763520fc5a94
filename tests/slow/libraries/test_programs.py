"""C++ programs on ONNX Runtime's headers, on this system and on emulated ones."""

import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
from support import assert_close

from bench.c_programs import DRIVER, Client, build, export, peer_library, write_feeds
from bench.models import CACHE, model_path
from bench.workloads import WORKLOADS, Workload

EXAMPLE = Path(__file__).parents[3] / "examples/without_python.cc"
MINGW = (
    "x86_64-w64-mingw32-g++-posix",
    "-static-libstdc++",
    "-static-libgcc",
    "-D_stdcall=__stdcall",
)
WINE = "env", f"WINEPREFIX={CACHE / 'wine'}", "WINEDEBUG=-all", "wine"
ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"
SMALL = [WORKLOADS["minilm_query"], Workload("silero", (3, 576))]


def prepared(folder, workloads, *flags, compiler=("c++",)):
    library = export(folder / "out", *(model_path(x.model) for x in workloads), *flags)
    return library, build(DRIVER, library, folder / "client.exe", compiler)


def check(command, library, workload, folder):
    model, feeds = model_path(workload.model), [workload.feed(seed) for seed in (0, 1)]
    write_feeds(folder, feeds)
    expected = onnxruntime.InferenceSession(model).run(None, feeds[0])
    with Client(command, library, model, folder) as client:
        for _ in range(2):
            client.call("open"), client.call("crowd", 1)
            assert_close(client.outputs(expected), expected, 1e-3, floor=0.1)
            client.call("close")
    assert client.process.returncode == 0


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("native"), [*SMALL, WORKLOADS["magika"]])


def test_the_example_gives_what_it_gives_on_onnx_runtime(native, tmp_path):
    program = build(EXAMPLE, native[0], tmp_path / "example")
    own, peers = (
        subprocess.check_output([program, model_path("minilm")], env={"LD_LIBRARY_PATH": x}).split()
        for x in (native[0], peer_library())
    )
    assert own[0] == b"onnxjit" and own[-10:-1] == peers[-10:-1]
    assert float(own[-1]) == pytest.approx(float(peers[-1]), 1e-4)


def test_nothing_leaks_and_no_thread_is_left(native, tmp_path):
    library, program = native
    write_feeds(tmp_path, [SMALL[1].feed(0), Workload("silero", (9, 576)).feed(1)])
    with Client([program], library, model_path("silero"), tmp_path) as client:
        client.call("open"), client.call("crowd", 2000)
        before = client.call("RssAnon")
        client.call("crowd", 25_000)
        assert client.call("RssAnon") - before < 512 and client.call("Threads") == 2
        for _ in range(300):
            client.call("close"), client.call("open"), client.call("run", 2)
        client.call("close")
        assert client.call("RssAnon") - before < 512 and client.call("Threads") == 1


def test_valgrind_finds_no_leak_and_no_stray_access(native, tmp_path):
    """It has no AVX-512, so the library also has to pick its other level."""
    tool = "valgrind", "-q", "--leak-check=full", "--undef-value-errors=no", "--error-exitcode=9"
    check([*tool, "--fair-sched=yes", native[1]], native[0], SMALL[1], tmp_path)


def test_it_writes_nothing_and_opens_only_its_own_files(native, tmp_path):
    trace = ["strace", "-f", "-o", log := tmp_path / "log", "-e", "trace=%file,mprotect"]
    check([*trace, native[1]], native[0], SMALL[1], tmp_path)
    calls = [x for x in log.read_text().splitlines() if "outputs.bin" not in x]
    assert sum(".weights" in x for x in calls) == 2
    assert not [
        x for x in calls if any(y in x for y in ("O_WRONLY", "O_RDWR", "PROT_EXEC", "mkdir"))
    ]


def test_a_limit_on_memory_gives_a_status(native, tmp_path):
    write_feeds(tmp_path, [Workload("minilm", (4000, 512)).feed(0)] * 2)
    command = "prlimit", f"--as={1 << 30}", native[1]
    with Client(command, native[0], model_path("minilm"), tmp_path) as client:
        client.call("open")
        with pytest.raises(RuntimeError, match=r"(?s)Out of memory.*ended with 1\."):
            client.call("run", 1)


def test_older_processors(native, tmp_path):
    check(["qemu-x86_64", "-cpu", "Haswell", native[1]], native[0], SMALL[1], tmp_path)
    for processor in ("SandyBridge", "Haswell,-xsave", "qemu64"):
        with pytest.raises(RuntimeError, match=r"(?s)lacks instructions.*--target.*ended with 1\."):
            check(["qemu-x86_64", "-cpu", processor, native[1]], native[0], SMALL[1], tmp_path)
    library = export(tmp_path / "old", model_path("silero"), "--target", "avx2,sse4")
    check(["qemu-x86_64", "-cpu", "Nehalem", native[1]], library, SMALL[1], tmp_path)


def test_arm(tmp_path):
    target = "--target", "linux-aarch64:i8mm,dotprod,neon"
    library, program = prepared(tmp_path, SMALL, *target, compiler=["aarch64-linux-gnu-g++"])
    for processor in ("max", "neoverse-n1", "cortex-a53"):
        for workload in SMALL:
            check([*ARM, processor, program], library, workload, tmp_path)


def test_windows(tmp_path):
    (folder := tmp_path / "Größe").mkdir()
    workloads = [*SMALL, WORKLOADS["mobilenetv2"]]
    library, program = prepared(folder, workloads, "--target", "windows-x86_64", compiler=MINGW)
    (library / "libwinpthread-1.dll").symlink_to("/usr/x86_64-w64-mingw32/lib/libwinpthread-1.dll")
    for workload in workloads:
        check([*WINE, program], library, workload, tmp_path)


def test_a_program_for_macos_links_with_its_library(tmp_path):
    """Nothing here can run it."""
    library = export(tmp_path / "out", model_path("silero"), "--target", "macos-aarch64")
    (source := tmp_path / "main.c").write_text(
        "void OrtGetApiBase(); int main() { OrtGetApiBase(); }"
    )
    zig = sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos.11.0"
    subprocess.run([*zig, source, "-L", library, "-lonnxruntime", "-o", tmp_path / "a"], check=True)
    assert b"@rpath/libonnxruntime.1.dylib" in (tmp_path / "a").read_bytes()
