import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import normal

import onnxjit
from onnxjit import devices
from onnxjit.devices import Module
from onnxjit.devices.device import usage_of
from onnxjit.devices.opencl.driver import Driver

SOURCE = """
// kernel void commented_out(global float *x) {}
#define MAKE(name) kernel void name(global int *x) { x[get_global_id(0)] += 1; }
typedef struct { int a; float b; } pair;
MAKE(from_macro)
kernel void scale(global const float *x, global float *y, float factor) {
    y[get_global_id(0)] = factor * x[get_global_id(0)];
}
__kernel __attribute__((reqd_work_group_size(4, 2, 1)))
void every_kind(global int *out, constant int *c, local int *shared, int3 v, pair p, uchar small) {
    int i = get_local_id(1) * 4 + get_local_id(0);
    shared[i] = i;
    barrier(CLK_LOCAL_MEM_FENCE);
    out[get_global_id(1) * get_global_size(0) + get_global_id(0)] =
        shared[7 - i] + (c ? c[0] : 0) + v.z + p.a + (int)p.b + small;
}
"""
PAIR = np.array((100, 1000.0), [("a", "i4"), ("b", "f4")])


@pytest.fixture(scope="module")
def module():
    return Module(SOURCE, language="opencl")


@pytest.fixture
def device():
    return devices.get("opencl:0")


@pytest.fixture
def builds(monkeypatch):
    """The type of each thing that is built: str or bytes."""
    seen, build = [], Driver.build
    monkeypatch.setattr(Driver, "build", lambda s, c, *a: seen.append(type(c)) or build(s, c, *a))
    return seen


def scaled(module, device, factor=2):
    x, y = device.upload(normal(64)), device.zeros(64, np.float32)
    module["scale"](x, y, np.float32(factor), grid=(4,), block=(16,), queue=device.queue())
    return np.array_equal(y.numpy(), factor * normal(64))


def test_the_function_table(module):
    assert sorted(module.functions) == ["every_kind", "from_macro", "scale"]
    assert module.functions["scale"] == ("const float* x", "float* y", "float factor")


def test_every_kind_of_argument(module, device):
    out, c = device.zeros((2, 8), np.int32), device.upload(np.int32([10]))
    for constant, extra in ((c, 10), (None, 0)):
        module["every_kind"](out, constant, 32, [0, 0, 20], PAIR, 3, grid=(2, 1), block=(4, 2))
        expected = np.tile([[7, 6, 5, 4], [3, 2, 1, 0]], 2) + 1123 + extra
        np.testing.assert_array_equal(out.numpy(), expected)


@pytest.mark.opencl
def test_it_builds_on_first_use_and_once_for_each_device_under_threads(builds):
    module, used = Module(SOURCE), [devices.get(x) for x in devices.available() if "opencl" in x]
    module["scale"]
    assert not builds
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda i: scaled(module, used[i % len(used)], i), range(120)))
    assert len(builds) == len(used)


def test_threads_launch_on_one_queue(module, device):
    queue, counters = device.queue(), [device.zeros(8, np.int32) for _ in range(5)]
    with ThreadPoolExecutor(5) as pool:
        for i in range(500):
            pool.submit(module["from_macro"], counters[i % 5], grid=2, block=4, queue=queue)
    assert all((counter.numpy() == 100).all() for counter in counters)


def test_const_pointers_are_read_and_others_written(module, device):
    x, y, queue = device.upload(normal(4)), device.zeros(4, np.float32), device.queue()
    written = usage_of(x).fences[0]
    fence = module["scale"](x, y, 2, grid=1, block=4, queue=queue)
    assert usage_of(x).fences == (written, (fence,)) and usage_of(y).fences == ((fence,), ())


def test_buffers_of_another_device_travel_there_and_back(module, device):
    cpu = devices.get("cpu")
    x, y = cpu.upload(normal(8)), cpu.upload(np.ones(8, np.float32))
    module["scale"](x, y, 3.0, grid=1, block=4, queue=device.queue())
    np.testing.assert_array_equal(y.numpy(), [*(3 * normal(8)[:4]), 1, 1, 1, 1])


def test_the_build_log_is_in_the_error(device):
    module = Module("kernel void broken(global int *x) { x[0] = never_declared; }")
    for _ in range(2):
        with pytest.raises(onnxjit.Error, match=r"(?s)opencl:0.*never_declared"):
            module["broken"](device.zeros(1, np.int32), grid=1, block=1)


@pytest.mark.parametrize(
    ("name", "arguments", "launch", "words"),
    [
        ("nope", "", {}, r"no function 'nope'.*'scale'"),
        ("commented_out", "x", {}, "no function 'commented_out'"),
        ("scale", "x, y", {}, "takes 3 arguments.*got 2"),
        ("scale", "x.numpy(), y, 1", {}, r"float\* x of scale needs a buffer"),
        ("scale", "i, y, 1", {}, "needs a buffer of float32"),
        ("scale", "x, y, x", {}, "factor of scale needs"),
        ("scale", "x, y, np.float64(1)", {}, "needs the type float32"),
        ("scale", "x, y, '1'", {}, "fits float32"),
        ("scale", "x, y, 1e300", {}, "fits float32"),
        ("scale", "x, y, [1, 2]", {}, "1 of float32"),
        ("scale", "x, y, 1", {"grid": (1, 1)}, "same number"),
        ("scale", "x, y, 1", {"block": 0}, "positive"),
        ("scale", "x, y, 1", {"block": 1 << 20}, "too large"),
        ("scale", "x, y, 1", {"grid": 1 << 40}, "too large"),
        ("scale", "x, y, 1", {"queue": 0}, "Device.queue"),
        ("scale", "x, y, 1", {"queue": devices.get("cpu").queue()}, "cannot run on cpu"),
        ("every_kind", "i, i, 32, [0, 0, 0], PAIR, 300", {}, "fits uint8"),
        ("every_kind", "i, i, 32, [0, 0, 0], PAIR, 1.5", {}, "fits uint8"),
        ("every_kind", "i, i, 0, [0, 0, 0], PAIR, 1", {}, "number of bytes"),
        ("every_kind", "i, i, 32, [0, 0, 0], (1, 2), 1", {}, "NumPy value"),
        ("every_kind", "i, i, 32, [0, 0, 0], PAIR, 1", {}, r"requires the block \(4, 2, 1\)"),
        (
            "every_kind",
            "i, i, 1 << 30, [0] * 3, PAIR, 1",
            {"grid": (1, 1), "block": (4, 2)},
            "local",
        ),
    ],
)
def test_a_wrong_launch_is_explained(module, device, name, arguments, launch, words):
    x, y, i = (device.zeros(8, dtype) for dtype in ("f4", "f4", "i4"))
    values = eval(f"[{arguments}]", globals(), {"x": x, "y": y, "i": i})
    with pytest.raises(onnxjit.Error, match=words):
        module[name](*values, **({"grid": 1, "block": 1} | launch))
    assert scaled(module, device)


@pytest.mark.parametrize(("name", "built"), [("a module.cl", str), ("a module.bin", bytes)])
def test_saving_and_loading(module, device, tmp_path, name, built, builds):
    module.save(tmp_path / name)
    builds.clear()
    loaded = Module.load(str(tmp_path / name))
    assert loaded.source == SOURCE and scaled(loaded, device)
    assert loaded.functions == module.functions and builds == [built]
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_source_files_as_editors_save_them(device, tmp_path, encoding):
    (path := tmp_path / "K.CL").write_text(f"// größe\n{SOURCE}", encoding, newline="\r\n")
    assert scaled(Module.load(path), device)


def test_a_file_of_version_1_from_another_driver_builds_its_source(device, builds):
    assert scaled(Module.load(Path(__file__).with_name("module_version_1.bin")), device)
    assert builds == [str]


def test_bad_files(module, tmp_path):
    module.save(good := tmp_path / "good.bin")
    content = good.read_bytes()
    with zipfile.ZipFile(tmp_path / "newer.bin", "w") as archive:
        archive.writestr("module.json", json.dumps({"format": "onnxjit-module", "version": 2}))
    files = {"cut.bin": content[:-30], "text.bin": b"kernel", "empty.cl": b"", "zip.cl": content}
    files["flipped.bin"] = bytes(b ^ (i == len(content) // 2) for i, b in enumerate(content))
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name, words in (
        *((name, "damaged") for name in ("cut.bin", "text.bin", "flipped.bin")),
        ("newer.bin", "version 2.*Upgrade"),
        ("empty.cl", "empty"),
        ("zip.cl", "not text"),
        ("missing.cl", "No such file"),
        ("module.ptx", "unknown file format"),
    ):
        with pytest.raises(onnxjit.Error, match=words):
            Module.load(tmp_path / name)
    for name, words in (("module.ptx", "unknown file format"), ("no/folder.cl", "Cannot save")):
        with pytest.raises(onnxjit.Error, match=words):
            module.save(tmp_path / name)
    with pytest.raises(onnxjit.Error, match="Unknown language"):
        Module(SOURCE, language="metal")
