"""A cache whose input and output are bound to one buffer is updated where it lies."""

import numpy as np
import pytest
import support
from ml_dtypes import bfloat16
from support import Net, assert_close, fenced, load, normal, onnxruntime_result

import onnxjit
from onnxjit import OrtValue
from onnxjit.api.state import state_of

MICROSOFT, CAPACITY = {"domain": "com.microsoft"}, 300


def attention(kind, **attributes):
    """A model with the caches `keys` and `values`, and a function that feeds one step."""
    net = Net(24 if kind == "TensorScatter" else 21)
    heads = 4 if kind == "MultiHeadAttention" else 2
    q, k, v = (net.input(x, ["b", "t", n * 8]) for x, n in (("q", 4), ("k", heads), ("v", heads)))
    caches = [net.input(x, ["b", heads, "capacity", 8]) for x in ("keys", "values")]
    if kind == "GroupQueryAttention":
        lengths = net.input("last", ["b"], np.int32), net.input("total", [], np.int32)
        attributes |= {"num_heads": 4, "kv_num_heads": 2, **MICROSOFT}
        outputs = net.GroupQueryAttention(q, k, v, *caches, *lengths, outputs=3, **attributes)
    elif kind == "MultiHeadAttention":
        given = q, k, v, "", "", "", *caches, net.input("had", [1], np.int32)
        outputs = net.MultiHeadAttention(
            *given, num_heads=4, unidirectional=1, outputs=3, **MICROSOFT
        )
    else:
        q, *new = (
            net.Transpose(net.Reshape(x, [0, 0, -1, 8]), perm=[0, 2, 1, 3]) for x in (q, k, v)
        )
        starts, ends = (net.input(x, ["b"], np.int64) for x in ("starts", "ends"))
        present = [net.TensorScatter(*x, starts) for x in zip(caches, new, strict=True)]
        outputs = [net.Attention(q, *present, "", "", "", ends), *present]

    def step(starts, length):
        sizes = {"q": 32, "k": heads * 8, "v": heads * 8}
        feed = {
            x: normal(len(starts), length, n, seed=ord(x) + starts[0]) for x, n in sizes.items()
        }
        ends = np.array(starts) + length
        known = {"last": np.int32(ends - 1), "total": np.array(ends.max(), np.int32)}
        known |= {"had": np.int32(starts[:1]), "starts": ends - length, "ends": ends}
        return feed | {x.name: known[x.name] for x in net.graph.input if x.name in known}

    return net.model(*outputs), step, heads


def bound(session, caches):
    binding, (y, *present) = session.io_binding(), (x.name for x in session.get_outputs())
    binding.bind_output(y)
    for source, result, cache in zip(("keys", "values"), present, caches, strict=True):
        binding.bind_ortvalue_input(source, cache)
        binding.bind_ortvalue_output(result, cache)

    def run(feed):
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


def in_place(session):
    plan = state_of(session).variants.latest.plan
    return set(plan.inputs.values()) & set(plan.outputs.values())


def check_steps(kind, steps, device="cpu", **attributes):
    model, step, heads = attention(kind, **attributes)
    expected = [normal(len(steps[0][0]), heads, CAPACITY, 8, seed=i) for i in range(2)]
    caches = [OrtValue.ortvalue_from_numpy(fenced(x), device) for x in expected]
    run = bound(session := load(model), caches)
    for starts, length in steps:
        feed = step(starts, length)
        for cache, name in zip(expected, "kv", strict=True):
            for row, start in enumerate(starts):
                new = feed[name][row].reshape(length, heads, 8).swapaxes(0, 1)
                cache[row, :, start : start + length] = new
        whole = feed | dict(zip(("keys", "values"), expected, strict=True))
        if kind == "MultiHeadAttention":  # ONNX Runtime's CPU has only the growing form
            (plain := Net()).MultiHeadAttention(
                *(feed[x] for x in "qkv"),
                *("", "", "", *(x[:, :, : starts[0]] for x in expected)),
                **{"num_heads": 4, "unidirectional": 1, "outputs": 3, **MICROSOFT},
            )
        wanted = onnxruntime_result(*(plain.model(), {}) if "had" in feed else (model, whole))
        assert_close([run(feed)], wanted[:1], floor=0.3)
        np.testing.assert_array_equal([x.numpy() for x in caches], expected)
        assert len(in_place(session)) == 2


@pytest.mark.parametrize("kind", ["GroupQueryAttention", "MultiHeadAttention", "TensorScatter"])
def test_steps_write_only_their_own_positions(kind, compiles):
    check_steps(kind, [([0], 150), ([150], 130), ([280], 1), ([281], 1), ([9], 1), ([299], 1)])
    assert len(compiles) <= 3


def test_rows_of_other_lengths_and_a_sliding_window():
    check_steps("GroupQueryAttention", [([140, 3], 1), ([141, 4], 1)])
    check_steps(
        "GroupQueryAttention", [([0], 40), ([40], 9), ([3], 1), ([200], 1)], local_window_size=16
    )


def test_a_windowed_cache_is_shared_until_it_drops_positions():
    window = {"local_window_size": 16, "sliding_window_cache": 1}
    check_steps("GroupQueryAttention", [([0], 40), ([299], 1)], **window)
    model, step, _ = attention("GroupQueryAttention", **window)
    arrays = {x: normal(1, 2, 20, 8, seed=ord(x[0])) for x in ("keys", "values")}
    caches = [OrtValue.ortvalue_from_numpy(x.copy()) for x in arrays.values()]
    run = bound(load(model), caches)
    for start in (19, 20):
        y, *present = onnxruntime_result(model, (feed := step([start], 1)) | arrays)
        assert_close([run(feed)], [y], floor=0.3)
        arrays = dict(zip(arrays, present, strict=True))
    np.testing.assert_array_equal(
        [x.numpy()[:, :, :16] for x in caches], np.array(present)[..., :16, :]
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("TensorScatter", np.float16), ("ScatterND", bfloat16), ("ScatterElements", np.float16)],
)
def test_computed_elements_are_rounded_into_a_narrow_cache(kind, dtype):
    net = Net(24)
    cache, x = net.input("cache", [1, 1, 9, 8], dtype), net.input("x", [1, 1, 1, 8], dtype)
    new = net.Mul(x, x)
    if kind == "TensorScatter":
        net.TensorScatter(cache, new, np.array([5]))
    elif kind == "ScatterND":
        net.ScatterND(cache, np.array([[[[0, 0, 5]]]]), new)
    else:
        net.ScatterElements(cache, np.full((1, 1, 1, 8), 5), new, axis=2)
    session, given = load(net.model()), normal(1, 1, 1, 8).astype(dtype)
    expected = normal(1, 1, 9, 8).astype(dtype)
    binding, value = session.io_binding(), OrtValue.ortvalue_from_numpy(fenced(expected))
    binding.bind_cpu_input("x", given)
    binding.bind_ortvalue_input("cache", value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, value)
    session.run_with_iobinding(binding)
    expected[:, :, 5:6] = given * given
    np.testing.assert_array_equal(value.numpy(), expected)
    assert in_place(session)


@pytest.mark.parametrize("place", ["cpu", "opencl"])
def test_on_a_device(place, use_device):
    use_device("opencl")
    check_steps("GroupQueryAttention", [([3], 1), ([4], 1)], place)


@pytest.mark.parametrize("starts", [[5], [5, 2]])
def test_spare_room_is_never_read_and_a_bad_length_spoils_nothing(starts):
    model, step, _ = attention("GroupQueryAttention")
    arrays = [normal(len(starts), 2, CAPACITY, 8, seed=i) for i in range(2)]
    for row, start in enumerate(starts):
        arrays[0][row, :, start:] = arrays[1][row, :, start:] = np.nan
    run, feed = bound(load(model), list(map(OrtValue.ortvalue_from_numpy, arrays))), step(starts, 1)
    assert np.isfinite(run(feed | {"total": np.array(40, np.int32)})).all()
    before = np.array(arrays)
    for last in (-3, 6, 400):
        with pytest.raises(onnxjit.Error, match="length of a row"):
            run(feed | {"last": np.int32([last] * len(starts)), "k": feed["k"] + 1})
    np.testing.assert_array_equal(arrays, before)


def test_a_plain_run_and_overlapping_buffers_leave_the_inputs_alone():
    model, step, _ = attention("GroupQueryAttention")
    session, cache, feed = load(model), normal(1, 2, CAPACITY, 8), step([5], 1)
    bound(session, [OrtValue.ortvalue_from_numpy(cache.copy()) for _ in range(2)])(feed)
    y, keys, _ = support.run(session, **feed, keys=cache, values=cache)
    _, again, _ = session.run(None, feed | {"keys": cache, "values": cache})
    np.testing.assert_array_equal([cache, again], [normal(1, 2, CAPACITY, 8), keys])
    assert_close([bound(session, [OrtValue.ortvalue_from_numpy(cache)] * 2)(feed)], [y])
    assert not in_place(session)
