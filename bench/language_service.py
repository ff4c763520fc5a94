"""The table for a language model behind `onnxjit serve`, beside `Generator` in a process."""

import asyncio
import itertools
import json
import sys
import time
from statistics import median

import numpy as np

import onnxjit
from bench.language import folder_of
from bench.method import SETTLE, heading, row
from bench.serving import launched

_TOKENS, _USERS = 256, 8
_TOPICS = "rivers", "bread", "chess", "glaciers", "bees", "sailing", "clocks", "volcanoes"


def _conversations():
    """No two begin alike, so neither side gains more from a kept prefix than the other."""
    for number, topic in enumerate(itertools.cycle(_TOPICS)):
        yield [{"role": "user", "content": f"{number}. Write a long essay about {topic}."}]


async def _ask(port: int, messages: list, stream: bool) -> tuple[bytes, float]:
    """The answer, and when its first text came. It is parsed later, since the client shares the
    model's cores. HTTP/1.0 ends an answer by closing the connection."""
    fields = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True, "stream": stream}
    body = json.dumps({"messages": messages, **fields}).encode()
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


def _served(port: int, conversations: list, stream: bool) -> tuple[list[str], float, float]:
    """The texts, the seconds for all of them, and the mean seconds to a first text."""

    async def together():
        begin = time.perf_counter()
        answers = await asyncio.gather(*(_ask(port, x, stream) for x in conversations))
        return answers, begin, time.perf_counter()

    time.sleep(SETTLE)
    answers, begin, end = asyncio.run(together())
    first = np.mean([x for _, x in answers]) - begin
    return [_text(x, stream) for x, _ in answers], end - begin, first


def _direct(generator: onnxjit.Generator, messages: list) -> tuple[str, float, float]:
    time.sleep(SETTLE)
    begin = time.perf_counter()
    pieces = iter(generator.chat(messages, max_new_tokens=_TOKENS, stop_tokens=()))
    text, first = next(pieces), time.perf_counter()
    return text + "".join(pieces), time.perf_counter() - begin, first - begin


def service(threads: int, rounds: int) -> None:
    folder, conversations = folder_of("smollm2-int4"), _conversations()
    options = onnxjit.SessionOptions(intra_op_num_threads=threads)
    generator = onnxjit.Generator(folder, options, speculate=False)
    _direct(generator, next(conversations))
    command = [sys.executable, "-m", "onnxjit", "serve", folder, "--no-speculate"]
    cases = [(1, False), (1, True), (_USERS, False), (_USERS, True)]
    direct, served = {x: [] for x in cases}, {x: [] for x in cases}
    with launched([*command, "--threads", threads, "--port", "{port}"]) as server:
        _served(server.port, [next(conversations)], True)
        for users, stream in cases * rounds:
            asked = list(itertools.islice(conversations, users))
            texts, *times = _served(server.port, asked, stream)
            text, *own_times = _direct(generator, asked[0])
            if texts[0] != text:
                raise SystemExit("The service's text differs from that of Generator.")
            served[users, stream].append(times)
            direct[users, stream].append(own_times)
    title = f"smollm2-int4 behind OpenAI's protocol: chats of {_TOKENS} tokens, without speculation"
    heading(title, "Who asks", "Tokens a second", "vs Generator", "vs one user", "First text, ms")
    seconds, first = np.median(np.concatenate(list(direct.values())), 0)
    row("Generator, in a process", f"{_TOKENS / seconds:.0f}", "", "", f"{first * 1e3:.0f}")
    for users, stream in cases:
        (seconds, first), own = np.transpose(served[users, stream]), direct[users, stream]
        alone = np.transpose(served[1, stream])[0]
        row(
            ("One user" if users == 1 else f"{users} users") + ", streamed" * stream,
            f"{users * _TOKENS / median(seconds):.0f}",
            f"{median(users * np.transpose(own)[0] / seconds):.3f}",
            f"{median(users * alone / seconds):.2f}" * (users > 1),
            f"{median(first) * 1e3:.0f}" * stream,
        )


TABLES = {"service": lambda threads, rounds: service(threads, min(rounds, 5))}
