"""Writes small language models with a tokenizer and a chat template, and runs them."""

import contextlib
import json
from unittest import mock

import numpy as np
import onnxruntime
import support

import onnxjit
from bench import decoders as seeded
from onnxjit.generation import language_model
from onnxjit.generation.generator import model_of
from onnxjit.generation.writing.writer import Piece

SIZES = seeded.Sizes(
    layers=2, width=64, heads=4, shared_heads=2, inner=96, vocabulary=256, context=700
)
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"
PROMPT = np.random.default_rng(0).integers(3, 256, 300).tolist()


def byte_tokenizer():
    """A token for each byte. As in GPT-2, those that do not print are spelled from U+0100 on."""
    letters = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
    model = {"type": "BPE", "vocab": {chr(x): i for i, x in enumerate(letters)}, "merges": []}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {"version": "1.0", "model": model, "pre_tokenizer": level, "decoder": level}


def seeded_decoder(folder, style="grouped", int4=False, dtype=np.float32):
    sizes = SIZES._replace(shared_heads=SIZES.heads) if style == "multi_head" else SIZES
    seeded.write(folder, sizes, style, int4, dtype)
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def opened(folder, threads=2, packs=True, strict=True, **more):
    """Without `packs` the model is read as on a GPU, one sequence in a run."""
    options = onnxjit.SessionOptions(strict=strict, intra_op_num_threads=threads)
    unpacked = mock.patch.object(language_model, "packed_or", lambda otherwise, *_: otherwise)
    with contextlib.nullcontext() if packs else unpacked:
        return onnxjit.Generator(folder, options, support.PROVIDERS, **more)


def reference(folder, tokens):
    """The logits after each token."""
    session, ids = onnxruntime.InferenceSession(folder / "model.onnx"), np.array([tokens])
    known = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": np.indices(ids.shape)[1],
    }
    feed = {
        x.name: known[x.name] if x.name in known else np.zeros((1, x.shape[1], 0, 16), np.float32)
        for x in session.get_inputs()
    }
    return session.run(["logits"], feed)[0][0]


class Dictation:
    """A writer that picks the given tokens, and keeps the logits."""

    def __init__(self, tokens):
        self.tokens, self.remaining, self.rows = [*tokens, None], len(tokens) + 1, []

    def write(self, logits):
        self.rows.append(logits.astype(np.float32))
        self.remaining -= 1
        return Piece(self.tokens.pop(0), finish=None if self.remaining else "length")


def stepped(generator, tokens, first):
    """The logits after a prompt of the first few tokens, and after each of the others."""
    list(model_of(generator).scheduler.submit(tokens[:first], writer := Dictation(tokens[first:])))
    return np.array(writer.rows)


def tasks(generator):
    return [t for x in model_of(generator).variants.latest.plan.segments for t in x.tasks]
