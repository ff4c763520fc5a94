"""`onnxjit generate`: answers a question, continues a text, or holds a chat."""

from __future__ import annotations

import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
from onnxjit.errors import InvalidArgument, printable

if TYPE_CHECKING:
    from onnxjit.generation.language_model import LanguageModel
    from onnxjit.generation.writing.writer import Request

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_CUTS = {
    "length": "The answer was cut at the limit of tokens. --max-new-tokens raises it.",
    "context": "The answer was cut, since the model's context is full.",
}


def generate(
    model: Annotated[str, typer.Argument(help="A model's folder or file, or hf://owner/repo.")],
    prompt: Annotated[str | None, typer.Argument(help="Without one, a chat begins.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    max_new_tokens: Annotated[int, typer.Option(min=0, help="For each answer.")] = 256,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. It can be repeated.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="0, the default, takes the likeliest token. With the next three: 1."),
    ] = None,
    top_k: Annotated[int, typer.Option(help="Sample among so many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1,
    min_p: Annotated[
        float, typer.Option(help="Sample among tokens at least this likely, beside the best.")
    ] = 0,
    seed: int | None = None,
    repetition_penalty: Annotated[
        float, typer.Option(help="Divides the logits of tokens that have occurred.")
    ] = 1,
    presence_penalty: Annotated[
        float, typer.Option(help="Taken off the logit of a token that the answer has.")
    ] = 0,
    frequency_penalty: Annotated[
        float, typer.Option(help="Taken off a logit for each time that the answer has the token.")
    ] = 0,
    schema: Annotated[
        str | None, typer.Option(help="A JSON schema that the answer must fit, or its file.")
    ] = None,
    grammar: Annotated[
        Path | None, typer.Option(help="The file of a Lark grammar that the answer must fit.")
    ] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern that the answer must fit.")] = None,
    variables: Annotated[
        list[str] | None,
        typer.Option(
            "--template-variable", metavar="NAME=VALUE", help="Such as enable_thinking=false."
        ),
    ] = None,
    threads: Threads = 0,
    strict: Strict = False,
    precision: Precision = PrecisionName.float32,
    skip_padding: SkipPadding = False,
    on: Devices = None,
) -> None:
    """Ask a language model a question, have it continue a text, or chat with it."""
    # The other commands start sooner without these.
    from onnxjit.generation.language_model import LanguageModel, PromptTooLong
    from onnxjit.generation.requests import Requests
    from onnxjit.generation.writing.options import Options

    options = Options(
        max_new_tokens=max_new_tokens,
        stop=stop,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        schema=schema if schema is None or schema.lstrip()[:1] == "{" else _read(Path(schema)),
        grammar=_read(grammar) if grammar else None,
        regex=regex,
    )
    named, is_chat = dict(map(_variable, variables or ())), system is not None or bool(variables)
    if raw and is_chat:
        raise InvalidArgument("--raw uses no template, so it takes no system message or variable.")
    fields = option_fields(threads, strict, precision, skip_padding)
    loaded = LanguageModel(model, onnxjit.SessionOptions(**fields), providers_named(on))
    requests = Requests(loaded)
    texts = _lines() if prompt is None else iter([prompt])
    if raw or not (is_chat or prompt is None or requests.has_template):
        for text in texts:
            _answer(loaded, requests.completion(text, options))
        return
    requests.require_template()
    messages = [] if system is None else [{"role": "system", "content": system}]
    for text in texts:
        messages.append({"role": "user", "content": text})
        try:
            request = requests.chat(messages, options, template_variables=named)
        except PromptTooLong as error:
            raise PromptTooLong(f"The context is full. {error}") from None
        messages.append({"role": "assistant", "content": _answer(loaded, request)})


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"Cannot read {printable(str(path))}: {error}") from None


def _variable(word: str) -> tuple[str, Any]:
    """A value is JSON, or else a string."""
    name, equals, value = word.partition("=")
    if not equals:
        raise InvalidArgument(f"--template-variable takes NAME=VALUE, not {word!r}.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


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


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: printable(found[0]), text)


def _answer(model: LanguageModel, request: Request) -> str:
    """Prints the text as it comes and then the speed, and returns the text. Reasoning goes to
    standard error."""
    times, texts, finish, is_reasoning = [time.perf_counter()], [], None, False
    for piece in model.scheduler.submit(request.prompt, request.writer()):
        times += [time.perf_counter()] * (piece.token is not None)
        if piece.reasoning:
            print(_escaped(piece.reasoning), end="", file=sys.stderr, flush=True)
            is_reasoning = True
        if is_reasoning and (piece.text or piece.finish):
            print("\n", file=sys.stderr, flush=True)
            is_reasoning = False
        print(_escaped(piece.text), end="", flush=True)
        texts.append(piece.text)
        finish = piece.finish
    print(flush=True)
    if finish in _CUTS:
        tell(_CUTS[finish])
    facts = [f"{len(request.prompt)} tokens read, {len(times) - 1} written"]
    facts += [f"the first after {times[1] - times[0]:.2f} s"] if times[1:] else []
    if steps := [b - a for a, b in itertools.pairwise(times[1:])]:
        if model.refusal and steps[1:]:
            del steps[0]  # a model that is not packed compiles a plan for it
        facts.append(f"{len(steps) / sum(steps):.1f} tokens a second")
    tell("; ".join(facts) + ".")
    return "".join(texts)
