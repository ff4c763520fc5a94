"""Runs requests with made-up logits in the place of a model, on a tokenizer of bytes."""

import json
from types import SimpleNamespace

import numpy as np
from decoder_folders import byte_tokenizer

from onnxjit.generation.folder import Folder
from onnxjit.generation.requests import Requests
from onnxjit.generation.text.tokenizer import TextStream, Tokenizer

END = "<|end_of_text|>"


def decoded(tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, prompt)
    return list(filter(None, [*map(stream.add, tokens), stream.end()]))


class Script:
    def __init__(self, folder, template=None, special=(), plain=(), config=None):
        """`special` and `plain` are the added tokens."""
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [
            {"id": 256 + n, "content": x, "special": x not in plain} | flags
            for n, x in enumerate(dict.fromkeys([END, *special, *plain]))
        ]
        limit, config = 50_000, config or {"chat_template": template}
        config |= {"bos_token": END, "eos_token": END}
        for name, content in [
            ("tokenizer.json", byte_tokenizer() | {"added_tokens": added}),
            ("tokenizer_config.json", config),
        ]:
            (folder / name).write_text(json.dumps(content))
        self.tokenizer = Tokenizer(Folder(folder))
        self.size = self.tokenizer.size() + 3  # models pad their vocabulary
        model = SimpleNamespace(folder=Folder(folder), tokenizer=self.tokenizer, limit=limit)
        model.stop_tokens, model.room = frozenset([256]), lambda length: limit + 1 - length
        model.checked = lambda name, tokens: list(tokens)
        self.requests = Requests(model)

    def spelled(self, tokens):
        return b"".join(map(self.tokenizer.spelling, tokens)).decode()

    def says(self, request, text):
        """What a request makes of a model that wants to write this text."""
        return self.runs(request, np.eye(self.size)[self.tokenizer.encode(text + END)] * 99)

    def babbles(self, request, seed=0):
        return self.runs(request, self.noise(seed))

    def noise(self, seed):
        """Random logits, which lean to what ends a value."""
        random, leaning = np.random.default_rng(seed), np.zeros(self.size)
        leaning[[*self.tokenizer.encode('",]})'), *self.tokenizer.added.values()]] = 2.5
        while True:
            yield leaning + random.normal(size=self.size)

    def runs(self, request, rows):
        writer, pieces = request.writer(), []
        for row in rows:
            pieces.append(writer.write(row))
            if pieces[-1].finish:
                break
        return SimpleNamespace(
            texts=[x.text for x in pieces if x.text],
            text="".join(x.text for x in pieces),
            reasoning="".join(x.reasoning for x in pieces),
            calls=[call[1:] for x in pieces for call in x.calls],
            finish=pieces[-1].finish,
            tokens=[x.token for x in pieces if x.token is not None],
        )
