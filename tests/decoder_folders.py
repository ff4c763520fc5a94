"""Writes small language models with a tokenizer and a chat template."""

import json

import numpy as np

from bench import decoders as seeded

SIZES = seeded.Sizes(
    layers=2, width=64, heads=4, shared_heads=2, inner=96, vocabulary=256, context=700
)
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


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
