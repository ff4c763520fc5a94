"""One engine with one language model, in a process of its own."""

import functools
import itertools
import json
import statistics
import time
import timeit
from collections.abc import Callable, Iterator

from bench.worker import peak_memory, serve

Generate = Callable[[list[int], int], Iterator[int]]
"""Yields so many greedy tokens after a prompt."""

CONTEXT = 6400
"""It holds the longest prompt, and what is decoded after it."""


def _onnxjit(folder: str, threads: int) -> Generate:
    import onnxjit

    options = onnxjit.SessionOptions(intra_op_num_threads=threads, strict=True)
    generator = onnxjit.Generator(folder, options, speculate=False)
    return lambda ids, count: generator.generate(ids, max_new_tokens=count, stop_tokens=())


def _genai(folder: str, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder}}))
    model = genai.Model(config)

    def generate(ids: list[int], count: int) -> Iterator[int]:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(ids) + count, min_length=len(ids) + count)
        (generator := genai.Generator(model, parameters)).append_tokens(ids)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


def _llama_cpp(folder: str, threads: int) -> Generate:
    """Through its C interface, with its own defaults but for the threads and the context."""
    import llama_cpp as c
    import numpy as np

    c.llama_log_set(silent := c.llama_log_callback(lambda *_: None), None)
    c.llama_backend_init()
    model = c.llama_model_load_from_file(
        f"{folder}/model.gguf".encode(), c.llama_model_default_params()
    )
    parameters = c.llama_context_default_params()
    parameters.n_ctx, parameters.n_threads, parameters.n_threads_batch = CONTEXT, threads, threads
    context = c.llama_init_from_model(model, parameters)
    size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))

    def generate(ids: list[int], count: int, _kept: object = silent) -> Iterator[int]:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        for _ in range(count):
            for first in range(0, len(ids), parameters.n_batch):
                batch = ids[first : first + parameters.n_batch]
                tokens = (c.llama_token * len(batch))(*batch)
                if c.llama_decode(context, c.llama_batch_get_one(tokens, len(batch))):
                    raise SystemExit("llama.cpp failed to decode.")
            ids = [
                int(np.ctypeslib.as_array(c.llama_get_logits_ith(context, -1), (size,)).argmax())
            ]
            yield ids[0]

    return generate


def _transformers(name: str, threads: int) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate(ids: list[int], count: int) -> Iterator[int]:
        how = {"max_new_tokens": count, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
        yield from model.generate(torch.tensor([ids]), **how)[0, len(ids) :].tolist()

    return generate


_ENGINES = {
    "onnxjit": _onnxjit,
    "genai": _genai,
    "llama.cpp": _llama_cpp,
    "transformers": _transformers,
}


class _Engine:
    peak_memory = staticmethod(peak_memory)

    def start(self, engine: str, folder: str, threads: int, prompt: list[int]) -> float:
        """Seconds from import to the first token."""
        start = time.perf_counter()
        self._generate = _ENGINES[engine](folder, threads)
        next(self._generate(prompt, 1))
        return time.perf_counter() - start

    def tokens(self, prompt: list[int], count: int) -> list[int]:
        return list(self._generate(prompt, count))

    def read(self, prompt: list[int], count: int) -> float:
        """The tokens a second of a prompt, up to the first of `count` tokens after it."""
        self._stream = None  # so that the last one's memory is free
        start, self._stream = time.perf_counter(), self._generate(prompt, count)
        next(self._stream)
        return len(prompt) / (time.perf_counter() - start)

    def decode(self, count: int) -> float:
        """The tokens a second of the median among the next steps after that prompt."""
        steps = itertools.islice(self._stream, count)
        times = [time.perf_counter(), *(time.perf_counter() for _ in steps)]
        return 1 / statistics.median(b - a for a, b in itertools.pairwise(times))

    def bandwidth(self, threads: int) -> float:
        """The bytes a second of the best of four plain reads of 1 GB, by NumPy or by a kernel."""
        size, reads = _plain_reads(threads)
        return size / min(timeit.timeit(read, number=1) for read in reads * 2)


@functools.cache
def _plain_reads(threads: int) -> tuple[int, list[Callable[[], object]]]:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    import onnxjit

    g, data = onnxjit.Graph(), np.random.default_rng(0).random((4096, 1 << 16), np.float32)
    g.output(g.ReduceSum(g.input("x", data.shape), [1]), "y")
    session = onnxjit.InferenceSession(g, onnxjit.SessionOptions(intra_op_num_threads=threads))
    parts, pool = np.array_split(data.view(np.int32), threads), ThreadPoolExecutor(threads)
    reads = [lambda: session.run(None, {"x": data}), lambda: list(pool.map(np.max, parts))]
    return data.nbytes, reads


if __name__ == "__main__":
    serve(_Engine())
