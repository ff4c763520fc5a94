"""What sampling, penalties and a schema cost beside greedy decoding."""

import time
from statistics import median

import numpy as np

from bench.language import folder_of
from bench.method import heading, row

TOKENS = 32
QUESTION = [{"role": "user", "content": "Invent some people, and tell me about each of them."}]
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer"},
    "story": {"type": "string"},
}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": TOKENS}
_NUCLEUS = {"temperature": 0.8, "top_p": 0.9}
SAMPLING = {
    "Greedy": {},
    "`top_p=0.9` at 0.8": _NUCLEUS,
    "`top_p=0.9` at 3, nearly flat": {"temperature": 3, "top_p": 0.9},
    "`top_k=40, top_p=0.9`": {"top_k": 40, "top_p": 0.9},
    "`min_p=0.05`": {"min_p": 0.05},
}
OTHERS = {
    "Penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "`logprobs=5`": {"logprobs": 5},
    "A schema": {"schema": _PEOPLE},
    "A schema and `top_p`": {"schema": _PEOPLE} | _NUCLEUS,
}


def _rate(generator, options: dict, seed: int) -> float:
    """Tokens a second after the first piece of text."""
    answer = generator.chat(QUESTION, max_new_tokens=TOKENS, stop_tokens=(), seed=seed, **options)
    next(answer)
    first, start = answer.completion_tokens, time.perf_counter()
    list(answer)
    return (answer.completion_tokens - first) / (time.perf_counter() - start)


def _microseconds(size: int, options: dict) -> float:
    from onnxjit.generation.writing.options import Options
    from onnxjit.generation.writing.writer import Request

    logits = 3 * np.random.default_rng(0).standard_normal(size, np.float32)
    writer = Request([0], Options(seed=0, **options), frozenset(), 256).writer()
    start = time.perf_counter()
    while writer.remaining:
        writer.write(logits)
    return (time.perf_counter() - start) / writer.written * 1e6


def sampling(threads: int, rounds: int) -> None:
    import onnxjit

    settings = onnxjit.SessionOptions(intra_op_num_threads=threads, strict=True)
    generator = onnxjit.Generator(folder_of("smollm2-int4"), settings, speculate=False)
    title = f"smollm2-int4, {TOKENS} tokens of a chat without speculation"
    heading(title, "Options", "Tokens a second", "vs greedy")
    for name, options in (SAMPLING | OTHERS).items():
        _rate(generator, options, 0)
        # The memory's speed drifts, so each answer is compared with the greedy ones around it.
        greedy, own = [_rate(generator, {}, 0)], []
        for seed in range(2 * rounds):
            own.append(_rate(generator, options, seed))
            greedy.append(_rate(generator, {}, 0))
        around = np.add(greedy[:-1], greedy[1:]) / 2
        row(name, f"{median(own):.1f}", f"{median(own / around):.2f}")

    sizes = 49_152, 151_936, 262_144
    title = "One pick from normal logits in the processor's cache, in µs, by the vocabulary's size"
    heading(title, "Options", *(f"{size:,}" for size in sizes))
    for name, options in SAMPLING.items():
        row(name, *(f"{_microseconds(size, options):.0f}" for size in sizes))


TABLES = {"sampling": sampling}
