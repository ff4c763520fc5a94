"""Counts what a service does, for Prometheus and for Triton's statistics."""

from __future__ import annotations

import functools
import os
import time
from collections import Counter as Tally
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""With this variable set, the figures of all replicas lie in that folder and are added up."""

_SECONDS = tuple(round(x * 10.0**n, 4) for n in range(-3, 2) for x in (1, 2.5, 5))
_REQUESTS = tuple(2**n for n in range(9))


class Stages(NamedTuple):
    """The seconds of a request that had a good answer, under Triton's names."""

    queue: float
    compute_input: float
    compute_infer: float
    compute_output: float


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._families: dict[str, Any] = {}

    def declare(self, model: str, kind: type, name: str, about: str, *by: str, **more: Any) -> Any:
        """A model's part of a metric, or with labels to go `by`, a function from their values to
        that. Each part is looked up once, since that is slow."""
        if name not in self._families:
            more |= {"namespace": "onnxjit", "registry": self._registry}
            self._families[name] = kind(name, about, ["model", *by], **more)
        part = functools.cache(functools.partial(self._families[name].labels, model))
        return part if by else part()

    def _of_all_replicas(self) -> CollectorRegistry:
        if SHARED_FOLDER not in os.environ:
            return self._registry
        MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
        return registry

    def text(self) -> bytes:
        return generate_latest(self._of_all_replicas())

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        """A model's figures in the form of Triton's extension. There is no cache of answers."""
        totals, sizes = Tally[tuple[str, str | None]](), set()
        for family in self._of_all_replicas().collect():
            for sample in (x for x in family.samples if x.labels.get("model") == name):
                key = sample.name.removeprefix("onnxjit_")
                key = sample.labels["stage"] if key == "stage_seconds_total" else key
                key += "_failed" * (sample.labels.get("status", "200") != "200")
                sizes.add(size := sample.labels.get("batch_size"))
                is_time = family.name.endswith("seconds") and not key.endswith("count")
                for part in {None, size}:
                    totals[key, part] += round(sample.value * (1e9 if is_time else 1))

        def duration(count: str, seconds: str, size: str | None = None) -> dict[str, int]:
            return {"count": totals[count, size], "ns": totals[seconds, size]}

        good = functools.partial(duration, "request_seconds_count")
        runs = functools.partial(duration, "batch_seconds_count")
        return {
            "name": name,
            "version": version,
            "last_inference": totals["last_request_timestamp_seconds", None] // 10**6,
            "inference_count": totals["request_seconds_count", None],
            "execution_count": totals["batch_seconds_count", None],
            "inference_stats": {
                "success": good("request_seconds_sum"),
                "fail": duration("requests_total_failed", "failure_seconds_total"),
                **{stage: good(stage) for stage in Stages._fields},
                **{kind: {"count": 0, "ns": 0} for kind in ("cache_hit", "cache_miss")},
            },
            "batch_stats": [
                {
                    "batch_size": int(size),
                    "compute_input": runs("compute_input", size),
                    "compute_infer": runs("batch_seconds_sum", size),
                    "compute_output": runs("compute_output", size),
                }
                for size in sorted(filter(None, sizes), key=int)
            ],
            "response_stats": {},
            "memory_usage": [],
        }


class ModelMetrics:
    def __init__(self, metrics: Metrics, name: str) -> None:
        own, size = functools.partial(metrics.declare, name), "batch_size"
        timed = functools.partial(own, Histogram, buckets=_SECONDS)
        self.held = own(Gauge, "queue_length", "Requests being held", multiprocess_mode="livesum")
        self._requests = own(Counter, "requests", "Requests to infer", "status")
        self._failures = own(Counter, "failure_seconds", "From arrival to an error")
        self._stages = own(Counter, "stage_seconds", "The time of good answers", size, "stage")
        self._sized_runs = own(Summary, "batch_seconds", "The model's time by batch size", size)
        self._batches = own(Histogram, size, "Requests in each batch", buckets=_REQUESTS)
        self._latency = timed("request_seconds", "From arrival to a good answer")
        self._waits = timed("queue_seconds", "A request's time in the queue")
        self._runs = timed("run_seconds", "The model's time for each batch")
        self._last = own(
            Gauge, "last_request_timestamp_seconds", "The last good answer", multiprocess_mode="max"
        )

    def ran(self, batch_size: int, seconds: float) -> None:
        self._batches.observe(batch_size)
        self._runs.observe(seconds)
        self._sized_runs(batch_size).observe(seconds)

    def succeeded(self, seconds: float, batch_size: int, stages: Stages) -> None:
        self._requests(200).inc()
        self._latency.observe(seconds)
        self._waits.observe(stages.queue)
        self._last.set(time.time())
        for stage, part in zip(stages._fields, stages, strict=True):
            self._stages(batch_size, stage).inc(part)

    def failed(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        self._failures.inc(seconds)


class StepMetrics:
    """What a language model has besides."""

    def __init__(self, metrics: Metrics, name: str, common: ModelMetrics) -> None:
        own, self._common = functools.partial(metrics.declare, name), common
        self._tokens = own(Counter, "tokens", "Tokens of prompts and of answers", "kind")
        about = "Sequences that hold a cache, or wait for one"
        self._sequences = own(Gauge, "sequences", about, "state", multiprocess_mode="livesum")

    def stepped(self, steps: list[tuple[int, float]], running: int, waiting: int) -> None:
        for sequences, seconds in steps:
            self._common.ran(sequences, seconds)
        self._sequences("running").set(running)
        self._sequences("waiting").set(waiting)

    def count(self, prompt: int, cached: int, completion: int) -> None:
        for kind, tokens in {"prompt": prompt, "cached": cached, "completion": completion}.items():
            self._tokens(kind).inc(tokens)
