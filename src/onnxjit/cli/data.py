"""What commands print under `--json`. Times are in seconds, and sizes in bytes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxjit.tools.profile import Profile
    from onnxjit.tools.tuner import Tuner


def plain(x: Any) -> Any:
    """Converts a report for JSON, which has no NaN or infinity, so those become strings."""
    if dataclasses.is_dataclass(x):
        return {field.name: plain(getattr(x, field.name)) for field in dataclasses.fields(x)}
    if isinstance(x, Mapping):
        return {str(key): plain(value) for key, value in x.items()}
    if isinstance(x, np.ndarray | np.generic):
        return plain(x.tolist())
    if isinstance(x, list | tuple):
        return list(map(plain, x))
    is_number = isinstance(x, int) or (isinstance(x, float) and math.isfinite(x))
    return x if is_number or x is None else str(x)


def outputs(values: Mapping[str, Any]) -> dict[str, Any]:
    def describe(x: Any) -> dict[str, Any]:
        if not isinstance(x, np.ndarray):
            return {"type": type(x).__name__}
        return {"type": x.dtype, "shape": x.shape, "first_values": x.flat[:6]}

    return {"outputs": [{"name": name, **describe(x)} for name, x in values.items()]}


def spread(times: Sequence[float]) -> dict[str, Any]:
    median, slow = np.percentile(times, (50, 90))
    return {"fastest": min(times), "median": median, "90th_percentile": slow, "runs": len(times)}


def profile(found: Profile) -> dict[str, Any]:
    tasks = [plain(x.task) | {"seconds": x.seconds, "flops": x.flops} for x in found.timings]
    machine = {"threads": found.threads, "peak_flops": found.peak_flops}
    return {"slowest": found.slowest(), "tasks": tasks, "temporaries": found.temporaries, **machine}


def tuning(tuner: Tuner, folder: Path) -> dict[str, Any]:
    problems = [
        {
            "problem": x.detail,
            "untuned": x.seconds,
            "tuned": x.seconds * x.share,
            "best": x.best,
            "tried": [plain(pick) | {"share": share} for pick, share in x.tried],
        }
        for x in tuner.problems.values()
    ]
    return {"finished": tuner.finished, "folder": folder, "problems": problems}
