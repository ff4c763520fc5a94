"""Every exported model gives its peers' logits and tokens, whatever else the generator does."""

import decoder_folders
import numpy as np
import pytest
import support
from decoder_folders import Dictation, stepped

from architectures import exports
from architectures.texts import ANSWER_LENGTH, LENGTHS, PROMPT, TEXT
from onnxjit.generation.generator import model_of

_TOLERANCES = {
    "transformers": {
        **dict.fromkeys(("int4", "kv4"), None),
        **{"kvfp8": 0.2, "bf16": 0.1, "int8": 0.1, "kv8": 0.1, "fp16": 0.02},
    },
    "genai": {"qdq": 0.1, "int4": 0.05, "int8": 0.05, "kv4": 0.1, "kv8": 0.05, "fp16": 0.02},
}
"""By a word of a model's name: how far its logits may lie from a peer's, as a relative L2 error.
With None they have too little in common."""

_DEPARTURES = {
    "builder-nemotron-fp32": 2e-3,
    "builder-olmo-fp32": None,  # its norms subtract no mean
    "builder-phi-fp32": 2e-3,
    "optimum-falcon-fp32-alibi-eager": 0.1,  # it does not round its bias to bfloat16
}
"""The tolerances of the files that do not compute just what transformers does."""

_ONE_SCALE = {x for x in exports.NAMES if x.startswith("optimum") and "-int8" in x}
"""The models that quantize all tokens of a run with one scale."""

_TAKING_TURNS = {"builder-qwen3_5-fp16-cuda-gdn"} | _ONE_SCALE
"""The models that are not packed."""

_COPYING = {"optimum1-bloom-int8", "optimum1-gpt_bigcode-int8"}
"""Those of them whose caches have the rank 3, and are copied with a warning."""


def tolerance(name, peer):
    if peer == "transformers" and name in _DEPARTURES:
        return _DEPARTURES[name]
    return next((x for word, x in _TOLERANCES[peer].items() if word in name.split("-")), 1e-4)


def peers_of(name):
    """What each peer that runs the model has computed, with the tolerance."""
    paths = {peer: exports.folder_of(name) / f"{peer}.npz" for peer in _TOLERANCES}
    usable = (peer for peer, path in paths.items() if path.exists() and tolerance(name, peer))
    return [(dict(np.load(paths[peer])), tolerance(name, peer)) for peer in usable]


def assert_logits(generator, name):
    """The first token is a prompt and the others follow one by one, and then all are a prompt."""
    lengths = [n for n in LENGTHS if n <= model_of(generator).limit]
    singly = stepped(generator, TEXT[: lengths[-1]], 1)[np.subtract(lengths, 1)]
    together = np.concatenate([stepped(generator, TEXT[:n], n) for n in lengths])
    peers = [(x["logits"][: len(lengths)], most) for x, most in peers_of(name)]
    assert peers, "No peer runs this model."
    for expected, most in peers:
        for found in (singly, together):
            errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
            assert errors.max() < most


def assert_tokens(generator, name):
    """They are the peers', up to a place where the two best are too close to tell apart."""
    tokens = list(generator.generate(PROMPT, max_new_tokens=ANSWER_LENGTH, stop_tokens=()))
    for expected, most in peers_of(name):
        for token, logits in zip(tokens, expected["answer"], strict=True):
            if token != logits.argmax():
                assert logits.max() - logits[token] < 4 * most * logits.std()
                break


def assert_same_bits(generator, keeps=True):
    scheduler, text = model_of(generator).scheduler, TEXT[:200] + TEXT[100:130] * 2

    def submit(tokens, first, scope):
        return scheduler.submit(tokens[:first], writer := Dictation(tokens[first:]), scope), writer

    list((alone := submit(text, 170, "alone"))[0])
    # A prompt beside running texts is read in smaller chunks.
    crowd = [submit(TEXT[n : n + 60], n, "crowd") for n in (3, 30)]
    for stream, _ in crowd:
        next(stream)
    list((among := submit(text, 170, "crowd"))[0])
    for stream, _ in crowd:
        stream.close()
    list(submit(text[:150], 140, "kept")[0])
    list((resumed := submit(text, 170, "kept"))[0])
    assert (resumed[0].cached_tokens > 0) == keeps
    for _, writer in (among, resumed):
        np.testing.assert_array_equal(writer.rows, alone[1].rows)


@pytest.fixture(scope="module", params=exports.NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def generator(name):
    return decoder_folders.opened(exports.folder_of(name), threads=1, strict=name not in _COPYING)


def test_logits(generator, name):
    assert_logits(generator, name)


def test_tokens(generator, name):
    assert_tokens(generator, name)


def test_neither_neighbours_nor_a_kept_prefix_change_a_bit(generator, name):
    """A merged decoder that takes turns reads each prompt in one run."""
    assert_same_bits(generator, keeps=not (name in _TAKING_TURNS and "merged" in name))


def test_one_packed_plan_gives_the_same_bits_in_a_prompt_and_under_speculation(generator, name):
    model = model_of(generator)
    assert bool(model.refusal) == (name in _TAKING_TURNS), model.refusal
    if model.refusal:
        return
    # The text repeats itself but for a few tokens, so that some proposals fail.
    text, steps = TEXT[:30] + TEXT[5:25] + TEXT[:12] + TEXT[40:43] + TEXT[:30], []
    model.scheduler.observe(lambda *_: steps.append(1))
    list(model.scheduler.submit(text[:30], writer := Dictation(text[30:]), "speculation"))
    assert len(steps) < len(writer.rows)
    for length in range(30, len(text) + 1, 5):
        list(model.scheduler.submit(text[:length], prompt := Dictation([]), length))
        np.testing.assert_array_equal(prompt.rows[0], writer.rows[length - 30])
    assert len(model.variants.loaded) <= 1 + ("long" in name)  # LongRoPE may branch


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize(
    "model",
    [
        *("builder-lfm2-fp32-embeds", "builder-qwen3_5-fp32-window", "builder-gemma3-fp32"),
        *("builder-phi3_long-fp32", "optimum-gpt_neo-fp32", "optimum-qwen3_moe-fp32"),
    ],
)
def test_taking_turns(model, device, monkeypatch):
    """Models are not packed on a GPU, whose chunks of a prompt are longer than these texts."""
    monkeypatch.setattr("onnxjit.generation.language_model._GPU_CHUNK", 64)
    if device == "opencl":
        monkeypatch.setattr("support.PROVIDERS", [support.OPENCL])
    generator = decoder_folders.opened(exports.folder_of(name := model), 1, False)
    assert_logits(generator, name)
    assert_tokens(generator, name)
    assert_same_bits(generator)
    assert len(model_of(generator).variants.loaded) <= 2 * (1 + ("long" in name))


def test_a_cache_of_float8_is_copied_where_the_model_is_not_packed():
    folder = exports.folder_of(name := "builder-llama-fp32-kvfp8")
    with pytest.warns(RuntimeWarning, match="cannot be updated in place"):
        assert_logits(decoder_folders.opened(folder, 1, packs=False, strict=False), name)
