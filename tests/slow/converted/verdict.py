"""Judges onnxjit's outputs on a converted model by ONNX Runtime's."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.method import ACCURACY_BAR, QUANTIZED_BAR
from converted.conversions import Feed
from converted.engines import Outputs, run_onnxjit, run_onnxruntime, without_rounding
from converted.layers import Layers, compare_layers
from onnxjit.tools.distance import distance

SAME = 1e-5
"""Outputs this close differ by the order of their sums, whatever their distance from the source."""

RUINED = 0.5
"""Beyond this distance from the source, a bar of 1.3 times as much would let nearly anything by."""

MOST_DIFFERING = 0.02
"""The share of quantized values that may be a step apart. Another way of rounding moves half."""

MOST_WIDE_STEPS = 3
"""A step of 16 bits is as small as float32's errors in a long sum. ONNX Runtime's softmax over
18,710 classes is itself two such steps from the exact result."""


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    RUINED = "ruined"
    """Both engines run it, but ONNX Runtime's result is too far from the source to judge by."""
    ORT_FAILS = "ORT fails"
    DOES_NOT_APPLY = "does not apply"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    figure: str = ""
    """The distance from ONNX Runtime, or our error over its error, for a table."""
    detail: str = ""


def check(
    path: Path,
    feeds: Sequence[Feed],
    theirs: Outputs,
    source: Outputs | None,
    providers: Sequence | None,
) -> Verdict:
    """Runs the model whole, and then layer by layer if quantization has let the engines part.

    A device that computes n-bit products in float32 is held to ONNX Runtime's float32 result.
    """
    if exact := without_rounding(path, providers):
        theirs = run_onnxruntime(exact, feeds)
    ours = run_onnxjit(path, feeds, providers)
    whole = judge(ours, theirs, source)
    if whole.outcome is Outcome.FAILED or max(_distances(ours, theirs).values()) <= SAME:
        return whole
    if (layers := compare_layers(path, feeds[0], providers)) is None:
        return whole
    parts = judge_layers(layers)
    figure = parts.figure if whole.outcome is Outcome.RUINED else whole.figure
    return Verdict(parts.outcome, figure, f"{whole.detail}. Layer by layer, {parts.detail}")


def judge(ours: Outputs, theirs: Outputs, source: Outputs | None) -> Verdict:
    """The worst output counts. With the float32 source's outputs, both are held to those."""
    if (got := _types(ours)) != (wanted := _types(theirs)):
        return Verdict(Outcome.FAILED, detail=f"The outputs are {got}, and {wanted} on ORT")
    apart = _distances(ours, theirs)
    worst = max(apart, key=apart.get)
    if source is None or apart[worst] <= SAME or apart[worst] == float("inf"):
        outcome = Outcome.PASSED if apart[worst] <= ACCURACY_BAR else Outcome.FAILED
        return Verdict(outcome, f"{apart[worst]:.0e}", f"{worst} is {apart[worst]:.1e} from ORT's")
    errors = {
        name: (distance(ours[name], source[name]), distance(theirs[name], source[name]))
        for name in theirs
        if apart[name] > SAME
    }
    ratios = {name: a / max(b, SAME) for name, (a, b) in errors.items() if b <= RUINED}
    if (ratio := max(ratios.values(), default=0)) > QUANTIZED_BAR:
        outcome, worst = Outcome.FAILED, max(ratios, key=ratios.get)
    elif len(ratios) < len(errors):
        outcome, worst = Outcome.RUINED, max(errors, key=lambda name: errors[name][1])
    else:
        outcome, worst = Outcome.PASSED, max(ratios, key=ratios.get)
    detail = "{} is {:.1e} from the source, and {:.1e} on ORT".format(worst, *errors[worst])
    return Verdict(outcome, "" if outcome is Outcome.RUINED else f"{ratio:.2f}×", detail)


def judge_layers(layers: Layers) -> Verdict:
    def excess(name: str) -> int:
        return layers.steps[name] - (MOST_WIDE_STEPS if name in layers.wide else 1)

    ends, worst = judge(layers.ours, layers.theirs, None), max(layers.steps, key=excess)
    is_close = excess(worst) <= 0 and layers.share <= MOST_DIFFERING
    return Verdict(
        ends.outcome if is_close else Outcome.FAILED,
        "layers",
        f"{layers.share:.3%} of the quantized values differ, by at most {layers.steps[worst]} in "
        f"{worst}, and {ends.detail}",
    )


def _types(outputs: Outputs) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape[1:])}" for name, x in outputs.items()}


def _distances(ours: Outputs, theirs: Outputs) -> dict[str, float]:
    return {name: distance(ours[name], expected) for name, expected in theirs.items()}
