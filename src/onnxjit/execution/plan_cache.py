"""Finds and stores the plans of one model in the cache."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnxjit.devices.cpu import identity
from onnxjit.errors import Error
from onnxjit.execution.custom_ops import Registry
from onnxjit.execution.device_configs import Placement
from onnxjit.execution.notices import report_cache
from onnxjit.execution.settings import Settings
from onnxjit.storage import archive, bundle, digests
from onnxjit.storage.bundle import Bundle, CompiledPlan, ModelSummary, Weight
from onnxjit.storage.cache import PLAN, Cache, Entry, Unusable
from onnxjit.storage.source import Source
from onnxjit.system import host

Plans = Sequence[tuple[CompiledPlan, Sequence[Sequence[Weight]]]]


def recipe_of(placement: Placement, settings: Settings, registered: Registry) -> str:
    """A digest of all that makes plans right or wrong, besides the model and the instruction
    sets."""
    sites = [
        (x.name, x.traits and x.traits.portable(), x.queues, sorted(x.excluded))
        for x in placement.used
    ]
    operators = sorted((key, not x.function, not x.outputs) for key, x in registered.items())
    options = sorted(settings.sizes.items()), sorted(settings.dump_nodes)
    arithmetic = settings.precision, settings.flushes, settings.matrix_unit
    code = digests.of_code()
    return digests.of_text(code, sites, placement.preference, options, arithmetic, operators)


def _processor() -> str:
    return digests.of_text(identity.processor().design, sorted(identity.abilities()))


def _contents(folder: Path) -> list[tuple[str, bytes | None]]:
    """The small files of a folder. Their times would not do, since a copy or an image's layer
    changes those."""
    found: dict[str, bytes | None] = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError), host.open_to_read(folder / name) as file:
                found[name] = file.read(1 << 16)
    return sorted(found.items())


class PlanCache:
    """The cached plans of one model. One file holds them all, and is rewritten for each new one."""

    def __init__(
        self, cache: Cache, source: Source, recipe: str, placement: Placement, settings: Settings
    ) -> None:
        self._cache, self._source, self._model = cache, source, source.digest()
        tuning = _contents(cache.folder.with_name("tuning"))
        self._context = recipe, _processor(), [x.traits for x in placement.used], tuning
        self._note = digests.of_text("locations", self._model)
        self._settings = settings
        self._refusal: Unusable | None = None
        """Why the last search could not use the cache. A store that succeeds has cured it."""
        self.has_stored = False

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """A lock under which one process compiles, while the others wait for its plans."""
        return self._cache.lock(digests.of_text("lock", self._model, self._context))

    def _name(self, locations: Sequence[str]) -> str:
        data = [(location, self._source.digest(location)) for location in locations]
        return digests.of_text(self._model, data, self._context) + PLAN

    def fetch(self) -> Bundle | None:
        try:
            # The list of external files is a guess, which the name of the plans then proves.
            locations = list(map(str, json.loads(self._cache.read_note(self._note) or "[]")))
            with self._cache.open(name := self._name(locations)) as file:
                found = archive.read(file)
        except (OSError, Error, ValueError, TypeError, RecursionError) as error:
            self._refusal = error if isinstance(error, Unusable) else None
            return None
        if found.about.get("name") != name:
            return None
        if self._cache.read_note(name) is None:
            self._cache.write_note(name, b"")
        return bundle.read(found)

    def store(self, summary: ModelSummary, plans: Plans) -> None:
        """Keeps the plans for later starts, or warns that those will compile too."""
        if not summary.portable or digests.code_has_changed():
            return
        try:
            self._write(summary, plans)
        except Unusable as error:
            report_cache(self._settings, self._cache.folder, str(self._refusal or error))
        except (OSError, Error, MemoryError):
            pass  # the cache was cleared, or the model was changed, while this wrote
        self._cache.make_room(0)

    def _write(self, summary: ModelSummary, plans: Plans) -> None:
        weights = {x.memory: x for _, devices in plans for weights in devices for x in weights}
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in weights.values())
        modules = [device.module for built, _ in plans for device in built.plan.devices]
        size += sum(len(x.source) + sum(map(len, x.objects + x.pool)) for x in modules)
        self._cache.make_room(size)
        name = self._name(summary.locations)
        about = {"name": name, "model": str(self._source)}
        with self._cache.create(name) as file:
            bundle.write(writer := archive.Writer(file), summary, plans)
            digest = writer.finish(about | {"code": digests.of_code(), "processor": _processor()})
            length, written = file.tell() - len(digest), os.fstat(file.fileno())
        with self._cache.open(name) as file:
            if os.path.samestat(written, os.fstat(file.fileno())):
                digests.remember(self._cache, file, length, digest)
        self._cache.write_note(name, b"")
        if summary.locations:
            self._cache.write_note(self._note, json.dumps(summary.locations).encode())
        self.has_stored, self._refusal = True, None


class Listed(NamedTuple):
    """A file of plans in the cache."""

    used: float
    size: int
    model: str
    """What the plans were compiled from."""
    unused: str
    """Why no session of this user, release and processor will take them, if none will."""


def listing(cache: Cache) -> list[Listed]:
    """The cache's plans, with the most recently used first."""
    return [Listed(x.used, x.size, *_examined(cache, x)) for x in reversed(cache.plans())]


def _examined(cache: Cache, entry: Entry) -> tuple[str, str]:
    try:
        with cache.open(entry.path.name) as file:
            about = archive.read(file, verify=False).about
    except Unusable as error:
        return "", str(error)
    except (OSError, Error):
        return "", "They are damaged."
    if about.get("code") != digests.of_code():
        return "", "Another release of onnxjit or of Python compiled them."
    if about.get("processor") != _processor():
        return "", "They were compiled on another kind of processor."
    return str(about.get("model", "")), ""
