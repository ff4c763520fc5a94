"""The digest of the package's source, which the cache remembers between processes."""

import os
import time

import pytest

from onnxjit.storage import digests

of_code = digests.of_code.__wrapped__


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(digests, "PACKAGE", package)
    (path := package / "module.py").write_text("x = 1")
    return path


def test_code_is_read_again_only_after_a_change(module, monkeypatch):
    monkeypatch.setattr(digests, "_COARSE_TICK_NS", 0)
    first = of_code()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "of_pieces", lambda _: pytest.fail("read again"))
        assert of_code() == first
    before = module.stat()
    time.sleep(0.05)  # The file system's clock must tick.
    module.write_text("x = 2")
    os.utime(module, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert of_code() != first


def test_code_that_was_just_written_is_not_remembered(module, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_COARSE_TICK_NS", 10**15)
    of_code()
    assert not list(tmp_path.rglob("*.note"))
