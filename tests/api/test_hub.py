"""Models from the Hugging Face Hub, of which a small one runs on loopback, and from its cache."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants, file_download
from support import Net, assert_close, normal, run

import onnxjit
from onnxjit.api.models.hub import find
from onnxjit.errors import Fail, NoSuchFile
from onnxjit.storage.source import Source

FIRST, SECOND, X = "1" * 40, "2" * 40, normal(2, 30)
WEIGHTS = {FIRST: normal(30, 20), SECOND: normal(30, 20, seed=1)}


def files_of(commit, location="m.data"):
    net = Net()
    net.MatMul(net.input("x", ["n", 30]), WEIGHTS[commit])
    (tensor,) = (model := net.model()).graph.initializer
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return {"m.onnx": model.SerializeToString(), "m.data": WEIGHTS[commit].tobytes()}


def assert_is(commit, *arguments):
    assert_close(run(onnxjit.InferenceSession(*arguments), x=X), [X @ WEIGHTS[commit]])


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, _, name = self.path.removeprefix("/owner/repo/resolve/").partition("/onnx/")
        commit = self.server.branches.get(unquote(revision), revision)
        content = files_of(commit, "./m.data").get(name, b"") if commit in WEIGHTS else b""
        absent = 404, "EntryNotFound" if commit in WEIGHTS else "RevisionNotFound"
        status, code = self.server.fault or ((200, "") if content else absent)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.server.branches |= self.server.pushed if content else {}
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its branches move to those in `pushed` as soon as a file has been downloaded. With a
    `fault`, it answers every request with that status and error code."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches = {"main": FIRST, "v2": SECOND, "refs/pr/7": SECOND, "a/b": SECOND}
        server.pushed, server.fault = {}, None
        address = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in {
            "HF_ENDPOINT": address,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "ONNXJIT_CACHE": tmp_path / "cache",
        }.items():
            monkeypatch.setenv(name, str(value))
        # The library read the environment when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        # Its releases before 1.0 keep a copy of the template.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.hf_hub_url("owner/repo", "m.onnx").startswith(address)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("revision", ["v2", SECOND, "refs/pr/7", "a%2Fb"])
def test_a_revision(hub, revision):
    assert_is(SECOND, f"hf://owner/repo@{revision}/onnx/m.onnx")
    assert_is(FIRST, "hf://owner/repo/onnx/m.onnx")


def test_a_model_and_its_data_come_from_one_commit(hub):
    hub.pushed = {"main": SECOND}
    assert_is(FIRST, "hf://owner/repo/onnx/m.onnx")
    assert_is(SECOND, "hf://owner/repo/onnx/m.onnx")


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("owner/repo@v3/onnx/m.onnx", "Cannot download hf://owner/repo@v3/onnx/m.onnx"),
        ("owner/repo@/onnx/m.onnx", "should look like"),
        ("owner/repo@v2", "should look like"),
        ("owner/repo@v2/../m.onnx", "should look like"),
    ],
)
def test_bad_addresses(hub, address, words):
    with pytest.raises(onnxjit.Error, match=words):
        onnxjit.InferenceSession(f"hf://{address}")


@pytest.fixture
def impatient(monkeypatch):
    """The library waits before it tries a request again."""
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ((401, "GatedRepo"), Fail, "is gated.*HF_TOKEN"),
        ((403, "GatedRepo"), Fail, "is gated.*HF_TOKEN"),
        ((401, "RepoNotFound"), NoSuchFile, "no such repository, or it is private"),
        ((404, "RevisionNotFound"), NoSuchFile, "no such branch"),
        ((403, ""), Fail, "403"),
        ((429, ""), Fail, "429"),
        ((503, ""), Fail, "request for it failed with .*503"),
    ],
    ids=str,
)
def test_a_refusal_is_not_taken_for_a_missing_file(fault, kind, words, hub, impatient):
    hub.fault = fault
    for fetch, name in (
        (onnxjit.InferenceSession, "/onnx/m.onnx"),
        (onnxjit.Generator, ""),
        (find, "/generation_config.json"),
    ):
        with pytest.raises(kind, match=words):
            fetch(f"hf://owner/repo{name}")


def test_the_cache_serves_in_an_outage_what_it_knows(hub, impatient):
    there, absent, unknown = (f"hf://owner/repo/onnx/{x}" for x in ("m.onnx", "a.json", "b.json"))
    assert (path := find(there)) and not find(absent)
    hub.fault = 503, ""
    assert find(there) == path and not find(absent)
    with pytest.raises(Fail, match="503"):
        find(unknown)
    hub.fault = 404, ""  # as a mirror answers
    assert not find(unknown)


def test_offline_a_download_stands_for_its_repository(hub, impatient, monkeypatch):
    path = find("hf://owner/repo/onnx/m.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.fault = 503, ""
    assert find("hf://owner/repo/onnx/m.onnx") == path
    assert not find("hf://owner/repo/onnx/a.json")
    with pytest.raises(Fail, match="HF_HUB_OFFLINE is set"):
        onnxjit.Generator("hf://owner/other")


def test_a_warm_start_imports_no_compiler(hub):
    assert_is(FIRST, address := "hf://owner/repo/onnx/m.onnx")
    script = f"""
import sys, onnxjit
print(onnxjit.InferenceSession({address!r}).run(None, {{"x": {X.tolist()}}})[0].tolist())
assert not {{"onnx", "llvmlite", "onnxjit.compiler"}} & sys.modules.keys()
"""
    printed = subprocess.check_output([sys.executable, "-c", script])
    assert_close([np.float32(json.loads(printed))], [X @ WEIGHTS[FIRST]])


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def snapshot(cache, shared, repository="models--owner--repo", commit=FIRST):
    """The folder of a download, with those of its files in the shared store that Xet would put."""
    folder = cache / repository / "snapshots" / commit / "onnx"
    for name, content in files_of(commit).items():
        digest = hashlib.sha256(content).hexdigest()
        (own := cache / repository / "blobs" / digest).parent.mkdir(parents=True, exist_ok=True)
        own.write_bytes(content)
        if name in shared:
            store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
            assert store.publish_blob_to_shared_store(
                blob_path=str(own),
                xet_hash=digest[::-1],
                cache_dir=cache,
                expected_size=len(content),
            )
        link(folder / name, own)
    return folder


@pytest.mark.parametrize("shared", ["", "m.onnx", "m.data", "m.onnx m.data"])
def test_the_shared_blob_store(shared, hub, tmp_path):
    folder = snapshot(tmp_path / "hub", shared)
    assert_is(FIRST, f"hf://owner/repo@{FIRST}/onnx/m.onnx")
    assert_is(FIRST, folder / "m.onnx")
    assert_is(FIRST, link(tmp_path / "folder", folder) / "m.onnx")
    link(tmp_path / "files/m.data", folder / "m.data")
    assert_is(FIRST, link(tmp_path / "files/m.onnx", folder / "m.onnx"))
    from_bytes = Source((folder / "m.onnx").read_bytes(), folder=folder)
    assert from_bytes.external("m.data", 0, WEIGHTS[FIRST].nbytes) == WEIGHTS[FIRST].tobytes()


@pytest.mark.parametrize("way", ["snapshot", "blob", "store", "other repository", "linked store"])
def test_links_in_the_cache_lead_nowhere_else(way, tmp_path):
    data = snapshot(cache := tmp_path / "hub", "m.data") / "m.data"
    (secret := tmp_path / "secret").write_bytes(WEIGHTS[SECOND].tobytes())
    if way == "snapshot":
        link(data, secret)
    elif way == "blob":
        link(data.parent / data.readlink(), secret)
    elif way == "store":
        link(data.resolve(), secret)
    elif way == "other repository":
        link(data, snapshot(cache, "m.data", "models--other--repo", SECOND) / "m.data")
    else:
        link(cache / "blobs", (cache / "blobs").rename(tmp_path / "elsewhere"))
    with pytest.raises(onnxjit.Error, match="outside the folder"):
        onnxjit.InferenceSession(data.with_name("m.onnx"))
