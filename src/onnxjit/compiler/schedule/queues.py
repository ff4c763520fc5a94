"""Spreads tasks over their device's queues: copies on one, and independent branches on the rest."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.schedule.drafts import Draft
from onnxjit.plan import dims
from onnxjit.plan.fences import predecessors
from onnxjit.plan.records import HOST, CopyTask, KernelTask


def assign_queues(drafts: Sequence[Draft], sites: Sequence[DeviceTarget]) -> None:
    if all(site.queues == 1 for site in sites):
        return
    uses = [[(use.home, use.written) for use in draft.present] for draft in drafts]
    ancestors: list[int] = []  # as bits
    tails: dict[tuple[int, int], int] = {}
    load: Counter[tuple[int, int]] = Counter()
    for position, before in enumerate(predecessors(uses)):
        task, own = drafts[position].task, 0
        for earlier in before:
            own |= ancestors[earlier] | 1 << earlier
        ancestors.append(own)
        count = sites[task.device].queues
        if isinstance(task, CopyTask):
            queue = count - 1
        else:
            # Behind a task that it follows anyway, it loses nothing. Otherwise it starts a branch.
            lanes = [(task.device, q) for q in range(max(count - (task.device != HOST), 1))]
            followed = [lane for lane in lanes if lane in tails and own >> tails[lane] & 1]
            lane = (
                max(followed, key=tails.__getitem__)
                if followed
                else min(lanes, key=load.__getitem__)
            )
            load[lane] += 1 + (dims.hint(task.effort) if isinstance(task, KernelTask) else 0)
            tails[lane], queue = position, lane[1]
        drafts[position].task = dataclasses.replace(task, queue=queue)
