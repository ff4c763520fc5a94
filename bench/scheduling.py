"""The tables of speculation, on beside off, and of threads that share a `Generator`."""

import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median

from bench.language import folder_of
from bench.method import heading, row

LETTER = (
    "Dear Ms. Okafor, thank you for your order of twelve oak chairs. We are sorry that the "
    "delivery did not arive on Monday as promised. A storm closed the coast road, and our driver "
    "had to turn back. The chairs are safe in our warehouse, and we can bring them on Thursday "
    "between nine and noon. If that time does not suit you, please call us and we will find "
    "another. To make up for the delay, we have taken ten percent off the price, and you will "
    "recieve a new invoice by the end of the week. Yours sincerely, the workshop."
)
RULES = (
    "The library opens at eight on weekdays and at ten on Saturdays. Members may borrow up to "
    "fifteen books at a time, for three weeks each. A loan can be renewed twice, unless another "
    "member has reserved the book. Maps, newspapers and books printed before 1900 must stay in the "
    "reading room. A lost book is charged at the price of a new copy, and the fee is returned if "
    "the book is found within a year. Children under twelve need the signature of a parent."
)
CODE = """def total_price(items, tax_rate, discount):
    subtotal = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("The quantity must be positive.")
        subtotal += item["price"] * item["quantity"]
    if discount > 0:
        subtotal = subtotal * (1 - discount)
    tax = subtotal * tax_rate
    return round(subtotal + tax, 2)
"""
SETTINGS = """{
  "name": "inventory",
  "port": 8080,
  "database": {"host": "localhost", "user": "reader", "pool_size": 12, "timeout_seconds": 30},
  "logging": {"level": "warning", "file": "inventory.log", "keep_days": 14},
  "features": ["search", "export", "barcodes", "weekly_report"]
}
"""
EDITING = {
    "Correct a letter": f"Correct the spelling mistakes in this letter:\n\n{LETTER}",
    "Quote a text": f"Copy the following text word for word:\n\n{RULES}",
    "Rename a variable": f"Rename subtotal to amount in this code:\n```python\n{CODE}```",
    "Add a docstring": f"Add a docstring to this function:\n```python\n{CODE}```",
    "Change a setting": f"Change the port to 9000 in this file:\n```json\n{SETTINGS}```",
}
FREE = {
    "Explain": "How do tides work?",
    "Tell a story": "Tell a story about a lighthouse keeper and a fox.",
    "Advise": "I want to start running. How should I train in my first month?",
    "Write code": "Write a Python class for a bank account.",
}
TOKENS = 200


def _generator(threads: int, speculate: bool):
    import onnxjit

    options = onnxjit.SessionOptions(intra_op_num_threads=threads, strict=True)
    generator = onnxjit.Generator(folder_of("smollm2-int4"), options, speculate=speculate)
    list(generator.generate([1, 2], max_new_tokens=2, stop_tokens=()))
    return generator


def _prompt(generator, question: str) -> list[int]:
    from onnxjit.generation.generator import model_of

    chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return model_of(generator).tokenizer.encode(chat)


def _rates(generators: list, prompt: list[int], temperature: float) -> tuple[int, list[float]]:
    """The answer's length, and each generator's rate after the first token. They take turns every
    few tokens, so that both meet the same load on the machine."""
    how = {"max_new_tokens": TOKENS, "temperature": temperature, "seed": 0}
    streams = [generator.generate(prompt, **how) for generator in generators]
    texts, seconds = [[next(stream)] for stream in streams], [0.0] * len(streams)
    for _ in range(0, TOKENS, 20):
        for index, stream in enumerate(streams):
            start = time.perf_counter()
            texts[index] += itertools.islice(stream, 20)
            seconds[index] += time.perf_counter() - start
    if texts[0] != texts[1]:
        raise SystemExit("Speculation has changed the tokens.")
    return len(texts[0]), [(len(texts[0]) - 1) / x for x in seconds]


def speculation(threads: int, rounds: int) -> None:
    generators = [_generator(threads, speculate) for speculate in (False, True)]
    heading(
        "Speculation on smollm2-int4, in tokens a second", "Work", "Tokens", "Off", "On", "Gain"
    )
    for kind, questions, temperature in [
        ("Editing and quoting", EDITING, 0),
        ("Free text, greedy", FREE, 0),
        ("Free text, at a temperature of 0.8", FREE, 0.8),
    ]:
        gains = []
        for name, question in questions.items():
            prompt = _prompt(generators[0], question)
            runs = [_rates(generators, prompt, temperature) for _ in range(min(rounds, 5))]
            gains.append(median(on / off for _, (off, on) in runs))
            rates = (round(median(x[side] for _, x in runs)) for side in (0, 1))
            row(name, runs[0][0], *rates, f"{gains[-1]:.2f}")
        row(f"**{kind}**", "", "", "", f"**{geometric_mean(gains):.2f}**")


def _user(generator, turn: int, user: int) -> list[int]:
    prompt = _prompt(generator, f"{turn}.{user}. {[*FREE.values()][user % len(FREE)]}")
    return list(generator.generate(prompt, max_new_tokens=128, stop_tokens=()))


def callers(threads: int, rounds: int) -> None:
    generator, rates = _generator(threads, speculate=False), {1: [], 2: [], 4: [], 8: []}
    for turn in range(min(rounds, 5)):
        for count, found in rates.items():
            user, start = functools.partial(_user, generator, 8 * turn + count), time.perf_counter()
            with ThreadPoolExecutor(count) as pool:
                tokens = sum(map(len, pool.map(user, range(count))))
            found.append(tokens / (time.perf_counter() - start))
    title = "Threads on one Generator of smollm2-int4, without speculation and with their prompts"
    heading(title, "Callers", "Tokens a second together", "Beside one")
    for count, found in rates.items():
        gain = median(b / a for a, b in zip(rates[1], found, strict=True))
        row(count, round(median(found)), f"{gain:.2f}")


TABLES = {"speculation": speculation, "callers": callers}
