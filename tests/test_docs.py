"""The manual: its examples run, its links lead somewhere, and its lists are the code's."""

import contextlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import loopback
import numpy as np
import onnx
import pytest
import support
import typer
from decoder_folders import seeded_decoder
from support import Net, assert_close, normal

import onnxjit
from onnxjit.api.models import hub
from onnxjit.cli import check
from onnxjit.cli.check_cases import cases
from onnxjit.cli.main import app
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.execution import custom_ops

ROOT = Path(__file__).parents[1]
PAGES = {x.name: x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SECONDS = {"bench": "0.05", "profile": "0.05", "tune": "1"}
"""The time that these commands get, whatever a page gives them."""
IDS, TABLE, X = np.array([[101, 7, 102]]), normal(8000, 16), normal(1, 3, 8, 8)


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, *languages):
    found = re.findall(r"(?s)```(\w*)\n(.*?)```", text_of(page))
    assert {language for language, _ in found} <= {"python", "sh", "c", "text"}
    return [(language, code) for language, code in found if language in languages]


def named(net, name):
    net.graph.node[-1].output[0] = name
    return onnx.shape_inference.infer_shapes(net.model())


def text_model(*others):
    net = Net()
    ids, *rest = (net.input(x, ["n", "t"], np.int64) for x in ("input_ids", *others))
    for other in rest:
        ids = net.Max(ids, other)
    net.MatMul(net.Gather(TABLE, ids), TABLE[:16], name="/encoder/MatMul")
    return named(net, "last_hidden_state")


def image_model():
    net = Net()
    net.Softmax(net.Add(net.input("x", ["n", 3, 8, 8]), 1.0))
    return named(net, "y")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has the files that the examples name. A small model stands in for the hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(custom_ops, "_registered", {})
    monkeypatch.setattr(hub, "download", lambda _: tmp_path / "hub.onnx")
    onnx.save(text_model("attention_mask", "token_type_ids"), "hub.onnx")
    onnx.save(text_model("attention_mask"), "model.onnx")
    np.savez("inputs.npz", input_ids=IDS, attention_mask=IDS * 0 + 1)
    return tmp_path


def commands(code):
    """Those of onnxjit. Of pip's, only the extras are checked, since tests have no network."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "pip":
            wanted = re.search(r"\[(.*)\]", words[1])[1].split(",")
            assert set(wanted) <= extras["optional-dependencies"].keys()
        else:
            assert program == "onnxjit"
            yield words


def follow(page, **scope):
    """Runs a page from top to bottom, and gives the names that it has defined."""
    scope |= {"np": np, "onnxjit": onnxjit, "ort": onnxjit, "ids": IDS, "mask": IDS * 0 + 1}
    for language, code in blocks(page, "python", "sh"):
        if language == "python":
            exec(code, scope)
        else:
            for words in commands(code):
                briefly = ["--seconds", SECONDS[words[0]]] if words[0] in SECONDS else []
                assert not app(words + briefly, standalone_mode=False), words
    return scope


@pytest.mark.parametrize("page", ["README.md", "api.md", "deployment.md"])
def test_pages_on_a_text_model(page, folder):
    session = follow(page, session=onnxjit.InferenceSession("model.onnx"))["session"]
    feed = {"input_ids": IDS, "attention_mask": 0 * IDS}
    assert_close(session.run(None, feed), [TABLE[IDS] @ TABLE[:16]])


def test_export(folder):
    follow("export.md")
    assert list(Path("out").glob("*onnxruntime*")) and list(Path("out").glob("model-*.weights"))


@pytest.mark.filterwarnings("ignore:Cannot start 'WebGpuExecutionProvider'")
def test_webgpu(folder):
    """Without a GPU, the session falls back."""
    session = follow("webgpu.md")["session"]
    assert session.run(None, {"input_ids": IDS, "attention_mask": IDS})[0].shape == (1, 3, 16)


def test_getting_started(folder):
    assert follow("getting-started.md")["states"].shape == (1, 4, 16)


def test_the_command_line(folder, capsys):
    follow("cli.md")
    assert "/encoder/MatMul" in capsys.readouterr().out


def test_devices(folder):
    onnx.save(image_model(), "model.onnx")
    scope = follow("devices.md", initial=X)
    assert_close([scope["result"]], [np.full_like(X, 1 / 8)])
    split = onnxjit.InferenceSession("model.onnx", providers=scope["providers"])
    assert {task.device for task in split.explain().tasks} == {"cpu"}


def test_cuda(folder, monkeypatch):
    monkeypatch.setattr(check, "cases", lambda _: [x for x in cases(4) if x.name == "one row"])
    support.device("cuda")
    onnx.save(image_model(), "model.onnx")
    outputs = follow("cuda.md", x=X)["outputs"]
    assert_close(onnxjit.InferenceSession("model.onnx").run(None, {"x": X}), outputs)
    assert Path("model.plan").exists()


def test_the_stages_that_the_manual_shows_are_real(folder, capsys):
    follow("stages.md")
    for stage in ("lowered", "simplified", "fused", "source", "plan"):
        app(["explain", "conv.onnx", "--stage", stage], standalone_mode=False)
    printed = " ".join(capsys.readouterr().out.split())
    outputs = [code for _, code in blocks("stages.md", "text")]
    lines = [line.split("…")[0].split(", tile")[0] for x in outputs for line in x.splitlines()]
    assert len(lines) > 25 and not [x for x in lines if " ".join(x.split()) not in printed]


def test_every_source_file_that_a_page_names_exists():
    files = [
        x.as_posix()
        for top in ("src", "tests", "bench", "docs")
        for x in (ROOT / top).rglob("*.py")
    ]
    for page in ("architecture.md", "extending.md", "testing.md"):
        named = re.findall(r"`([\w/]+\.py)`", text_of(page))
        assert named and not [x for x in named if not any(y.endswith(f"/{x}") for y in files)]


def test_generation(folder):
    seeded_decoder(folder / "smollm2")
    assert follow("generation.md")["tokens"]
    assert len(follow("batching.md")["answers"]) == 3


def test_queues():
    scope = follow("queues.md")
    assert_close([scope["result"]], [2 * scope["array"]], 0)


def test_graphs(folder):
    images, weights = np.ones((2, 3, 224, 224), "f"), np.full((5, 3, 3, 3), 2, "f")
    assert_close(
        [follow("graph.md", images=images, weights=weights)["features"]], [4 * np.ones((2, 5), "f")]
    )


def test_convolutions():
    scope = follow("convolutions.md")
    assert round(scope["y"][0, 0, 1, 1]) == 9 * 64 + 1 and scope["pinned"].knobs["outputs"] == 2


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_custom_operators(folder):
    ((_, source),) = blocks("custom-operators.md", "c")
    command = "cc", "-shared", "-fPIC", "-I", onnxjit.get_include(), "-xc", "-", "-o", "libops.so"
    subprocess.run(command, input=source, text=True, check=True)
    options, net = follow("custom-operators.md")["options"], Net()
    scaled = net.Scale(net.input("x", [4]), factor=3.0, domain="my.domain", name="/encoder/MatMul")
    net.Halves(scaled, outputs=2, domain="my.domain")
    halves = onnxjit.InferenceSession(net.model(), options).run(None, {"x": [1, 2, 3, 4]})
    assert np.array_equal(halves, [[3, 6], [9, 12]])
    assert np.load("dumps/0-encoder_MatMul-input0.npy").tolist() == [1, 2, 3, 4]


def test_extending():
    try:
        follow("extending.md")
        y = support.apply("Deadband", np.float32([-2, 1, 3]), width=1.5, domain="my.domain")
    finally:
        del OPERATORS["my.domain.Deadband"]
    assert y.tolist() == [-2, 0, 3]


def output_of(code):
    return subprocess.check_output([sys.executable, "-c", f"import onnxjit\n{code}"], text=True)


@pytest.mark.xdist_group("ray")  # both take the usual port
def test_serving(folder):
    """The service is up for the example after it."""
    serve, client, own = (code for _, code in blocks("serving.md", "python", "sh"))
    command = [Path(sys.executable).with_name("onnxjit"), *next(commands(serve))]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        assert f"`{server.stdout.readline().strip()}`" in text_of("serving.md")
        assert output_of(client) == "(1, 3, 16)\n"
    exec(own, scope := {"onnxjit": onnxjit})
    assert callable(scope["app"])


@pytest.mark.xdist_group("ray")
@pytest.mark.skipif(not loopback.is_isolated(), reason=loopback.NEEDED)
def test_ray(folder):
    """Each example is a program of its own."""
    job, own = (code for _, code in blocks("ray.md", "python"))
    client = blocks("serving.md", "python")[0][1]
    assert "'last_hidden_state': array(" in output_of(job)
    assert "(1, 3, 16)" in output_of(own + client.replace('"model"', '"minilm"'))


def test_padding():
    """These start programs, so it only checks that the commands take their options."""
    ((_, code),), group = blocks("padding.md", "sh"), typer.main.get_command(app)
    for name, *words in commands(code):
        assert group.commands[name].make_context(name, words).params["skip_padding"]


def test_openai():
    """The service's own tests run the page's client."""
    ((_, code),), group = blocks("openai.md", "sh"), typer.main.get_command(app)
    ((name, *words),) = commands(code)
    assert list(group.commands[name].make_context(name, words[:]).params["models"]) == words


def test_no_page_with_examples_is_left_out():
    own = Path(__file__).read_text(encoding="utf-8")
    assert not [x for x in PAGES if blocks(x, "python", "sh", "c") and f'"{x}"' not in own]


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    assert page == "README.md" or f"(docs/{page})" in text_of("README.md")
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text_of(page)):
        target = PAGES[page].parent / (path or page)
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"


def test_the_lists_of_operators_are_up_to_date():
    filled = runpy.run_path(os.fspath(ROOT / "docs/list_operators.py"))["filled"]
    assert filled(text_of("operators.md")) == text_of("operators.md")
