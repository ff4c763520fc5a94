"""The library knows its models and its weights, and the command says what it cannot export."""

import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from c_client import Api, Status
from support import Net, assert_close, load, normal
from typer.testing import CliRunner

import onnxjit
from onnxjit.cli.main import app
from onnxjit.devices.cpu import identity, levels

pytestmark = pytest.mark.xdist_group("export_files")

FEED = {"ids": np.array([5, 9000])}


def table(seed=0):
    """It is large enough to be known by a sample of its pages."""
    net = Net()
    net.Gather(normal(10_000, 40, seed=seed), net.input("ids", ["n"], np.int64))
    return net.model()


def save_with_data(model, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")


@pytest.fixture(scope="module")
def library(exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("Größe und files")
    for seed, name in enumerate(("a", "b"), 1):
        save_with_data(table(seed), folder / name / "model.onnx")
    return exported(folder, {"table": table(), "a/model": None, "b/model": None})


def answer(api, model, **options):
    with api.session(model, **options) as session:
        return session.run(FEED)[0]


def rows(seed):
    return normal(10_000, 40, seed=seed)[FEED["ids"]]


def test_a_model_is_known_by_its_content(library, tmp_path):
    path = library.paths["table"]
    for model in (path, shutil.copy(path, tmp_path / "renamed"), path.read_bytes()):
        assert_close([answer(library.api, model)], [rows(0)], 0)
    for seed, name in enumerate(("a/model", "b/model"), 1):
        assert_close([answer(library.api, library.paths[name])], [rows(seed)], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_file_that_keeps_its_time_is_not_read_whole(library, tmp_path):
    def bytes_read(model):
        before = int(open("/proc/thread-self/io").read().split()[1])  # noqa: SIM115
        answer(library.api, model)
        return int(open("/proc/thread-self/io").read().split()[1]) - before

    path = library.paths["table"]
    os.utime(rounded := shutil.copy(path, tmp_path / "tar"), (0, path.stat().st_mtime_ns // 10**9))
    assert max(map(bytes_read, (path, rounded))) < 200_000
    assert bytes_read(shutil.copy(path, tmp_path / "new")) > path.stat().st_size


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_change_of_any_one_bit_is_noticed(as_bytes, library, tmp_path):
    original = library.paths["table"].read_bytes()
    for at in [*np.random.default_rng(0).integers(0, len(original), 12), 0, len(original) - 1]:
        (changed := bytearray(original))[at] ^= 1
        (path := tmp_path / "model.onnx").write_bytes(changed)
        with pytest.raises(Status, match=r"none of the models.*'table.onnx'.*`onnxjit export`"):
            answer(library.api, bytes(changed) if as_bytes else path)


def test_external_data_is_checked(library, tmp_path):
    save_with_data(table(seed=3), path := tmp_path / "model.onnx")
    with pytest.raises(Status, match=r"weights.bin' is not what .* `onnxjit export`"):
        answer(library.api, path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(Status, match=r"weights\.bin' does not exist"):
        answer(library.api, path)
    with pytest.raises(Status, match="Load it by its path"):
        answer(library.api, path.read_bytes())
    key, folder = (
        "session.model_external_initializers_file_folder_path",
        library.paths["b/model"].parent,
    )
    assert_close([answer(library.api, path.read_bytes(), entries={key: str(folder)})], [rows(2)], 0)


def test_what_is_no_model(library, tmp_path):
    with pytest.raises(Status, match="does not exist") as caught:
        answer(library.api, tmp_path / "absent.onnx")
    assert caught.value.code == 3
    (tmp_path / "empty").touch()
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(Status, match=r"none of the models|cannot be read"):
            answer(library.api, path)


def test_weights_that_are_truncated_foreign_or_missing(library, tmp_path):
    folder = shutil.copytree(library.folder, tmp_path / "moved")
    api, (weights,) = Api(folder / library.library.name), folder.glob("table-*.weights")
    assert_close([answer(api, library.paths["table"])], [rows(0)], 0)
    whole, other = weights.read_bytes(), next(folder.glob("model-*.weights")).read_bytes()
    for content, words in (
        (whole[:-1], "truncated"),
        (b"", "truncated"),
        (other, "another export"),
    ):
        weights.write_bytes(content)
        with pytest.raises(Status, match=f"{weights.name}' is .*{words}"):
            answer(api, library.paths["table"])
    weights.unlink()
    with pytest.raises(Status, match=r"does not exist.*copy all of its folder"):
        answer(api, library.paths["table"])


@pytest.mark.skipif(
    not shutil.which("readelf") or sys.platform != "linux", reason="it takes readelf"
)
def test_the_library_needs_only_the_c_library(library):
    done = subprocess.run(["readelf", "-aW", library.library], capture_output=True, text=True)
    needed = [line.split("[")[1] for line in done.stdout.splitlines() if "(NEEDED)" in line]
    assert needed == ["libc.so.6]", "libm.so.6]", "libpthread.so.0]", "libdl.so.2]"]
    assert not done.stderr and "VERS_1.31.1" in done.stdout and " RWE " not in done.stdout


def with_a_map():
    net = Net()
    net.ZipMap(net.input("x", ["n", 2]), domain="ai.onnx.ml", classlabels_int64s=[0, 1], name="zip")
    return net.model()


def with_strings():
    net = Net()
    net.Identity(net.input("x", ["n"], object))
    return net.model()


def without_a_rank():
    net = Net()
    net.Neg(net.input("x", None))
    return net.model()


def with_a_sine():
    net = Net()
    net.Sin(net.input("x", [2]), name="wave")
    return net.model()


@pytest.mark.filterwarnings("ignore:These operators")
@pytest.mark.parametrize(
    ("make", "flags", "words"),
    [
        (with_a_map, [], r"node 'zip' \(.*ZipMap\) is a step in Python.*zipmap=False"),
        (with_a_sine, [], r"node 'wave' \(Sin\) is a step in Python"),
        (with_strings, [], r"input 'x' is tensor\(string\)"),
        (without_a_rank, [], "--feed or --shape"),
        (table, ["--shape", "other=3"], "no input 'other'"),
        (table, ["--target", "plan9-mips"], "no target 'plan9-mips'"),
        (table, ["--target", "linux-aarch64:avx2"], "no level 'avx2', only i8mm"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(
    make, flags, words, exported, tmp_path, sine_on_host
):
    with pytest.raises(onnxjit.Error, match=words):
        exported(tmp_path, {"model": make()}, *flags, level=None)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_shape_that_comes_again_is_another_feed(exported, tmp_path):
    flags = "-s", "x=3", "-s", "x=2x2", "-s", "ids=4"
    library = exported(tmp_path, {"open": without_a_rank(), "table": table()}, *flags)
    assert [plan[0] for plan in library.plans("open")] == ["'x' has rank 1", "'x' has rank 2"]
    with library.session("open") as session:
        assert session.run({"x": normal(5, 7)})[0].shape == (5, 7)
        with pytest.raises(Status, match=r"another rank.*'x' \[1, 1, 1\]"):
            session.run({"x": normal(1, 1, 1)})
    with pytest.raises(onnxjit.Error, match="No model takes 'z=1'"):
        exported(tmp_path, {"open": None, "table": None}, *flags, "-s", "z=1")
    assert library.library.exists() and len(list(library.folder.iterdir())) == len(
        library.report["files"]
    )


@pytest.mark.parametrize(
    ("text", "processor", "meant"),
    [
        ("linux-x86_64", "icelake-server", "linux-x86_64:avx512,avx2"),
        ("Windows-AMD64", "znver4", "windows-x86_64:zen4,avx2"),
        ("linux-x64", "znver3", "linux-x86_64:avx512,zen3"),
        (" linux-x86-64: AVX2, AVX-512 ", "znver5", "linux-x86_64:avx512,avx2"),
        ("linux-arm64", "znver5", "linux-aarch64:dotprod,neon"),
    ],
)
def test_targets(text, processor, meant):
    assert str(levels.platform_named(text, processor)) == meant


@pytest.mark.parametrize(
    ("target", "name", "machine"),
    [
        ("linux-aarch64:neon", "libonnxruntime.so.1", 183),
        ("windows-x86_64:sse4", "onnxruntime.dll", 0x8664),
    ],
)
def test_other_systems_need_no_linker(target, name, machine, exported, tmp_path):
    """`make test-export` runs such libraries."""
    content = (exported(tmp_path, {"model": table()}, level=target).folder / name).read_bytes()
    assert struct.unpack_from("<H", content, 68 if name.endswith("dll") else 18) == (machine,)
    assert b"OrtGetApiBase\0" in content


@pytest.mark.skipif("avx2" not in identity.abilities(), reason="it takes Linux and AVX2")
def test_a_saved_plan_for_several_levels_starts_warm_on_each(tmp_path, monkeypatch, compiles):
    net = Net()
    net.Relu(net.MatMul(net.input("x", ["n", 40]), normal(40, 50)))
    onnx.save(net.model(), path := tmp_path / "model.onnx")
    feed, saved, abilities = {"x": normal(3, 40)}, tmp_path / "model.plan", identity.abilities()
    command = ["compile", str(path), "-o", str(saved), "--target", "avx512,avx2"]
    assert CliRunner().invoke(app, command, env={"ONNXJIT_AMX": "emulated"}).exit_code == 0
    expected = load(net.model()).run(None, feed)
    for lacks, count in (((), 0), (("avx512",), 0), (("avx",), 1)):
        fewer = frozenset(x for x in abilities if not x.startswith(lacks))
        monkeypatch.setattr(identity, "abilities", lambda fewer=fewer: fewer)
        compiles.clear()
        assert_close(onnxjit.load(saved).run(None, feed), expected, floor=1)
        assert len(compiles) == count
