"""Compares two ways of running a model, node by node, and finds where results go wrong."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.loading.nodes import reads, sorted_nodes
from onnxjit.errors import Fail
from onnxjit.execution.device_configs import DeviceConfig
from onnxjit.execution.variants import Variants
from onnxjit.runtime.run import Run
from onnxjit.storage.source import Change
from onnxjit.tools.distance import describe_difference, distance, is_half, usual_tolerance
from onnxjit.tools.peer import PEER, require_peer

Values: TypeAlias = Mapping[str, Any]
_Given: TypeAlias = Callable[[str], tuple[str, Any]]
Runner: TypeAlias = Callable[[bytes, Values], Values]


@dataclass(frozen=True)
class Finding:
    node: str
    operator: str
    value: str
    detail: str


@dataclass(frozen=True)
class Difference:
    """Where and how two ways of running a model differ."""

    sides: tuple[str, str]
    compared: int
    tolerance: float
    first: Finding | None
    """The first value that is further apart than the tolerance."""
    jump: Finding | None
    """The node that adds the most to the distance of its inputs."""
    nans: Mapping[str, Finding | None]
    infinities: Mapping[str, Finding | None]
    """The first infinity on each side. `nans` has the first NaN."""
    outputs: Mapping[str, float]
    """The distances of the model's own outputs, with nothing in between kept from fusing."""
    disturbed: Sequence[str]
    """The sides whose own outputs change when every value is an output."""

    @property
    def differs(self) -> bool:
        return bool(self.first) or max(self.outputs.values(), default=0) > self.tolerance


def on_devices(session: InferenceSession, configs: Sequence[DeviceConfig]) -> Runner:
    def run(model: bytes, feeds: Values) -> Values:
        source = state_of(session).variants.source.changed(Change("uncached", lambda _: model))
        settings, registered = state_of(session).settings, state_of(session).registered
        return Variants(source, configs, settings, registered, cached=False).run(Run(feeds))[0]

    return run


def on_peer(folder: Path) -> Runner:
    """A runner on ONNX Runtime. The folder has the model's external data."""
    require_peer()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    peer = importlib.import_module(PEER)
    options = peer.SessionOptions()
    options.graph_optimization_level = peer.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder.absolute())
    )

    def run(model: bytes, feeds: Values) -> Values:
        try:
            theirs = peer.InferenceSession(model, options, ["CPUExecutionProvider"])
            names = [port.name for port in theirs.get_outputs()]
            return dict(zip(names, theirs.run(None, dict(feeds)), strict=True))
        except Exception as error:
            cause = " ".join(str(error).split())[:500]
            raise Fail(f"ONNX Runtime cannot run this: {cause}") from error

    return run


def compare(
    session: InferenceSession, feed: Values, sides: Mapping[str, Runner], tolerance: float | None
) -> Difference:
    """Runs both sides and compares them. The default tolerance depends on the model's types."""
    source, interface = state_of(session).variants.source, state_of(session).variants.interface
    feeds, content = state_of(session).check_feed(feed), source.content()
    model = onnx.ModelProto.FromString(content)
    nodes = sorted_nodes(model.graph, {*interface.weights, *(x.name for x in model.graph.input)})
    values = [(node, name) for node in nodes for name in node.output if name]
    own = {info.name for info in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for _, n in values if n not in own)
    plain = {side: run(content, feeds) for side, run in sides.items()}
    exposed = {side: run(model.SerializeToString(), feeds) for side, run in sides.items()}
    (one, ours), (other, theirs) = exposed.items()
    tolerance = usual_tolerance(theirs.values()) if tolerance is None else tolerance
    loaded = functools.cache(lambda: Model(source))

    def given(name: str) -> tuple[str, Any]:
        """A value that no node computes. Weights are read only when they are asked for."""
        if name in feeds or name not in interface.weights:
            return "the input ", feeds.get(name)
        return "the initializer ", loaded().array(name)

    return Difference(
        sides=(one, other),
        compared=len(values),
        tolerance=tolerance,
        first=_parting(values, ours, theirs, tolerance),
        jump=_largest_jump(values, ours, theirs),
        nans={side: _first(np.isnan, values, x, given) for side, x in exposed.items()},
        infinities={side: _first(np.isinf, values, x, given) for side, x in exposed.items()},
        outputs={name: distance(x, plain[other][name]) for name, x in plain[one].items()},
        disturbed=[
            side
            for side, outputs in plain.items()
            if any(distance(exposed[side][name], x) > tolerance for name, x in outputs.items())
        ],
    )


_Results: TypeAlias = Sequence[tuple[onnx.NodeProto, str]]
"""Each value that a node gives, in the order of running."""


def _parting(results: _Results, ours: Values, theirs: Values, tolerance: float) -> Finding | None:
    for node, name in results:
        if (apart := distance(ours[name], theirs[name])) > tolerance:
            detail = describe_difference(ours[name], theirs[name], apart)
            return Finding(node.name, node.op_type, name, detail)
    return None


def _largest_jump(results: _Results, ours: Values, theirs: Values) -> Finding | None:
    """Integers count as numbers here, so that one step of a quantized value is a small jump."""

    def as_floats(value: Any) -> Any:
        is_integer = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
        return value.astype(np.float64) if is_integer else value

    apart = {name: distance(as_floats(ours[name]), as_floats(theirs[name])) for _, name in results}
    largest, found = 0.0, None
    for node, name in results:
        before, after = max((apart.get(x, 0.0) for x in reads(node)), default=0.0), apart[name]
        if after > before and after - before > largest:
            how = describe_difference(ours[name], theirs[name], after)
            detail = f"from {before:.1e} in its inputs to {how}"
            largest, found = after - before, Finding(node.name, node.op_type, name, detail)
    return found


def _has(test: np.ufunc, value: Any) -> bool:
    if isinstance(value, list):
        return any(_has(test, item) for item in value)
    return isinstance(value, np.ndarray) and value.dtype.kind in "fV" and bool(test(value).any())


def _first(test: np.ufunc, results: _Results, values: Values, given: _Given) -> Finding | None:
    """The first value that passes the test. One that a node computes goes before one that it
    copies from a constant or an input, as the minus infinity of an attention mask is copied."""
    copied = None
    for node, name in results:
        if not _has(test, values[name]):
            continue
        operands = {x: ("", values[x]) if x in values else given(x) for x in reads(node)}
        origins = [f"{kind}{x!r}" for x, (kind, value) in operands.items() if _has(test, value)]
        if node.op_type in ("Constant", "ConstantOfShape"):
            origins = ["its attribute"]
        if not origins:
            detail = "its inputs have none"
            if test is np.isinf and is_half(values[name]):
                detail += f", and its type is {values[name].dtype}"
            return Finding(node.name, node.op_type, name, detail)
        detail = f"it reads one from {origins[0]}"
        copied = copied or Finding(node.name, node.op_type, name, detail)
    return copied
