"""The files that commands write."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import Net

from onnxjit.cli.feeds.inputs import Feed
from onnxjit.cli.outputs import OutputFile, save
from onnxjit.errors import Fail
from onnxjit.plan.interface import Interface, Port

pytestmark = pytest.mark.real_memory

LOADERS = {
    "y.npy": np.load,
    "y.NPY": np.load,
    "y.npz": lambda path: np.load(path)["file:0"],
    "y.json": lambda path: np.float32(json.loads(Path(path).read_text())["file:0"]),
    "y.csv": lambda path: np.loadtxt(path, np.float32, delimiter=","),
    "y.tsv": lambda path: np.loadtxt(path, np.float32, delimiter="\t"),
    "y.txt": lambda path: np.loadtxt(path, np.float32),
    "y.pb": lambda path: onnx.numpy_helper.to_array(onnx.load_tensor(path)),
    "y.other": lambda path: np.load(path)["file:0"],
}


def test_the_suffix_chooses_the_format_and_no_bit_is_lost(command):
    assert not command(f"run m.onnx -i both.npz -o {' -o '.join(LOADERS)}")[0]
    assert "'y.other' is written as an .npz file" in command.told
    for name, load in LOADERS.items():
        np.testing.assert_array_equal(load(name), np.load("y.npz")["file:0"], strict=True)


def test_one_of_several_outputs_is_chosen_by_name(command):
    net = Net()
    x = net.input("x", [5, 40])
    onnx.save(net.model(net.Abs(x, name="a"), net.Neg(x, name="b")), "two.onnx")
    assert "-o NAME=FILE.npy" in command("run two.onnx -i x.npy -o y.npy")[0]
    assert not command("run two.onnx -i x.npy -o b:0=y.npy")[0]
    np.testing.assert_array_equal(np.load("y.npy"), -np.load("x.npy"))


def test_types_that_a_format_lacks(tmp_path):
    outputs = {
        "half": np.array([1.5, np.inf, np.nan], ml_dtypes.bfloat16),
        "text": np.array(["é", "b"], object),
    }
    for name in ("y.npz", "y.json"):
        save(OutputFile(tmp_path / name, list(outputs)), outputs)
    loaded = np.load(tmp_path / "y.npz")
    np.testing.assert_array_equal(loaded["half"], np.float32([1.5, np.inf, np.nan]), strict=True)
    assert loaded["text"].tolist() == ["é", "b"]
    expected = {"half": [1.5, "inf", "nan"], "text": ["é", "b"]}
    assert json.loads((tmp_path / "y.json").read_text()) == expected


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ".json", ".pb"])
@pytest.mark.parametrize(
    "array",
    [
        np.array([["a, b", " c;d "], ["", ""], ['"e"\tf', "g\rh\ni"], ["", ""]], object),
        np.array(["sep=;", "", "# a b", "```"], object),
        np.array([[2**53 + 1, -(2**63)], [0, 1]]),
        np.array([2**64 - 1, 0], np.uint64),
        np.float32([[np.nan, np.inf], [1e-45, 3.4028235e38]]),
        np.array([[True, False], [False, False]]),
    ],
    ids=lambda x: f"{x.dtype}{x.ndim}",
)
def test_what_is_written_reads_back(array, suffix, tmp_path):
    save(OutputFile(path := tmp_path / f"y{suffix}", ["y"]), {"y": array})
    port = Port("y", "tensor", array.dtype, ("n", "m")[: array.ndim])
    found = Feed(Interface((port,), (), (), frozenset(), None), [str(path)], (), ())
    np.testing.assert_array_equal(found.arrays["y"], array, strict=True)


def test_what_a_format_would_change_is_refused(tmp_path):
    for value in (np.array(["a\0"], object), [np.ones(1), np.ones(2)], [{"a": 1.0}]):
        with pytest.raises(Fail, match=r"'y'.*\.json"):
            save(OutputFile(tmp_path / "y.npy", ["y"]), {"y": value})


@pytest.mark.parametrize(
    "line", ["run -o", "compile -o", "profile --seconds 0 --trace", "profile --seconds 0 --html"]
)
def test_nothing_that_was_read_is_overwritten(line, command):
    os.symlink("m.onnx", "soft.npz")
    os.link("m.data", "hard.npz")
    os.mkfifo("pipe")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    for name in ("m.onnx", "./m.data", "soft.npz", "hard.npz", "both.npz"):
        assert "would overwrite" in command(f"{line} {name} m.onnx -i both.npz")[0]
    assert "a folder or a device" in command(f"{line} pipe m.onnx -i both.npz")[0]
    assert before == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
