"""The table for a language model behind `onnxjit serve`, beside `Generator` in a process."""

import asyncio
import json
import sys
import time
import uuid
from statistics import median
from typing import NamedTuple

import numpy as np

import onnxjit
from bench.language import folder_of
from bench.method import heading, row
from bench.serving import launched

_TOKENS = 256
_TOPICS = "rivers", "bread", "chess", "glaciers", "bees", "sailing", "clocks", "volcanoes"
_CHATS = [[{"role": "user", "content": f"Write a long essay about {x}."}] for x in _TOPICS]
"""Each request has a scope of its own, so that none gains from a kept prefix."""

_REST = 0.02
"""Seconds for the other side's threads to go to sleep."""


async def _ask(port: int, messages: list, stream: bool) -> tuple[bytes, float]:
    """The answer, and when its first text came. It is parsed later, since the client shares the
    model's cores. HTTP/1.0 ends an answer by closing the connection."""
    fields = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True, "stream": stream}
    body = json.dumps({"messages": messages, "cache_salt": uuid.uuid4().hex, **fields}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
    writer.write(b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body))
    writer.write(body)
    head = await reader.readuntil(b'"delta":{"content"' if stream else b'"content"')
    first, answer = time.perf_counter(), head + await reader.read()
    writer.close()
    return answer, first


def _text(answer: bytes, stream: bool) -> str:
    if not stream:
        return json.loads(answer.partition(b"\r\n\r\n")[2])["choices"][0]["message"]["content"]
    events = (json.loads(x[6:]) for x in answer.split(b"\n") if x.startswith(b"data: {"))
    return "".join(x["choices"][0]["delta"].get("content", "") for x in events)


class Timed(NamedTuple):
    text: str
    """The first user's."""
    rate: float
    first: float
    """The mean seconds to a first text."""


def _served(port: int, chats: list, stream: bool) -> Timed:
    async def together():
        begin = time.perf_counter()
        answers = await asyncio.gather(*(_ask(port, x, stream) for x in chats))
        return answers, begin, time.perf_counter()

    time.sleep(_REST)
    answers, begin, end = asyncio.run(together())
    first = np.mean([x for _, x in answers]) - begin
    return Timed(_text(answers[0][0], stream), len(chats) * _TOKENS / (end - begin), first)


def _direct(generator: onnxjit.Generator, messages: list) -> Timed:
    time.sleep(_REST)
    begin = time.perf_counter()
    pieces = iter(generator.chat(messages, max_new_tokens=_TOKENS, stop_tokens=(), scope=object()))
    text, first = next(pieces), time.perf_counter()
    return Timed(text + "".join(pieces), _TOKENS / (time.perf_counter() - begin), first - begin)


def service(threads: int, rounds: int) -> None:
    """A machine's speed drifts by more than the service costs, so each ratio is between runs that
    are next to each other, and one user gets three times the rounds."""
    folder, options = folder_of("smollm2-int4"), onnxjit.SessionOptions()
    options.intra_op_num_threads = threads
    generator = onnxjit.Generator(folder, options, speculate=False)
    _direct(generator, _CHATS[0])
    command = [sys.executable, "-m", "onnxjit", "serve", folder, "--no-speculate"]
    direct, one, many = [], {False: [], True: []}, {False: [], True: []}
    with launched([*command, "--threads", threads, "--port", "{port}"]) as server:
        _served(server.port, _CHATS, True)
        for turn in range(3 * rounds):
            chat, before = _CHATS[turn % len(_CHATS)], bool(turn % 2)
            one[before].append(_served(server.port, [chat], before))
            direct.append(_direct(generator, chat))
            one[not before].append(_served(server.port, [chat], not before))
            if {one[False][-1].text, one[True][-1].text} != {direct[-1].text}:
                raise SystemExit("The service's text differs from that of Generator.")
            if turn % 3 == 0 or not many[not before]:
                together = _served(server.port, _CHATS, not before)
                many[not before].append((together, one[not before][-1]))

    def show(who: str, pairs: list, beside: str, has_first: bool) -> None:
        low, middle, high = np.quantile([a.rate / b.rate for a, b in pairs], [0.25, 0.5, 0.75])
        ratio = f"{middle:.2f} of {beside}", f"{low:.2f} to {high:.2f}"
        first = f"{median(x.first for x, _ in pairs) * 1e3:.0f}" * has_first
        row(who, f"{median(x.rate for x, _ in pairs):.0f}", *(ratio if beside else ("", "")), first)

    title = f"smollm2-int4 behind OpenAI's protocol: chats of {_TOKENS} tokens, without speculation"
    heading(title, "Who asks", "Tokens a second", "Ratio", "Its quartiles", "First text, ms")
    show("Generator, in a process", list(zip(direct, direct, strict=True)), "", True)
    for stream in False, True:
        pairs, how = list(zip(one[stream], direct, strict=True)), ", streamed" * stream
        show(f"One user{how}", pairs, "Generator", stream)
        show(f"{len(_CHATS)} users{how}", many[stream], "one user", stream)


TABLES = {"service": lambda threads, rounds: service(threads, min(rounds, 5))}
