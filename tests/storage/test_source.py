"""A session reads its files more than once, and they may change or go in between."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import Net, assert_close, normal, run

import onnxjit
from onnxjit.execution import compiling
from onnxjit.storage import digests, pinned, source
from onnxjit.storage.cache import Cache
from onnxjit.storage.source import Source

OLD, NEW, X = normal(600, 500), normal(600, 500, seed=1), normal(2, 600)
"""Enough for files to be mapped, and for their digests to be remembered."""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))


def save(folder, weights, external=True):
    """The value of `axes` is part of a plan, so each new one compiles a variant."""
    net = Net()
    net.Unsqueeze(net.MatMul(net.input("x", ["n", 600]), weights), net.input("axes", [1], np.int64))
    folder.mkdir()
    onnx.save(net.model(), folder / "m.onnx", save_as_external_data=external, location="m.data")
    return folder / "m.onnx"


def assert_has(weights, session, axis):
    assert_close(run(session, x=X, axes=np.array([axis])), [np.expand_dims(X @ weights, axis)])


def overwrite(target, origin):
    """In place, and with the size and modification time that it had."""
    before = target.stat()
    shutil.copyfile(origin, target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert target.stat().st_size == before.st_size


def opened(path, weights):
    assert_has(weights, session := onnxjit.InferenceSession(path), 0)
    return session


def test_a_variant_of_old_weights_is_not_stored_for_new_ones(tmp_path):
    path, clean = save(tmp_path / "a", OLD), save(tmp_path / "b", NEW)
    session = opened(path, OLD)
    overwrite(path.with_name("m.data"), clean.with_name("m.data"))
    assert_has(OLD, session, 1)
    for fresh in (opened(clean, NEW), opened(path, NEW)):
        assert_has(NEW, fresh, 1)


@pytest.mark.parametrize("start", ["cold", "warm", "uncached"])
@pytest.mark.parametrize("name", ["m.onnx", "m.data"])
def test_a_session_never_reads_other_weights_than_its_first(name, start, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_KEPT_MODEL_BYTES", 0)
    path, clean = (save(tmp_path / n, w, name == "m.data") for n, w in (("a", OLD), ("b", NEW)))
    if start == "uncached":
        monkeypatch.setenv("ONNXJIT_CACHE", "off")
    elif start == "warm":
        opened(path, OLD)
    session = opened(path, OLD)
    overwrite(path.with_name(name), clean.with_name(name))
    path.with_name(name).unlink()  # which alone would do no harm
    for read_again in (
        lambda: assert_has(OLD, session, 1),
        lambda: session.save(tmp_path / "m.plan"),
        lambda: pickle.dumps(session),
    ):
        with pytest.raises(onnxjit.Error, match=f"{name} has changed"):
            read_again()
    assert_has(OLD, session, 0)


@pytest.mark.parametrize("held", [True, False])
def test_a_file_is_known_by_its_content(held, tmp_path):
    (path := tmp_path / "data").write_bytes(b"first")
    file = pinned.PinnedFile(path, held)
    path.touch()
    path.chmod(0o600)
    assert file.read(1, 3) == b"irs"
    path.write_bytes(b"other")
    with pytest.raises(onnxjit.Error, match="has changed"):
        file.read(1, 3)
    path.write_bytes(b"first")
    assert file.read(1, 3) == b"irs"
    (other := tmp_path / "other").write_bytes(b"other")
    other.replace(path)
    if held:
        assert file.read(1, 3) == b"irs"
    else:
        with pytest.raises(onnxjit.Error, match="has changed"):
            file.read(1, 3)


def test_a_change_during_a_read_is_noticed(tmp_path, monkeypatch):
    (path := tmp_path / "data").write_bytes(b"first")
    file, read_at = pinned.PinnedFile(path, True), pinned.host.read_at
    monkeypatch.setattr(
        pinned.host, "read_at", lambda *a: path.write_bytes(b"other") and read_at(*a)
    )
    with pytest.raises(onnxjit.Error, match="has changed"):
        file.read(0, 5)


def test_a_clock_that_hides_changes_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "fingerprint_of", lambda *_: "always the same")
    monkeypatch.setattr(digests, "is_settled", lambda _: False)
    path, clean = save(tmp_path / "a", OLD), save(tmp_path / "b", NEW)
    (files := Source(path)).external("m.data", 0, 4)
    overwrite(path.with_name("m.data"), clean.with_name("m.data"))
    files.content()
    with pytest.raises(onnxjit.Error, match="has changed"):
        files.external("m.data", 0, 4)


def test_a_deleted_file_that_was_not_held_open_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_HELD_FILES", 0)
    (files := Source(path := save(tmp_path / "a", OLD))).digest("m.data")
    path.with_name("m.data").unlink()
    with pytest.raises(onnxjit.Error, match="was deleted"):
        files.external("m.data", 0, 4)


@pytest.mark.parametrize("overridden", [False, True])
def test_data_that_no_plan_has_read_yet_is_still_the_first(overridden, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", "off")
    for name, weights in (("a", OLD), ("b", NEW)):
        net = Net()
        x = net.Squeeze(net.input("x", [1, 2, 600]), net.input("axes", [1], np.int64))
        net.MatMul(x, weights)
        (tmp_path / name).mkdir()
        onnx.save(net.model(), tmp_path / name / "m.onnx", save_as_external_data=True, location="d")
    options = onnxjit.SessionOptions()
    if overridden:
        options.add_external_initializers_from_files_in_memory(["other"], [b"1"], [1])
    session = onnxjit.InferenceSession(tmp_path / "a/m.onnx", options)
    overwrite(tmp_path / "a/d", tmp_path / "b/d")
    with pytest.raises(onnxjit.Error, match="d has changed"):
        run(session, x=X[None], axes=np.array([0]))


@pytest.mark.parametrize("length", [None, "0"])
def test_a_length_of_zero_means_what_an_absent_one_does(length, tmp_path):
    """The second tensor follows the first in the file, so neither may be read to the file's end."""
    net = Net()
    net.Add(net.MatMul(net.input("x", ["n", 600]), OLD), NEW[0])
    onnx.save(net.model(), path := tmp_path / "m.onnx", save_as_external_data=True, location="d")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        assert tensor.external_data.pop().key == "length"
        if length:
            tensor.external_data.add(key="length", value=length)
    path.write_bytes(model.SerializeToString())
    options = onnxjit.SessionOptions(optimized_model_filepath=str(tmp_path / "optimized.onnx"))
    onnxjit.InferenceSession(path, options).save(tmp_path / "m.plan")
    sessions = [onnxjit.InferenceSession(x) for x in (path, tmp_path / "optimized.onnx")]
    for session in (*sessions, pickle.loads(pickle.dumps(onnxjit.load(tmp_path / "m.plan")))):
        assert_close(run(session, x=X), [X @ OLD + NEW[0]])


def test_code_that_was_upgraded_under_the_process_stores_no_plans(tmp_path, monkeypatch, compiles):
    digests.of_code()
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(digests, "PACKAGE", package)
    (package / "upgraded.py").touch()
    opened(save(tmp_path / "a", OLD), OLD).save(tmp_path / "m.plan")
    assert not Cache.current().plans()
    compiles.clear()
    assert_has(OLD, onnxjit.load(tmp_path / "m.plan"), 0)
    assert compiles


def test_more_sessions_than_descriptors(tmp_path):
    paths = [save(tmp_path / "a", OLD), save(tmp_path / "b", OLD, external=False)]
    for path in paths:
        opened(path, OLD).save(tmp_path / "m.plan")
    script = f"""
import resource, numpy, onnxjit
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
sessions = [onnxjit.InferenceSession(path) for path in {list(map(str, paths))} * 40]
sessions += [onnxjit.load({str(tmp_path / "m.plan")!r}) for _ in range(40)]
feed = {{"x": numpy.ones((1, 600), "f"), "axes": [0]}}
print(*{{session.run(None, feed)[0][0, 0, 0] for session in sessions}})
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert float(printed) == pytest.approx(OLD[:, 0].sum(), abs=1e-3)
