"""A stream of tokens gives the text that all of them give at once."""

import json

import numpy as np
import pytest
from decoder_folders import byte_tokenizer
from scripted import decoded

from onnxjit.generation.folder import Folder
from onnxjit.generation.text.tokenizer import Tokenizer

WORDS = ["<s>", "▁", "a", "b", "▁a"]
FIRST_BYTE = len(WORDS)


def fallback_tokenizer():
    """As Llama's: a few words, with a token for each byte of any other character."""
    vocabulary = {x: i for i, x in enumerate([*WORDS, *(f"<0x{n:02X}>" for n in range(256))])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True} | flags],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a"], "byte_fallback": True},
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }


def opened(folder, description):
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return Tokenizer(Folder(folder))


@pytest.mark.parametrize("description", [byte_tokenizer, fallback_tokenizer])
def test_a_text_continues_its_prompt_wherever_it_is_cut(description, tmp_path):
    tokenizer, random = opened(tmp_path, description()), np.random.default_rng(0)
    for _ in range(200):
        prompt, rest = ("".join(random.choice(list("ab é日本🙂\ufffd"), 6)) for _ in range(2))
        ids, whole = (tokenizer.encode(f"a{prompt}b日本語{x}") for x in ("", rest))
        assert "".join(decoded(tokenizer, ids, whole[len(ids) :])) == rest


def test_special_tokens_hide_no_space(tmp_path):
    tokenizer = opened(tmp_path, fallback_tokenizer())
    assert decoded(tokenizer, [2, *[0] * 20], [4, 0, 0, 1, 4, 0]) == [" a", " ", " a"]
    assert decoded(tokenizer, [0], [4, 4]) == ["a", " a"]


def test_stray_bytes_spoil_only_themselves(tmp_path):
    tokenizer = opened(tmp_path, fallback_tokenizer())
    day = [FIRST_BYTE + x for x in "日".encode()]
    pieces = decoded(tokenizer, day, [*day, day[0], 4, *day, day[0]])
    assert pieces == ["日", "\ufffd a", "日", "\ufffd"]


def test_a_prompt_is_neither_padded_nor_truncated(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"}
    limits = {"truncation": truncation, "padding": padding}
    assert opened(tmp_path, fallback_tokenizer() | limits).encode("a a a") == [4, 4, 4]


def test_the_configuration_adds_tokens_and_sets_their_flags(tmp_path):
    numbered = {"1000": {"content": "<b>"}, "261": {"content": "<a>"}}
    numbered["0"] = {"content": "<s>", "special": True, "rstrip": True}
    config = {"added_tokens_decoder": numbered, "eos_token": "<end>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = opened(tmp_path, fallback_tokenizer())
    assert (ids := tokenizer.encode("<s>  <a><b><end>")) == [0, 261, 262, 263]
    assert tokenizer.end_tokens == {263}
    assert "".join(decoded(tokenizer, [2], ids)) == "<a><b>"


@pytest.mark.parametrize("description", [byte_tokenizer, fallback_tokenizer])
def test_the_bytes_of_tokens_spell_the_text(description, tmp_path):
    tokenizer, text = opened(tmp_path, description()), "b a é日🙂\ufffd\x7f"
    assert b"".join(map(tokenizer.spelling, tokenizer.encode(text))).strip() == text.encode()
    assert tokenizer.spelling(tokenizer.size()) == b""


def test_a_text_that_is_far_too_long_is_given_up(tmp_path):
    tokenizer = opened(tmp_path, byte_tokenizer())
    assert 20 < len(tokenizer.encode("a" * 100_000, most=10)) < 2000
    assert len(tokenizer.encode("a" * 2000, most=1000)) == 2000
