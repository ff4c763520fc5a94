"""Finds the first node at which two ways of running a model part, and the first with a NaN."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from onnxjit.api.distance import distance
from onnxjit.api.providers import Choice
from onnxjit.api.session import InferenceSession
from onnxjit.api.variants import Variants
from onnxjit.compiler.frontend.model import reads, sorted_nodes
from onnxjit.errors import Fail, Unavailable, printable
from onnxjit.plan.source import Altered
from onnxjit.runtime.executable import Run

PEER = "onnxruntime"

Runner: TypeAlias = Callable[[bytes, Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Finding:
    node: str
    operator: str
    value: str
    detail: str


@dataclass(frozen=True)
class Difference:
    sides: tuple[str, str]
    compared: int
    first: Finding | None
    nans: Mapping[str, Finding | None]
    """For each side."""
    outputs: Mapping[str, float]
    """The distances of the model's own outputs, with nothing in between kept from fusing."""


def on_devices(session: InferenceSession, choices: Sequence[Choice]) -> Runner:
    def run(model: bytes, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        source = Altered(session._variants.source, model)
        settings, registered = session._settings, session._registered
        return Variants(source, choices, settings, registered, cached=False).run(Run(feeds))[0]

    return run


def has_peer() -> bool:
    found = importlib.util.find_spec(PEER)
    return bool(found and not Path(found.origin or "").is_relative_to(Path(__file__).parents[1]))


def on_peer(session: InferenceSession) -> Runner:
    if not has_peer():
        raise Unavailable("ONNX Runtime is not installed: pip install onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    peer = importlib.import_module(PEER)
    options = peer.SessionOptions()
    options.graph_optimization_level = peer.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if session._model_path:
        folder = str(Path(session._model_path).absolute().parent)
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )

    def run(model: bytes, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            theirs = peer.InferenceSession(model, options, ["CPUExecutionProvider"])
            names = [port.name for port in theirs.get_outputs()]
            return dict(zip(names, theirs.run(None, dict(feeds)), strict=True))
        except Exception as error:
            raise Fail(f"ONNX Runtime cannot run this: {printable(str(error))[:500]}") from error

    return run


def _has_nan(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_nan, value))
    return (
        isinstance(value, np.ndarray) and value.dtype.kind in "fV" and bool(np.isnan(value).any())
    )


def compare(
    session: InferenceSession,
    feed: Mapping[str, Any],
    sides: Mapping[str, Runner],
    tolerance: float,
) -> Difference:
    feeds, content = session._check_feed(feed), session._variants.source.content()
    model, interface = onnx.ModelProto.FromString(content), session._variants.interface
    nodes = sorted_nodes(model.graph, {*interface.weights, *(x.name for x in model.graph.input)})
    values = [(node, name) for node in nodes for name in node.output if name]
    own = {info.name for info in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for _, n in values if n not in own)
    ours, theirs = (run(content, feeds) for run in sides.values())
    outputs = {name: distance(ours[name], theirs[name]) for name in ours}
    ours, theirs = (run(model.SerializeToString(), feeds) for run in sides.values())

    def parting(node: onnx.NodeProto, name: str) -> Finding | None:
        if (apart := distance(ours[name], theirs[name])) <= tolerance:
            return None
        return Finding(node.name, node.op_type, name, _how(ours[name], theirs[name], apart))

    def first_nan(found: Mapping[str, Any]) -> Finding | None:
        for node, name in values:
            if _has_nan(found[name]):
                fed = [x for x in reads(node) if _has_nan(feeds.get(x))]
                why = f"it reads one from the input {fed[0]!r}" if fed else "its inputs have none"
                return Finding(node.name, node.op_type, name, why)
        return None

    (one, other), first = sides, next(filter(None, (parting(*pair) for pair in values)), None)
    nans = {one: first_nan(ours), other: first_nan(theirs)}
    return Difference((one, other), len(values), first, nans, outputs)


def _how(got: Any, expected: Any, apart: float) -> str:
    if np.isfinite(apart):
        return f"a relative L2 distance of {apart:.1e}"
    if not isinstance(got, np.ndarray) or not isinstance(expected, np.ndarray):
        return "other contents"
    if got.shape != expected.shape:
        return f"shape {list(got.shape)} against {list(expected.shape)}"
    differs = (got != expected) & ((got == got) | (expected == expected))
    if (
        got.dtype.kind in "fV"
        and (odd := differs & ~(np.isfinite(got) & np.isfinite(expected))).any()
    ):
        differs = odd
    place = tuple(np.argwhere(differs)[0].tolist())
    return f"{got[place]} against {expected[place]} at {list(place)}"
