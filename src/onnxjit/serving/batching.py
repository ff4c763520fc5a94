"""Runs the feeds of several requests as one, and gives each its own rows or its own error."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import Error, InvalidArgument
from onnxjit.plan.interface import Interface
from onnxjit.plan.records import Array

Feed: TypeAlias = Mapping[str, Array]
Outcome: TypeAlias = list[Any] | Error


def check_can_batch(interface: Interface) -> None:
    for port in (*interface.inputs, *interface.outputs):
        is_tensor = port.type.startswith("tensor")
        if (
            is_tensor
            and port.shape is not None
            and (not port.shape or isinstance(port.shape[0], int))
        ):
            raise InvalidArgument(
                f"Requests cannot be batched, because {port.name!r} has the shape "
                f"{list(port.shape)}. Every input and output needs an open first axis."
            )


def run_all(session: InferenceSession, names: list[str], feeds: Sequence[Feed]) -> list[Outcome]:
    """Runs several feeds. Only those that differ in nothing but their first axis are joined."""
    if len(feeds) == 1:
        return [run_one(session, names, feeds[0])]
    optional = {port.name for port in state_of(session).interface.overridable}
    groups: dict[object, list[int]] = {}
    for position, feed in enumerate(feeds):
        form = frozenset((name, x.dtype, x.shape[1:]) for name, x in feed.items())
        joins = _rows(feed) and not optional & feed.keys()
        groups.setdefault(form if joins else position, []).append(position)
    outcomes: dict[int, Outcome] = {}
    for group in groups.values():
        found = _run_group(session, names, [feeds[position] for position in group])
        outcomes.update(zip(group, found, strict=True))
    return [outcomes[position] for position in range(len(feeds))]


def _rows(feed: Feed) -> int:
    """The number of rows in a feed, or 0 unless all its inputs have the same number."""
    counts = {len(x) if x.ndim else 0 for x in feed.values()}
    return counts.pop() if len(counts) == 1 else 0


def _has_rows(result: Any, count: int) -> bool:
    if isinstance(result, list):  # a classifier's, with a map for each row
        return len(result) == count and isinstance(result[0], dict)
    return isinstance(result, np.ndarray) and result.shape[:1] == (count,)


def _run_group(session: InferenceSession, names: list[str], feeds: list[Feed]) -> list[Outcome]:
    if len(feeds) > 1:
        ends = np.cumsum(list(map(_rows, feeds)))
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        with contextlib.suppress(Error):  # each then runs alone, which shows whose error it is
            results = session.run(names, joined)
            if all(_has_rows(y, ends[-1]) for y in results):
                return [[y[a:b] for y in results] for a, b in itertools.pairwise((0, *ends))]
    return [run_one(session, names, feed) for feed in feeds]


def run_one(session: InferenceSession, names: list[str], feed: Feed) -> Outcome:
    try:
        return session.run(names, feed)
    except Error as error:
        return error
