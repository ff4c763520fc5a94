"""One case for each number. Anything but success or a reasoned `onnxjit.Error` is a fault."""

import contextlib
import functools
import hashlib
import os
import random
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxjit
from onnxjit.api.state import state_of
from onnxjit.execution import tuning_results
from onnxjit.tools import tuner

_NUMBERS = (0, 1, -1, 2, -2, 3, 7, 64, 255, -129, 2**16, 2**31, -(2**31), 2**62, -(2**63))
_TYPES = (1, 2, 3, 6, 7, 8, 9, 10, 11, 14, 16, 17, 22)


@functools.cache
def _seeds() -> list[tuple[onnx.ModelProto, list]]:
    """ONNX's own node tests, with their inputs."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [x for x in collect_testcases() if len(x.model.graph.node) < 20]
    pairs = [(x.model, list(x.data_sets[0][0])) for x in cases]
    return [pair for pair in pairs if all(type(x) is np.ndarray and x.size < 9999 for x in pair[1])]


def _damaged(content: bytes, rng: random.Random) -> bytes:
    data = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 1, 2, 8))
        data[at : at + rng.choice((0, length, length))] = rng.randbytes(
            rng.choice((0, length, length))
        )
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def _seed(rng: random.Random) -> tuple[onnx.ModelProto, dict]:
    """With some inputs made constant, and some sizes open."""
    original, arrays = rng.choice(_seeds())
    model, feed = onnx.ModelProto.FromString(original.SerializeToString()), {}
    for info, array in zip(list(model.graph.input), arrays, strict=False):
        if rng.random() < 0.4:
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
            model.graph.input.remove(info)
            continue
        feed[info.name] = array
        for dim in info.type.tensor_type.shape.dim if rng.random() < 0.5 else ():
            dim.Clear()
    return model, feed


def _changed(array: np.ndarray, rng: random.Random) -> np.ndarray:
    if rng.random() < 0.5 and array.size and array.dtype.kind in "iuf":
        array, numbers = (
            array.copy(),
            (*_NUMBERS, np.nan, np.inf) if array.dtype.kind == "f" else _NUMBERS,
        )
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(numbers)).astype(array.dtype)
        return array
    shape = [rng.choice((0, 1, 2, n + 1, 17)) if rng.random() < 0.4 else n for n in array.shape]
    return np.resize(array, rng.choice((shape, shape, shape, shape[1:], [*shape, 1], [2, *shape])))


def _mutate(model: onnx.ModelProto, feed: dict, rng: random.Random) -> None:
    graph = model.graph
    node, choice = rng.choice(graph.node), rng.randrange(10)
    if choice < 3 and node.attribute:
        attribute = rng.choice(node.attribute)
        if attribute.ints:
            numbers = _changed(np.array(attribute.ints), rng).ravel().tolist()
            attribute.CopyFrom(
                helper.make_attribute(attribute.name, numbers, attr_type=attribute.type)
            )
        elif attribute.type == attribute.INT:
            attribute.i = rng.choice(_NUMBERS)
        else:
            attribute.CopyFrom(
                helper.make_attribute(attribute.name, rng.choice((0.0, np.nan, "x", 1)))
            )
    elif choice < 5 and graph.initializer:
        tensor = rng.choice(graph.initializer)
        changed = _changed(numpy_helper.to_array(tensor), rng)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    elif choice < 7 and feed:
        info = rng.choice(graph.input)
        feed[info.name] = _changed(feed[info.name], rng)
        info.type.tensor_type.ClearField("shape")
        if choice == 6:
            info.type.tensor_type.elem_type = code = rng.choice(_TYPES)
            feed[info.name] = np.ones(feed[info.name].shape, helper.tensor_dtype_to_np_dtype(code))
    elif choice == 7:
        node.op_type = rng.choice(rng.choice(_seeds())[0].graph.node).op_type
    elif choice == 8 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice((*node.input, *node.output, ""))
    else:
        model.opset_import[0].version = rng.randrange(7, 28)


def _graph(rng: random.Random, folder: Path) -> None:
    model, feed = _seed(rng)
    for _ in range(rng.choice((1, 1, 2, 3))):
        with contextlib.suppress(
            ValueError, TypeError, NotImplementedError
        ):  # a mutation that NumPy cannot make
            _mutate(model, feed, rng)
    (folder / "case.onnx").write_bytes(model.SerializeToString())
    onnxjit.InferenceSession(folder / "case.onnx").run(None, feed)


def _file(rng: random.Random, folder: Path) -> None:
    model, feed = _seed(rng)
    (folder / "case.onnx").write_bytes(_damaged(model.SerializeToString(), rng))
    onnxjit.InferenceSession(folder / "case.onnx").run(None, feed)


def _plan(rng: random.Random, folder: Path) -> None:
    """Half of the files get a new digest, and another recipe, so that no damaged code runs."""
    (model, feed), path = _seed(rng), folder / "case.plan"
    (session := onnxjit.InferenceSession(model)).save(path)
    content = path.read_bytes()
    if rng.random() < 0.5:
        body = content[:-40].replace(
            state_of(session).variants.plan_source.recipe.encode(), b"0" * 40
        )
        index = body.rindex(b'{"sections"')
        text = _damaged(body[index:], rng)
        body = body[:index] + text + len(text).to_bytes(8, "little")
        content = body + hashlib.sha256(body).digest()
    else:
        content = _damaged(content, rng)
    path.write_bytes(content)
    onnxjit.load(path).run(None, feed)


@functools.cache
def _tuning_files(folder: Path) -> tuple[bytes, dict, dict[Path, bytes]]:
    graph, x = onnxjit.Graph(), np.ones((1, 8, 6, 6), np.float32)
    graph.output(graph.Conv(graph.input("x", x.shape), np.ones((8, 8, 3, 3), np.float32)), "y")
    model, tuner._TRIAL_SECONDS = graph.to_onnx().SerializeToString(), 0
    tuner.Tuner(onnxjit.InferenceSession(model), {"x": x}, tuning_results.folder()).run(
        600, lambda *_: None
    )
    return model, {"x": x}, {path: path.read_bytes() for path in tuning_results.folder().iterdir()}


def _tuning(rng: random.Random, folder: Path) -> None:
    os.environ["ONNXJIT_CACHE"] = str(folder)
    model, feed, files = _tuning_files(folder)
    for path, content in files.items():
        path.write_bytes(_damaged(content, rng))
    try:
        (y,) = onnxjit.InferenceSession(model).run(None, feed)
    except onnxjit.Error as error:
        raise AssertionError("a tuning file cost a result") from error
    assert np.allclose(y, 72)


def attempt(number: int, folder: Path) -> None:
    rng, os.environ["ONNXJIT_CACHE"] = random.Random(number), "off"
    try:
        with warnings.catch_warnings(action="ignore"):
            rng.choices((_graph, _file, _plan, _tuning), (12, 6, 2, 1))[0](rng, folder)
    except onnxjit.Error as error:
        if "Please report" in str(error):
            raise error.__cause__ or error from None
