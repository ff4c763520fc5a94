"""Finds and stores the plans of one model in the cache.

A model's plans lie in a series of files, and each store adds one. A file holds only the weights
that those before it lack, and names its predecessor, so it serves with no other.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from onnxjit.devices.cpu import identity
from onnxjit.errors import Error
from onnxjit.execution.custom_ops import Registry
from onnxjit.execution.device_configs import Placement
from onnxjit.execution.notices import report_cache
from onnxjit.execution.settings import Settings
from onnxjit.plan.records import Plan
from onnxjit.storage import archive, bundle, digests, later, tuning_files
from onnxjit.storage.archive import Archive
from onnxjit.storage.bundle import Bundle, CompiledPlan, ModelSummary, Weight
from onnxjit.storage.cache import PLAN, Cache, Unusable
from onnxjit.storage.source import Source

Plans = Sequence[tuple[CompiledPlan, Sequence[Sequence[Weight]]]]

OnStored = Callable[[Mapping[Hashable, memoryview]], None]
"""Is given the place in a mapped file of each weight that was stored, by the weight's memory."""

_SMALL = 1 << 19
"""Smaller plans are written at once. Their runs may take microseconds, and a thread that wrote
beside them would keep each waiting milliseconds for the GIL."""

_waiting: list[str] = []
"""The models, by their samples, whose plans this process has yet to write."""


def options_of(placement: Placement, settings: Settings, registered: Registry) -> str:
    """A digest of the choices that make plans right or wrong."""
    sites = [
        (x.name, x.traits and x.traits.portable(), x.queues, sorted(x.excluded))
        for x in placement.used
    ]
    operators = sorted((key, not x.function, not x.outputs) for key, x in registered.items())
    options = sorted(settings.sizes.items()), sorted(settings.dump_nodes)
    arithmetic = settings.precision, settings.flushes, settings.matrix_unit, settings.skip_padding
    return digests.of_text(sites, placement.preference, options, arithmetic, operators)


def recipe_of(options: str) -> str:
    """A digest of all that decides a plan, besides the model and the instruction sets."""
    return digests.of_text(digests.of_code(), options)


def processor_digest() -> str:
    return digests.of_text(identity.processor().design, sorted(identity.abilities()))


class PlanCache:
    """The cached plans of one model."""

    def __init__(
        self, cache: Cache, source: Source, options: str, placement: Placement, settings: Settings
    ) -> None:
        self._cache, self._source, self._settings = cache, source, settings
        self._options, self._devices = options, [x.traits for x in placement.used]
        self._sample = source.sample()
        self._turn = digests.of_text("turn", self._sample, options)
        """The name of a note that exists while a store is due."""
        self._lock = contextlib.ExitStack()
        self._refusal: Unusable | None = None
        """Why the last search could not use the cache. A store that succeeds has cured it."""
        self._series: list[Mapping[str, Any]] = []
        """What each file that this session has read or written says about itself."""
        self._plans = weakref.WeakSet[Plan]()
        self._numbers = weakref.WeakKeyDictionary[Hashable, int]()
        """The plans that those files hold, and the numbers of their weights."""

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """One process compiles under this lock, while the others wait for its plans. A store
        that begins under it keeps it to the end."""
        self._wait_for_this_process()
        with self._lock:
            self._lock.enter_context(self._cache.lock(f"{self._turn}.lock"))
            yield

    def _wait_for_this_process(self) -> None:
        if self._sample in _waiting:
            later.finish()

    def _key(self, locations: Sequence[str]) -> str:
        data = [(location, self._source.digest(location)) for location in locations]
        context = recipe_of(self._options), processor_digest(), self._devices
        return digests.of_text(self._source.digest(), data, context)

    def _locations_note(self) -> str:
        return digests.of_text("locations", self._source.digest())

    # Reading

    def fetch(self) -> Bundle | None:
        """A model whose sample the cache has never seen is not hashed to find that out."""
        self._wait_for_this_process()
        files: list[Archive] = []
        try:
            if self._cache.read_note(self._sample) is not None:
                # The list of external files is a guess, which the name of the plans then proves.
                noted = json.loads(self._cache.read_note(self._locations_note()) or "[]")
                for file in self._read_series(self._key(list(map(str, noted)))):
                    files.append(file)
        except (OSError, Error, ValueError, TypeError, RecursionError) as error:
            self._refusal = error if isinstance(error, Unusable) else None
        self._series = [file.about for file in files]
        return bundle.read(*files) if files else None

    def _read_series(self, key: str) -> Iterator[Archive]:
        last = None
        for place in itertools.count():
            with self._cache.open(name := _name(key, place)) as file:
                about = (found := archive.read(file)).about
            if (about.get("name"), about.get("after")) != (name, last):
                return
            if not tuning_files.still_hold(about["tuning"]):
                return
            if self._cache.read_note(name) is None:
                self._cache.write_note(name, b"")
            last = about["id"]
            yield found

    def note_loaded(self, built: CompiledPlan, weights: Sequence[Sequence[Weight]]) -> None:
        """Notes that a plan from `fetch` has been loaded, so that no store writes it again."""
        self._plans.add(built.plan)
        memories = (weight.memory for own in weights for weight in own)
        self._numbers.update(zip(memories, built.numbers, strict=True))

    # Writing

    def store(
        self, summary: ModelSummary, plans: Plans, tuning: Mapping[str, str], then: OnStored
    ) -> None:
        """Keeps the plans for later starts, or warns that those will compile too.

        It returns before they are written, unless they are small or the last process to do so
        ended too soon. A driver's memory is also read at once, on the caller's thread.
        """
        if not summary.portable:
            return
        try:
            self._cache.require_room(size := _size(plans))
            was_lost = self._sample not in _waiting and self._cache.has_note(self._turn)
            self._cache.require_note(self._turn, b"")
        except Unusable as error:
            return self._report(error)
        except FileNotFoundError:
            return
        _waiting.append(self._sample)
        job = functools.partial(self._store, summary, plans, dict(tuning), then)
        later.defer(functools.partial(self._finishing, self._lock.pop_all(), job))
        if size < _SMALL or was_lost or any(self._devices):
            later.finish()

    def start_over(self) -> None:
        """Makes the next store replace the files that there are."""
        self._series.clear()
        self._plans.clear()
        self._numbers.clear()

    def _report(self, error: Unusable) -> None:
        cause = self._refusal or self._cache.problem() or error
        report_cache(self._settings, self._cache.folder, str(cause))

    def _finishing(self, lock: contextlib.ExitStack, job: Callable[[], None]) -> None:
        with lock:
            try:
                if self._cache.folder.is_dir() and not digests.code_has_changed():
                    job()
                    self._cache.make_room(0)
            except Unusable as error:
                self._report(error)
            except (OSError, Error, MemoryError):
                pass  # the cache was cleared, or the model was changed, while this wrote
            finally:
                if _waiting.count(self._sample) == 1:
                    self._cache.remove_note(self._turn)
                _waiting.remove(self._sample)

    def _store(
        self, summary: ModelSummary, plans: Plans, tuning: Mapping[str, str], then: OnStored
    ) -> None:
        key = self._key(summary.locations)
        if not all(map(self._is_in_place, self._series)):
            self.start_over()
        plans = [(built, weights) for built, weights in plans if built.plan not in self._plans]
        if self._series and not plans:
            return
        self._cache.make_room(_size(plans, self._numbers))
        last: Mapping[str, Any] = self._series[-1] if self._series else {"id": None, "weights": 0}
        name = _name(key, len(self._series))
        about = {"name": name, "id": os.urandom(8).hex(), "after": last["id"], "tuning": tuning}
        about |= {"model": str(self._source), "code": digests.of_code()}
        with self._cache.create(name) as file:
            writer = archive.Writer(file)
            added = bundle.write(writer, summary, plans, self._numbers, last["weights"])
            about |= {"processor": processor_digest(), "weights": last["weights"] + len(added)}
            digest = writer.finish(about)
            length, written = file.tell() - len(digest), os.fstat(file.fileno())
        self._series.append(about)
        self._plans.update(built.plan for built, _ in plans)
        self._numbers.update(added)
        self._refusal = None
        self._cache.write_note(name, b"")
        self._cache.write_note(self._sample, b"")
        if summary.locations:
            self._cache.write_note(self._locations_note(), json.dumps(summary.locations).encode())
        with self._cache.open(name) as file:
            if os.path.samestat(written, os.fstat(file.fileno())):
                digests.remember(self._cache, file, length, digest)
                if mapped := writer.mapped(file):
                    then({x: bundle.weight(mapped, number) for x, number in added.items()})

    def _is_in_place(self, about: Mapping[str, Any]) -> bool:
        """Whether the file has been neither evicted nor replaced by another process."""
        try:
            with self._cache.open(about["name"]) as file:
                return bool(archive.read(file, verify=False).about.get("id") == about["id"])
        except (OSError, Error):
            return False


def _name(key: str, place: int) -> str:
    return f"{key}.{place}{PLAN}"


def _size(plans: Plans, stored: Mapping[Hashable, int] = {}) -> int:
    weights = {x.memory: x for _, devices in plans for weights in devices for x in weights}
    size = sum(math.prod(x.shape) * x.dtype.itemsize for m, x in weights.items() if m not in stored)
    modules = [device.module for built, _ in plans for device in built.plan.devices]
    return size + sum(
        len(x.source) + sum(map(len, x.objects + x.pool + x.routines)) for x in modules
    )
