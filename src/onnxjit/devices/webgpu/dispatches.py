"""Cuts launches into dispatches and submissions, and lays out a block of arguments for each.

A dispatch has at most 65,535 work-groups, and a submission must end before the system's watchdog
takes the GPU to have hung.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.gpu.launches import Launches
from onnxjit.devices.webgpu.adapters import Adapter
from onnxjit.devices.webgpu.shader import HEADER_WORDS, HIDDEN_CONSTANTS
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, KernelTask

_FEWEST_GROUPS = 64
"""A dispatch with fewer work-groups leaves a GPU partly idle, and would end no sooner."""
_MOST_IN_SUBMISSION = 2048


@frozen(eq=False)
class Dispatches:
    steps: Array
    """For each dispatch: its kernel, its work-groups, and the number of its submission."""
    blocks: Array
    kernels: list[int]
    timed_as: Array
    """For each dispatch, which of the `timings` it counts toward."""
    timings: int

    def moved(self, starts: Mapping[int, Mapping[int, int]]) -> Array:
        """The blocks as bytes, where some operands of some kernels start further on."""
        blocks = self.blocks.copy() if starts else self.blocks
        for kernel, own in starts.items():
            rows = self.steps[:, 0] == kernel
            for operand, start in own.items():
                blocks[rows, HEADER_WORDS + operand] += start
        return blocks.view(np.uint8)


class Blocks:
    """Where each kernel's block of arguments gets its words from."""

    def __init__(
        self, launches: Launches, tasks: Sequence[KernelTask], row: base.Row, adapter: Adapter
    ) -> None:
        self._launches, self._adapter = launches, adapter
        self._tasks = np.array([one.task for one in launches.each])
        self._efforts = np.array([row(task.effort) for task in tasks], np.intp)
        spans = [one.words for one in launches.each]
        width = HEADER_WORDS + max(span.stop - span.start for span in spans) + 1
        width += -width % (adapter.limits["minUniformBufferOffsetAlignment"] // 8)
        self._sources = np.full((len(spans), width), -1)
        """The last word is 0, and pads the blocks."""
        for sources, span in zip(self._sources, spans, strict=True):
            sources[HEADER_WORDS:][: span.stop - span.start] = range(span.start, span.stop)

    def bind(self, table: Array, device: str, rounds: int | None = None) -> Dispatches:
        """With `rounds`, the launches are the first three rounds of a loop."""
        words, launched = self._launches.bind(table, device)
        flat = np.fromiter(itertools.chain.from_iterable(launched), np.int64, 3 * len(launched))
        kernels, groups, phases = flat.reshape(-1, 3)[
            : len(launched) // (1 if rounds is None else 3)
        ].T
        tasks, budget = self._tasks[kernels], self._adapter.submission_effort
        effort = table[self._efforts[tasks]] / np.bincount(tasks, groups)[tasks]
        effort = np.maximum(effort, 1)  # of one work-group
        largest = self._adapter.limits["maxComputeWorkgroupsPerDimension"]
        most = np.minimum(np.maximum(budget // effort, _FEWEST_GROUPS), largest).astype(np.int64)
        counts = -(-groups // most)
        owner = np.repeat(np.arange(len(groups)), counts)
        first = (np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]) * most[owner]
        sizes, kernels = np.minimum(groups[owner] - first, most[owner]), kernels[owner]

        each = words[None] if rounds is None else base.rounds_of(words.reshape(3, -1), rounds)
        blocks = np.take(np.pad(each, [(0, 0), (0, 1)]), self._sources[kernels], axis=1)
        blocks[..., 0], blocks[..., 1] = first + (phases[owner] << 32), HIDDEN_CONSTANTS
        costs = np.tile(np.maximum(sizes * effort[owner], budget / _MOST_IN_SUBMISSION), len(each))
        steps = np.tile(kernels, len(each)), np.tile(sizes, len(each)), np.cumsum(costs) // budget
        return Dispatches(
            steps=np.stack(steps, 1).astype(np.int64),
            blocks=blocks.reshape(-1, self._sources.shape[1]),
            kernels=np.unique(kernels).tolist(),
            timed_as=tasks[owner] if rounds is None else np.zeros(len(costs), np.intp),
            timings=self._launches.tasks if rounds is None else 1,
        )
