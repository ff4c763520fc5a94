"""Repeats a run with new arrays of the same shapes. On a small model, this skips most of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.devices.base import Replay
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, DType

_DENSE = 0x101
"""NumPy's flags for C order and for alignment."""


@frozen()
class Rerun:
    """A shortcut for repeating one run. It is valid until its resources serve any other run."""

    inputs: Sequence[tuple[str, tuple[int, ...], DType]]
    outputs: Sequence[tuple[tuple[int, ...], DType]]
    allocate: Callable[[tuple[int, ...], DType], Array]
    replay: Replay
    """The function that runs the kernels. It takes the inputs and then the outputs."""

    def attempt(self, feed: Mapping[str, Any]) -> list[Array] | None:
        """The outputs, or None if the feed differs in form or fails a check.

        A full run then says why.
        """
        if type(feed) is not dict or len(feed) != len(self.inputs):
            return None
        arrays = []
        for name, shape, dtype in self.inputs:
            x = feed.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
            if x.flags.num & _DENSE != _DENSE:
                return None
            arrays.append(x)
        outputs = [self.allocate(shape, dtype) for shape, dtype in self.outputs]
        return outputs if self.replay(arrays + outputs) else None
