"""Hands the feeds on a command line to those of several models that they fit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from onnxjit.api.feeds import FeedChecker
from onnxjit.cli.feeds.inputs import Feed
from onnxjit.cli.feeds.sizes import read_dims, read_shape
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Interface


class SeveralFeeds:
    """Each file is one feed. The shapes are another, until a name comes again."""

    def __init__(self, files: Sequence[str], shapes: Sequence[str], dims: Sequence[str]) -> None:
        self._files, self._shapes, self._dims = files, shapes, dims
        self._unused = dict.fromkeys((*files, *shapes, *dims), "")
        """The options that no model has taken so far, each with the last objection."""

    def offer(self, interface: Interface, take: Callable[[Feed], object]) -> None:
        """`take` raises `InvalidArgument` for a feed that is not for this model."""
        dims, groups = list[str](), [dict[str, str]()]
        for entry in self._dims:
            with self._objecting([entry]):
                read_dims([entry], (*interface.inputs, *interface.overridable))
                dims.append(entry)
        for entry in self._shapes:
            with self._objecting([entry]):
                name, _ = read_shape(entry, [port.name for port in interface.inputs])
                FeedChecker(interface).check_name(name)
                groups += [{}] * (name in groups[-1])
                groups[-1][name] = entry
        wanted = [([file], list[str]()) for file in self._files]
        wanted += (([], list(x.values())) for x in groups if x or (dims and not self._files))
        for files, shapes in wanted:
            with self._objecting(entries := [*files, *shapes, *dims]):
                take(Feed(interface, files, shapes, dims))
                self._unused = {x: why for x, why in self._unused.items() if x not in entries}

    @contextlib.contextmanager
    def _objecting(self, entries: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except InvalidArgument as error:
            self._unused |= {entry: str(error) for entry in entries if entry in self._unused}

    def require_used(self) -> None:
        for entry, objection in self._unused.items():
            raise InvalidArgument(f"No model takes {entry!r}. {objection}")
