"""The online softmax gives what the plain one does, and leaves alone what it cannot prove."""

import ml_dtypes
import numpy as np
import pytest
import support
from support import CPU, CUDA, OPENCL, Net, assert_close, engines, load, normal, one_node, run

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32

FORMS = {
    "float16": ("cuda:0", F16, 2e-3),
    "bfloat16": ("cuda:0", BF16, 2e-2),
    "tf32": ("cuda:0", F32, 4e-3),
    "pairs": ("cuda:0", F32, 4e-5),
    "turing": ("cuda:1", F16, 2e-3),
    "hopper": ("cuda:2", F16, 2e-3),
    "fma": ("cuda:0", F32, 1e-5),
    "opencl": ("opencl:0", F32, 1e-5),
}


@pytest.fixture
def attend(request, shape_opencl, prefer_engines):
    """Runs a model in one form, compares it with the CPU, and gives its engines."""

    def compare(form, model, *feeds):
        name, _, tolerance = FORMS[form]
        index = support.device(name).name.partition(":")[2]
        if form == "opencl":
            shape_opencl(**support.SHAPES["discrete-gpu"] | {"shared_bytes": 48 << 10})
        if form == "pairs":
            prefer_engines("tensor_flash_attention")
        provider = (
            OPENCL if form == "opencl" else CUDA,
            {"device_id": index, "use_tf32": form == "tf32"},
        )
        session = load(model, providers=[provider], precision="fma" if form == "fma" else "float32")
        for feed in feeds:
            got, wanted = (
                run(x, **feed)[0].astype(F32) for x in (session, load(model, providers=[CPU]))
            )
            assert_close([got], [wanted], tolerance, floor=1)
        return engines(session)

    return compare


def masked(dtype, after=lambda net, weights: weights, depth=24, width=40):
    net = Net()
    q, k = (
        net.input("q", ["b", 2, "t", depth], dtype),
        net.input("k", ["b", 2, "keys", depth], dtype),
    )
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), dtype(0.25))
    weights = net.Softmax(net.Add(scores, net.input("mask", ["b", 1, "t", "keys"], dtype)))
    net.MatMul(after(net, weights), net.input("v", ["b", 2, "keys", width], dtype))

    def feed(queries, keys):
        """The first row sees only the last key, and the second sees none."""
        mask = normal(2, 1, queries, keys)
        mask[:, :, :2, :-1] = mask[:, :, 1:2] = -np.inf
        shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
        made = {x: normal(2, 2, *shape, seed=ord(x)) for x, shape in shapes.items()}
        return {name: x.astype(dtype) for name, x in (made | {"mask": mask}).items()}

    return net.model(), feed(70, 131), feed(1, 3)


@pytest.mark.parametrize("form", FORMS)
def test_masks_and_ragged_blocks(form, attend):
    prefix = "tensor_" * (form not in ("fma", "opencl"))
    assert attend(form, *masked(FORMS[form][1]))[-1] == prefix + "flash_attention"


def test_rows_of_nan_that_the_model_replaces(attend):
    def cleaned(net, weights):
        return net.Where(net.IsNaN(weights), F16(0), weights)

    model, feed, _ = masked(F16, cleaned, depth=21, width=7)
    feed["q"][0, 0, 5, 0] = np.nan
    assert attend("float16", model, feed)[-1] == "tensor_flash_attention"


@pytest.mark.parametrize("form", ["float16", "fma"])
def test_what_is_no_softmax_keeps_the_general_engine(form, attend):
    model, *feeds = masked(FORMS[form][1], lambda net, weights: net.Mul(weights, weights))
    assert attend(form, model, *feeds)[-1] == "tensor_" * (form == "float16") + "attention"


def test_a_mask_that_hides_whole_rows(attend):
    q, k, v = (normal(1, heads, 37, 32, seed=n, dtype=F16) for n, heads in enumerate((4, 2, 2)))
    mask = normal(37, 37) > 0
    mask[3] = False
    model, feed = one_node("Attention", q, k, v, mask, opset=23)
    assert "tensor_flash_attention" in attend("float16", model, feed)


@pytest.mark.parametrize("sink", [False, True])
def test_grouped_causal_heads(sink, attend):
    q, k, v = (normal(1, 150, 32 * heads, seed=n, dtype=F16) for n, heads in enumerate((4, 2, 2)))
    more = ["", "", np.int32([149]), np.int32(150), *["", "", "", "", normal(4, dtype=F16)] * sink]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "softcap": 5.0, "domain": "com.microsoft"}
    model, feed = one_node("GroupQueryAttention", q, k, v, *more, constants=[5, 6], **attributes)
    assert "tensor_flash_attention" in attend("float16", model, feed)
