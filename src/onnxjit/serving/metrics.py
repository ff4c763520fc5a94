"""Counts what a service does, for Prometheus and for Triton's statistics."""

from __future__ import annotations

import os
from collections import Counter as Tally
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""With this variable set, the figures of all replicas lie in that folder and are added up."""

_SECONDS = tuple(round(x * 10.0**n, 4) for n in range(-3, 2) for x in (1, 2.5, 5))
_REQUESTS = tuple(2**n for n in range(9))


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "onnxjit", "registry": self._registry}
        self.requests = Counter("requests", "Requests to infer", ["model", "status"], **own)
        own["labelnames"] = ["model"]
        self.held = Gauge(
            "queue_length", "Requests that are held", multiprocess_mode="livesum", **own
        )
        self.batches = Histogram("batch_size", "Requests in each batch", buckets=_REQUESTS, **own)
        own["buckets"] = _SECONDS
        self.latency = Histogram("request_seconds", "From arrival to a good answer", **own)
        self.waits = Histogram("queue_seconds", "A request's time in the queue", **own)
        self.runs = Histogram("run_seconds", "The model's time for each batch", **own)

    def _of_all_replicas(self) -> CollectorRegistry:
        if SHARED_FOLDER not in os.environ:
            return self._registry
        MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
        return registry

    def text(self) -> bytes:
        return generate_latest(self._of_all_replicas())

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        """A model's figures in the form of Triton's extension."""
        totals = Tally[str]()
        for family in self._of_all_replicas().collect():
            for sample in (x for x in family.samples if x.labels.get("model") == name):
                is_failure = sample.labels.get("status", "200") != "200"
                key = sample.name.removeprefix("onnxjit_") + "_failed" * is_failure
                totals[key] += round(sample.value * (1e9 if key.endswith("seconds_sum") else 1))

        def duration(kind: str) -> dict[str, int]:
            return {"count": totals[f"{kind}_seconds_count"], "ns": totals[f"{kind}_seconds_sum"]}

        return {
            "name": name,
            "version": version,
            "inference_count": totals["request_seconds_count"],
            "execution_count": totals["batch_size_count"],
            "inference_stats": {
                "success": duration("request"),
                "fail": {"count": totals["requests_total_failed"]},
                "queue": duration("queue"),
                "compute_infer": duration("run"),
            },
        }
