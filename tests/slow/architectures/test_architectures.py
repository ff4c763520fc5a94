"""Every exported model gives its peers' logits and tokens."""

import numpy as np
import pytest

import onnxjit
from architectures import exports
from architectures.texts import ANSWER_LENGTH, PROMPT

_TOLERANCES = {
    "transformers": {"int4": None, "kv4": None, "bf16": 0.1, "kvfp8": 0.2, "int8": 0.1, "kv8": 0.1}
    | {"fp16": 0.02},
    "genai": {"int4": 0.05, "int8": 0.05, "kv4": 0.1, "kv8": 0.05, "fp16": 0.02},
}
"""By a word of a model's name: how far its logits may lie from a peer's, as a relative L2 error.
With None they have too little in common."""


def tolerance(name, peer):
    return next((x for word, x in _TOLERANCES[peer].items() if word in name.split("-")), 1e-4)


@pytest.fixture(scope="module", params=exports.NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def generator(name):
    options = onnxjit.SessionOptions(strict=True, intra_op_num_threads=1)
    return onnxjit.Generator(exports.folder_of(name), options)


@pytest.fixture(params=_TOLERANCES)
def peer(request, name):
    """What the peer computed, and the tolerance."""
    path, most = exports.folder_of(name) / f"{request.param}.npz", tolerance(name, request.param)
    if not path.exists() or most is None:
        pytest.skip(f"{request.param} does not run this model.")
    with np.load(path) as stored:
        return dict(stored), most


def test_tokens(generator, peer):
    """They are the peer's, up to a place where its two best tokens are too close to tell apart."""
    (expected, most), options = peer, {"max_new_tokens": ANSWER_LENGTH, "stop_tokens": ()}
    tokens = list(generator.generate(PROMPT, **options))
    for token, logits in zip(tokens, expected["answer"], strict=True):
        if token != logits.argmax():
            assert logits.max() - logits[token] < 4 * most * logits.std()
            break
