"""The scheduler on a compiled model, packed and taking turns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from decoder_folders import PROMPT, Dictation, opened, seeded_decoder, stepped

import onnxjit
from onnxjit.generation.generator import model_of

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4
"""Keys and values, of two layers with two heads each."""

both_ways = pytest.mark.parametrize("packs", [True, False], ids=["packed", "turns"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded_decoder(tmp_path_factory.mktemp("model"))


@both_ways
def test_the_bits_depend_on_nothing_but_the_text(packs, folder):
    """Each text repeats itself, so proposals are taken, and no two of them fit the pool."""
    texts = [PROMPT[:150] + PROMPT[200 + i : 230] * 3 for i in range(5)]
    plain = model_of(opened(folder, 1, packs, speculate=False)).scheduler
    writers = [Dictation(x[160:]) for x in texts]
    for scope, (text, writer) in enumerate(zip(texts, writers, strict=True)):
        list(plain.submit(text[:160], writer, scope))
    crowded = opened(folder, 1, packs, cache_bytes=320 * TOKEN_BYTES)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: stepped(crowded, text, 160), texts))
    for rows, writer in zip(found, writers, strict=True):
        np.testing.assert_array_equal(rows, writer.rows)
    next(again := model_of(crowded).scheduler.submit(texts[0], Dictation([])))
    assert again.cached_tokens >= 128


@both_ways
def test_the_pools_limit_is_a_limit_of_the_context(packs, folder):
    generator = opened(folder, 1, packs, cache_bytes=128 * TOKEN_BYTES)
    assert len(list(generator.generate(PROMPT[:120], stop_tokens=()))) == 9
    with pytest.raises(onnxjit.Error, match="129 tokens, but cache_bytes=65,536 has room for 128"):
        generator.generate(PROMPT[:129])


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"cache_bytes": 100}, "too little"),
        ({"cache_bytes": "1G"}, "cache_bytes must be a whole number"),
    ],
)
def test_a_bad_option(option, cause, folder):
    with pytest.raises(onnxjit.Error, match=cause):
        opened(folder, **option)
