"""Reads Windows' list of cores, which it splits into groups of up to 64 logical processors."""

from __future__ import annotations

import struct
from typing import NamedTuple


class Affinity(NamedTuple):
    group: int
    mask: int
    """The group's logical processors, as bits."""


def fast_cores(records: bytes, own: int, allowed: int | None) -> list[Affinity]:
    """The usable cores of the fastest class, with those of the process's `own` group first.

    `records` come from `GetLogicalProcessorInformationEx`. A process that was given an affinity
    has only the `allowed` processors of its own group.
    """
    classes: dict[int, list[Affinity]] = {}
    at = 0
    while at < len(records):
        length, performance, mask, group = struct.unpack_from("<4xIxB22xQH", records, at)
        if allowed is None or (group == own and mask & allowed):
            classes.setdefault(performance, []).append(Affinity(group, mask))
        at += length
    return sorted(classes[max(classes)] if classes else (), key=lambda core: core.group != own)


def group_for(cores: list[Affinity], thread: int) -> Affinity | None:
    """Where a thread of that number belongs, if not in the first core's group."""
    if not cores or (group := cores[thread % len(cores)].group) == cores[0].group:
        return None
    return Affinity(group, sum(core.mask for core in cores if core.group == group))
