"""The tables for `Generator`, beside onnxruntime-genai and llama.cpp."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np

from bench.method import OURS, SETTLE, heading, row
from bench.models import CACHE, environment
from bench.worker import Worker
from bench.workloads import PROMPT as SMOL_PROMPT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = "genai", "llama.cpp"
EXPERTS = "gpt-oss", "lfm2-moe", "qwen3.5-moe"
STRETCH = 24
"""The tokens that an engine decodes in one turn."""
PROMPT = [token % 32_000 for token in SMOL_PROMPT]
"""It fits the vocabulary of both models."""


def folder_of(name: str) -> Path:
    """`smollm2-int4` or `smollm2-fp32` as the builder writes them by default, or the seeded
    `billion-int4`, or one of `EXPERTS` with that ending."""
    folder, python = CACHE / name, environment("language-env")
    if (architecture := name.removesuffix("-int4")) in EXPERTS:
        if not (folder / "genai_config.json").exists():
            script = Path(__file__).with_name("export_experts.py")
            subprocess.run([python, script, architecture, folder], check=True)
        return folder
    if not (folder / "genai_config.json").exists() and name.startswith("billion"):
        from bench import decoders

        decoders.write(folder, decoders.BILLION, int4=True)
    if not (folder / "genai_config.json").exists():
        from huggingface_hub import hf_hub_download

        files = "config.json generation_config.json tokenizer.json tokenizer_config.json"
        *_, last = (hf_hub_download(SMOL, x) for x in (*files.split(), "model.safetensors"))
        form = ["-i", Path(last).parent, "-o", folder, "-p", name.split("-")[1], "-e", "cpu"]
        builder = [python, "-m", "onnxruntime_genai.models.builder", *form, "-c", folder / "work"]
        subprocess.run(
            [*builder, "--extra_options", "hf_token=false"], check=True, stdout=sys.stderr
        )
    if name.endswith("int4") and not (folder / "model.gguf").exists():
        subprocess.run([python, Path(__file__).with_name("export_gguf.py"), folder], check=True)
    return folder


def worker_for(engine: str) -> Worker:
    python = sys.executable if engine == OURS else environment("language-env")
    return Worker(python=python, module="bench.language_worker")


def _cache_bytes(folder: Path, length: int) -> int:
    sizes = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    return (
        8 * length * sizes["num_hidden_layers"] * sizes["num_key_value_heads"] * sizes["head_size"]
    )


def _streamed_bytes(folder: Path) -> int:
    """The weights that a step reads, if their scales take 16 bits."""
    import onnx

    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    forms = ({x.name: x.i for x in n.attribute} for n in nodes if n.op_type == "MatMulNBits")
    return sum(x["K"] * x["N"] * 18 // 32 for x in forms)


@contextlib.contextmanager
def _started(engines: Sequence[str], folder: Path, threads: int) -> Iterator[dict[str, Worker]]:
    """Each engine has read a prompt and decoded, and ours has started from its cache."""
    prompt = list(range(100, 228))  # genai needs a context as long as gpt-oss's window
    with worker_for(OURS) as worker:
        worker.call("start", OURS, folder, threads, prompt)
        worker.call("tokens", prompt, 2)
    with contextlib.ExitStack() as stack:
        workers = {x: stack.enter_context(worker_for(x)) for x in engines}
        for engine, worker in workers.items():
            worker.call("start", engine, folder, threads, prompt)
            worker.call("tokens", prompt, 2)
        yield workers


def _in_turns(workers: dict[str, Worker], turn: int, *request: object) -> list[float]:
    answers = dict.fromkeys(workers)
    for engine in np.roll(list(workers), turn):
        time.sleep(SETTLE)
        answers[engine] = workers[engine].call(*request)
    return list(answers.values())


class _Rates:
    """Tokens a second after prompts of one length, with a row for each turn of all engines.

    Each prompt is new, so no kept prefix serves it. Long ones are read less often than `rounds`
    times, and the engines then take several turns at decoding after each.
    """

    def __init__(self, length: int, rounds: int, most_tokens: int) -> None:
        self.length, self.readings = length, max(min(most_tokens // length, rounds), 1)
        self._stretches = -(-rounds // self.readings)
        self.prompt, self.decoding = [], []

    def read(self, workers: dict[str, Worker], folder: Path) -> Iterator[None]:
        """Takes one prompt, and yields after each turn at decoding."""
        words = json.loads((folder / "genai_config.json").read_text())["model"]["vocab_size"]
        random = np.random.default_rng([self.length, len(self.prompt)])
        prompt = random.integers(100, min(words, 30_000), self.length).tolist()
        count = 1 + self._stretches * STRETCH
        self.prompt.append(_in_turns(workers, len(self.prompt), "read", prompt, count))
        for _ in range(self._stretches):
            self.decoding.append(_in_turns(workers, len(self.decoding), "decode", STRETCH))
            yield

    @property
    def mean_context(self) -> int:
        return self.length + self._stretches * STRETCH // 2


def _cells(turns: list[list[float]]) -> list[str]:
    """Each engine's median, and then the median ratios of the first to the others."""
    ours, *theirs = each = np.transpose(turns)
    return [*(f"{median(x):.1f}" for x in each), *(f"{median(ours / x):.2f}" for x in theirs)]


def speed(name: str, lengths: Sequence[int], most_tokens: int, threads: int, rounds: int) -> None:
    folder, engines = folder_of(name), (OURS, *PEERS)
    rates = [_Rates(n, rounds, most_tokens) for n in lengths]
    bandwidths, memory = {n: [] for n in lengths}, []
    with _started(engines, folder, threads) as workers, worker_for(OURS) as reader:
        for own in reversed(rates):  # the peak memory is that of the longest text alone
            for _ in range(own.readings):
                for _ in own.read(workers, folder):
                    time.sleep(SETTLE)
                    bandwidths[own.length].append(reader.call("bandwidth", threads))
                memory = memory or [x.call("peak_memory") for x in workers.values()]
    firsts = {x: [] for x in engines}
    for engine in engines * 3:
        with worker_for(engine) as worker:
            firsts[engine].append(worker.call("start", engine, folder, threads, PROMPT))

    slowest, fastest = np.quantile(np.concatenate(list(bandwidths.values())), [0, 1]) / 1e9
    title = f"{name}, in tokens a second. Memory is read at {slowest:.0f} to {fastest:.0f} GB/s."
    heading(title, "Work", *engines, *(f"vs {x}" for x in PEERS), "Of the memory's limit")
    for own in rates:
        size = _streamed_bytes(folder) + _cache_bytes(folder, own.mean_context)
        share = median(np.array(own.decoding)[:, 0] * size / bandwidths[own.length])
        row(f"Decoding after {own.length:,}", *_cells(own.decoding), f"{share:.0%}")
    for own in rates:
        row(f"A prompt of {own.length:,}", *_cells(own.prompt), "")
    row("First token, s", *(f"{median(x):.2f}" for x in firsts.values()), "", "", "")
    need = (folder / "model.onnx.data").stat().st_size + _cache_bytes(folder, lengths[-1])
    row(f"Peak MB; weights and cache are {need / 2**20:.0f}", *map(round, memory), "", "", "")


def experts(threads: int, rounds: int) -> None:
    folders, engines = [folder_of(f"{name}-int4") for name in EXPERTS], (OURS, "genai")
    title = "Seeded mixtures of experts in int4, with two layers, in tokens a second"
    heading(title, "Model", "Work", *engines, "vs genai")
    for name, folder in zip(EXPERTS, folders, strict=True):
        with _started(engines, folder, threads) as workers:
            for own in (_Rates(length, rounds, 8192) for length in (128, 2048)):
                for _ in range(own.readings):
                    list(own.read(workers, folder))
                row(name, f"A prompt of {own.length:,}", *_cells(own.prompt))
                row(name, f"Decoding after {own.length:,}", *_cells(own.decoding))


def _log_probabilities(engine: str, folder: Path, ids: list[int], threads: int) -> np.ndarray:
    ort, tokens = __import__(engine), np.array([ids])
    (options := ort.SessionOptions()).intra_op_num_threads = threads
    session = ort.InferenceSession(folder / "model.onnx", options)
    feed = {x.name: np.zeros((1, 3, 0, 64), np.float32) for x in session.get_inputs()}
    feed |= {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    logits = session.run(["logits"], feed)[0][0]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def accuracy(threads: int, rounds: int) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from tokenizers import Tokenizer

    exact, narrow, answers = folder_of("smollm2-fp32"), folder_of("smollm2-int4"), []
    for engine, model in ((OURS, exact), ("transformers", SMOL)):
        with worker_for(engine) as worker:
            worker.call("start", engine, model, threads, SMOL_PROMPT)
            answers.append(worker.call("tokens", SMOL_PROMPT, 200))
    if answers[0] != answers[1]:
        raise SystemExit("The greedy tokens in float32 differ from those of transformers.")
    tokenizer = Tokenizer.from_file(str(exact / "tokenizer.json")).compile()
    ids = list(
        tokenizer.encode(" ".join(topics["execmodel"].split() + topics["objects"].split())).ids
    )
    reference = _log_probabilities("onnxruntime", exact, ids := ids[:2000], threads)
    ours, theirs = (
        (np.exp(reference) * (reference - _log_probabilities(x, narrow, ids, threads)))
        .sum(1)
        .mean()
        for x in (OURS, "onnxruntime")
    )
    title = f"SmolLM2 in int4: mean KL divergence from float32, on {len(ids):,} tokens of a manual"
    heading(title, "onnxjit", "ONNX Runtime", "Ratio")
    row(f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.3f}")


TABLES = {
    "smollm2": partial(speed, "smollm2-int4", (128, 2048, 6000), 6500),
    "billion": partial(speed, "billion-int4", (128, 2048), 512),
    "experts": experts,
    "divergence": accuracy,
}
"""Each takes the threads and the rounds."""
