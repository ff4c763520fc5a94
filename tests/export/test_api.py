"""The C API answers as ONNX Runtime's own library does, and refuses misuse with a status."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from c_client import Api, Status
from support import Net, assert_close, normal

from onnxjit.export.library import names
from onnxjit.export.library.entries import ENTRIES

pytestmark = pytest.mark.xdist_group("export_api")

X = normal(3, 40)


def layer():
    net = Net()
    x, ids = net.input("x", ["batch", 40]), net.input("ids", [None], np.int64)
    net.input(net.constant(normal(40), "bias"), [40])
    y = net.Add(net.MatMul(x, normal(40, 40)), "bias", name="y")
    model = net.model(y, net.Gather(x, ids, name="picked"))
    for output in model.graph.output:
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [None, 40]))
    model.producer_name, model.model_version, model.doc_string = "tests", 7, "Größe"
    onnx.helper.set_model_props(model, {"rate": "16000", "": "empty"})
    return model


def endless():
    net, body = Net(), Net(prefix="b")
    body.input("i", [], np.int64), body.input("go", [], np.bool_), body.input("v", [1])
    rounds = net.input("rounds", [], np.int64)
    net.Loop(rounds, "", np.float32([0]), body=body.body("go", body.Add("v", 1.0)))
    return net.model()


def outer():
    net = Net()
    table = net.MatMul(net.input("a", ["n", 64]), net.input("b", [64, "m"]))
    net.Tanh(net.MatMul(table, net.Transpose(table)))
    return net.model()


@pytest.fixture(scope="module")
def library(exported, tmp_path_factory):
    models = {"layer": layer(), "endless": endless(), "outer": outer()}
    return exported(tmp_path_factory.mktemp("api"), models)


@pytest.fixture(scope="module")
def peer():
    found = Path(onnxruntime.__file__).parent.glob("capi/*onnxruntime.*[0-9bl]")
    return Api(next(found))


@pytest.fixture
def session(library):
    with library.session("layer") as opened:
        yield opened


def feed(**changes):
    return {"x": X, "ids": np.array([2, 0])} | changes


def about(api, session):
    metadata = api.get("SessionGetModelMetadata", session.handle)
    parts = "ProducerName", "GraphName", "Domain", "Description", "GraphDescription"
    found = [api.text(api.get(f"ModelMetadataGet{x}", metadata, api.allocator)) for x in parts]
    api.ModelMetadataGetCustomMetadataMapKeys(
        metadata,
        api.allocator,
        byref(keys := ctypes.POINTER(c_void_p)()),
        byref(count := c_int64()),
    )
    for key in [*sorted(api.text(x) or "" for x in keys[: count.value]), "absent"]:
        value = api.get("ModelMetadataLookupCustomMetadataMap", metadata, api.allocator, key)
        found.append((key, api.text(value)))
    found.append(api.get("ModelMetadataGetVersion", metadata, kind=c_int64))
    api.ReleaseModelMetadata(metadata)
    sides = "Input", "Output", "OverridableInitializer"
    return found + [(session.names(side), session.types(side)) for side in sides]


def test_the_same_calls_give_what_onnx_runtime_gives(library, peer, session):
    with peer.session(library.paths["layer"]) as theirs:
        assert about(library.api, session) == about(peer, theirs)
        assert_close(session.run(feed()), theirs.run(feed()), floor=1)
        some = ["picked:0", "y:0", "picked:0"]
        assert_close(session.run(feed(), some), theirs.run(feed(), some), floor=1)


def test_tensors_and_options_are_as_in_onnx_runtime(library, peer):
    def seen(api):
        value = api.get("CreateTensorAsOrtValue", api.allocator, (c_int64 * 2)(3, 5), 2, 5)
        start, info = (api.get(x, value) for x in ("GetTensorMutableData", "GetTensorMemoryInfo"))
        found = [api.get("TensorAt", value, (c_int64 * 2)(2, 1), 2) - start, start % 64]
        found += [api.get(x, value, kind=c_int) for x in ("IsTensor", "GetValueType", "HasValue")]
        found += (
            api.get("GetTensorSizeInBytes", value),
            api.get("MemoryInfoGetName", info, kind=c_char_p),
        )
        shape = api.get("GetTensorTypeAndShape", value)
        found.append(api.get("GetTensorShapeElementCount", shape))
        api.ReleaseTensorTypeAndShapeInfo(shape), api.ReleaseValue(value)
        options = api.get("CreateSessionOptions")
        for key, text in (("a", "1"), ("b", "2"), ("a", "three")):
            api.AddSessionConfigEntry(options, key, text)
        clone = api.get("CloneSessionOptions", options)
        api.ReleaseSessionOptions(options)
        api.GetSessionConfigEntry(
            clone, "a", text := ctypes.create_string_buffer(9), byref(size := c_size_t(9))
        )
        found += (api.get("HasSessionConfigEntry", clone, x, kind=c_int) for x in "bc")
        api.ReleaseSessionOptions(clone)
        api.RunOptionsSetRunTag(options := api.get("CreateRunOptions"), "tag")
        return [
            *found,
            text.value,
            size.value,
            api.get("RunOptionsGetRunTag", options, kind=c_char_p),
        ]

    assert seen(library.api) == seen(peer)


def test_every_version_has_the_table_and_no_entry_crashes(library):
    api, statuses = library.api, {}
    assert onnxruntime.__version__.startswith(f"1.{names.VERSION}.")
    assert [n for n in range(40) if api.table_for(n)] == list(range(1, names.VERSION + 1))
    for position, name in enumerate([*names.NAMES, "follows GetModelPackageApi"]):
        result = api.call(position, *[None] * 10)
        if names.gives_status(name):
            try:
                api.check(result)
            except Status as status:
                statuses[name] = status
        elif name not in ENTRIES:
            assert not result, name
    missing = {x for x in names.NAMES if names.gives_status(x) and x not in ENTRIES}
    for name in missing | {"follows GetModelPackageApi"}:
        assert statuses[name].code == 9 and name in str(statuses[name])
    assert str(statuses["Run"]) == "Argument 1 of Run is null."
    assert "SetSessionGraphOptimizationLevel" not in statuses


@pytest.mark.parametrize(
    ("given", "wanted", "words"),
    [
        ({"x": X}, None, "The required input 'ids' is missing"),
        (feed(z=X), None, "no input 'z'. It has 'x', 'ids', 'bias'."),
        (feed(**{"\x1b[2J": X}), None, "no input '?[2J'"),
        (feed(), ["z"], "no output 'z'. It has 'y:0', 'picked:0'."),
        (feed(), [], "must ask for an output"),
        (feed(x=X.astype("f8")), None, "'x' must be tensor(float), but is tensor(double)"),
        (feed(x=X[0]), None, "'x' has shape [40], but the model needs rank 2: [-1, 40]"),
        (feed(x=X[:, :7]), None, "needs size 40 on axis 1"),
        (feed(x=X[:0]), None, "assumes that 'x'.shape[0] >= 1, but 'x'.shape[0] is 0"),
        (feed(ids=np.array([-9])), None, "'picked' failed on input 'ids': index -9 is out of"),
        (feed(bias=normal(40)), None, "only the required inputs are fed"),
    ],
)
def test_a_bad_feed_names_the_input_and_the_next_run_works(given, wanted, words, session):
    with pytest.raises(Status) as caught:
        session.run(given, wanted)
    assert caught.value.code == 2 and words in str(caught.value)
    np.testing.assert_array_equal(session.run(feed())[1], X[[2, 0]])


@pytest.mark.parametrize(
    ("shape", "kind", "size", "words"),
    [
        ((3, 5), 1, 59, "needs 60 bytes, but its memory has 59"),
        ((-1, 5), 1, 60, "cannot have the shape [-1, 5]"),
        ((1 << 40, 1 << 40), 1, 60, "cannot have the shape"),
        ((1,), 8, 60, "no strings"),
        ((1,), -3, 60, "element type -3"),
    ],
)
def test_a_bad_tensor(shape, kind, size, words, library):
    api, sizes = library.api, (c_int64 * len(shape))(*shape)
    with pytest.raises(Status) as caught:
        given = api.memory, X.ctypes.data, size, sizes, len(shape), kind % 2**32
        api.get("CreateTensorWithDataAsOrtValue", *given)
    assert words in str(caught.value)


def test_outputs_go_into_the_callers_memory_even_where_that_is_an_input(session):
    expected, x, picked = session.run(feed()), X.copy(), np.empty((2, 40), np.float32)
    session.run(feed(x=x), into={"y:0": x, "picked:0": picked})
    assert_close([x, picked], expected, 0)
    with pytest.raises(Status, match=r"'y:0' is float \[3, 40\], but .* is float \[2, 40\]"):
        session.run(feed(), into={"y:0": picked})


def test_a_binding_holds_its_values(library, session):
    api, x, y = library.api, X.copy(), np.empty_like(X)
    binding, ids = api.get("CreateIoBinding", session.handle), np.array([1])
    api.BindOutputToDevice(binding, "picked:0", api.memory)
    for how, name, array in (("Input", "x", x), ("Input", "ids", ids), ("Output", "y:0", y)):
        getattr(api, f"Bind{how}")(binding, name, value := api.tensor(array))
        api.ReleaseValue(value)
    kept = []
    for _ in range(2):
        x *= 2
        api.RunWithBinding(session.handle, None, binding)
        values = ctypes.POINTER(c_void_p)()
        assert api.get("GetBoundOutputValues", binding, api.allocator, byref(values)) == 2
        (
            kept.append(values[0]),
            api.ReleaseValue(values[1]),
            api.AllocatorFree(api.allocator, values),
        )
    text, lengths = c_char_p(), ctypes.POINTER(c_size_t)()
    api.get("GetBoundOutputNames", binding, api.allocator, byref(text), byref(lengths))
    assert (text.value, lengths[:2]) == (b"picked:0y:0", [8, 3])
    api.ClearBoundInputs(binding)
    with pytest.raises(Status, match="'x' is missing"):
        api.RunWithBinding(session.handle, None, binding)
    api.ReleaseIoBinding(binding)
    assert_close([*map(api.array, kept), y], [2 * X[1:2], 4 * X[1:2], session.run(feed(x=x))[0]], 0)


def test_terminate_stops_a_run(library):
    api, options = library.api, library.api.get("CreateRunOptions")
    with library.session("endless") as session, ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, {"rounds": np.array(1 << 39)}, options=options)
        with pytest.raises(TimeoutError):
            running.result(0.1)
        api.RunOptionsSetTerminate(options)
        assert "terminate is set" in str(running.exception())
        api.RunOptionsUnsetTerminate(options)
        assert session.run({"rounds": np.array(5)}, options=options)[0] == 5


def sides(n, m):
    return {"a": normal(n, 64) / 8, "b": normal(64, m) / 8}


def test_many_threads_share_sessions_and_get_the_same_bits(library):
    feeds = [sides(n, 300 - n) for n in (1, 50, 200, 7)]
    with library.session("outer", threads=1) as one, library.session("outer", threads=3) as other:
        expected = [one.run(x)[0].tobytes() for x in feeds]
        with ThreadPoolExecutor(4) as pool:
            runs = [pool.submit(s.run, x) for _ in range(20) for s in (one, other) for x in feeds]
    assert [run.result()[0].tobytes() for run in runs] == expected * 40


def test_a_large_tensor_gets_the_memory_of_a_released_one_and_not_of_a_living_one(library, session):
    def new(count):
        value = api.get("CreateTensorAsOrtValue", api.allocator, (c_int64 * 1)(count), 1, 2)
        return value, api.get("GetTensorMutableData", value)

    api, size = library.api, 40 << 20
    (first, place), (second, other) = new(size), new(size)
    ctypes.memset(place, 7, 9), api.ReleaseValue(first)
    third, again = new(size + 1000)
    assert again == place != other and ctypes.string_at(again, 9) == bytes([7] * 9)
    api.ReleaseValue(second), api.ReleaseValue(third)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_or_mapping_outlives_the_last_session(library):
    def threads():
        return set(os.listdir("/proc/self/task"))

    before = threads()
    for _ in range(2):
        with library.session("outer", threads=4) as session:
            session.run(sides(400, 400))
            started = threads() - before
            assert len(started) == 3 and ".weights" in Path("/proc/self/maps").read_text()
        while started & threads():  # the kernel lists a joined thread for a moment
            os.sched_yield()
        assert f"{library.folder}/outer" not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_runs_and_releases(library):
    with library.session("outer") as session:
        expected = session.run(given := sides(300, 300))[0]
        if (child := os.fork()) == 0:
            try:
                is_same = (session.run(given)[0] == expected).all()
                library.api.ReleaseSession(session.handle)
                os._exit(int(not is_same))
            finally:
                os._exit(3)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("shape", [(1 << 22, 1), (1 << 22, 1 << 24)])
def test_too_little_memory_is_a_status(shape, library):
    """The inputs' pages are never touched."""
    feed = {"a": np.empty((shape[0], 64), np.float32), "b": np.empty((64, shape[1]), np.float32)}
    with library.session("outer") as session:
        with pytest.raises(Status, match="Out of memory: cannot allocate"):
            session.run(feed)
        assert session.run(sides(2, 2))[0].shape == (2, 2)
