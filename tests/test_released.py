"""The names and files of earlier releases keep working.

The tests of pickled sessions, saved plans and modules keep their own files of each version.
"""

import importlib
import inspect
import operator
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import released
from support import CPU, check

import onnxjit
from onnxjit.compiler import target
from onnxjit.execution import tuning_results

FOLDER = Path(released.__file__).parent


def test_every_public_name_keeps_its_path_and_its_parameters():
    for line in (FOLDER / "names.txt").read_text().splitlines():
        path, *parameters = line.split()
        module, name = path.split(":")
        found = operator.attrgetter(name)(importlib.import_module(module))
        if parameters:
            now = inspect.signature(found).parameters
            positional = [x for x in now if x in parameters and now[x].kind < now[x].KEYWORD_ONLY]
            assert now.keys() >= set(parameters), path
            assert positional == parameters[: len(positional)], path


class MovedClasses(pickle.Unpickler):
    """The changelog's upgrade step for pickles of `Graph` and `ConvEngine`."""

    def find_class(self, module, name):
        if module in ("onnxjit.api.graph", "onnxjit.api.conv"):
            module, name = module.replace("api", "authoring"), name.replace("Value", "GraphValue")
        return super().find_class(module, name)


def test_pickles_of_public_objects():
    with (FOLDER / "objects.pickle").open("rb") as file:
        old = MovedClasses(file).load()
    old["graph"].output(old["value"] + 1)
    assert old["graph"].run({"x": np.float32([-1, 2])})[0].tolist() == [1, 3]
    session = onnxjit.InferenceSession(released.tuned_model(), old["options"])
    assert session.get_inputs()[0].shape == [2, 16, 12, 12]
    assert old["options"].get_session_config_entry("a") == "b" and old["run_options"].logid == "a"
    assert "tile" in old["engine"].knobs and "Kernels: " in str(old["explanation"])
    assert (old["input"].name, old["metadata"].graph_name) == ("x", "test")
    assert isinstance(old["error"], onnxjit.Error) and old["value_on_host"].shape() == [2]
    assert (old["register_op"], old["fused_conv"]) == (onnxjit.register_op, onnxjit.fused_conv)


def test_every_tuning_file_finds_its_problem(tmp_path, monkeypatch):
    processor, read, used = released.generic_processor(), tuning_results._read, set()
    monkeypatch.setattr(target, "host_target", lambda: processor)
    monkeypatch.setattr(tuning_results, "_read", lambda path: used.add(path.name) or read(path))
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path))
    shutil.copytree(FOLDER / "tuning", tmp_path / "tuning")
    with warnings.catch_warnings(action="error"):
        check(released.tuned_model(), released.FEED, providers=[CPU])
    assert used == {path.name for path in (FOLDER / "tuning").iterdir()}
