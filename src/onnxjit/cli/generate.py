"""`onnxjit generate`: continues a prompt, or holds a chat."""

from __future__ import annotations

import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

import onnxjit
from onnxjit.cli.common import (
    Devices,
    Precision,
    PrecisionName,
    SkipPadding,
    Strict,
    Threads,
    option_fields,
)
from onnxjit.cli.models import providers_named
from onnxjit.cli.terminal import tell
from onnxjit.errors import printable
from onnxjit.generation.generator import Generator, model_of
from onnxjit.generation.text.chat_template import ChatTemplate
from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.sampling import Sampler

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    model: Annotated[str, typer.Argument(help="A model's folder or file, or hf://owner/repo.")],
    prompt: Annotated[str | None, typer.Argument(help="Without one, a chat begins.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=0, help="For each answer.")] = 256,
    temperature: Annotated[
        float | None,
        typer.Option(help="0, the default, takes the likeliest token. With --top-k or --top-p: 1."),
    ] = None,
    top_k: Annotated[int, typer.Option(help="Sample among so many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1,
    seed: int | None = None,
    threads: Threads = 0,
    strict: Strict = False,
    precision: Precision = PrecisionName.float32,
    skip_padding: SkipPadding = False,
    on: Devices = None,
) -> None:
    """Continue a prompt with a language model, or chat with it."""
    Sampler(temperature, top_k, top_p, seed)  # refuses bad options before the model loads
    options = onnxjit.SessionOptions(**option_fields(threads, strict, precision, skip_padding))
    generator = Generator(model, options, providers_named(on))
    loaded = model_of(generator)
    tokenizer = loaded.tokenizer

    def tokens(ids: list[int]) -> Iterator[int]:
        how: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        return generator.generate(ids, max_new_tokens=max_new_tokens, seed=seed, **how)

    if prompt is not None:
        _answer(tokenizer, tokens, tokenizer.encode(prompt))
        return
    template, messages = ChatTemplate(loaded.folder), []
    # A template ends each turn with the tokenizer's token, which the model's files may not list.
    loaded.stop_tokens |= tokenizer.end_tokens
    for line in _lines():
        messages.append({"role": "user", "content": line})
        ids = tokenizer.encode(template.prompt(messages), add_special_tokens=False)
        messages.append({"role": "assistant", "content": _answer(tokenizer, tokens, ids)})


def _lines() -> Iterator[str]:
    """The user's messages, one to a line."""
    if interactive := sys.stdin.isatty():
        tell("Type a message. Ctrl-C ends the chat.")
    while True:
        try:
            line = input("> " * interactive)
        except (EOFError, KeyboardInterrupt):
            return
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _answer(
    tokenizer: Tokenizer, tokens: Callable[[list[int]], Iterator[int]], ids: list[int]
) -> str:
    """Prints the text as it comes and then the speed, and returns the text."""
    times, pieces = [time.perf_counter()], []

    def timed() -> Iterator[int]:
        for token in tokens(ids):
            times.append(time.perf_counter())
            yield token

    for piece in tokenizer.decode(ids, timed()):
        pieces.append(piece)
        print(_CONTROL.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    print(flush=True)
    facts = [f"{len(ids)} tokens read, {len(times) - 1} written"]
    facts += [f"the first after {times[1] - times[0]:.2f} s"] if times[1:] else []
    if steps := sorted(b - a for a, b in itertools.pairwise(times[1:])):
        facts.append(f"{1 / steps[len(steps) // 2]:.1f} tokens a second")  # a step may compile
    tell("; ".join(facts) + ".")
    return "".join(pieces)
