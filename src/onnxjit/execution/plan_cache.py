"""Finds and stores the plans of one model in the cache."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

from onnxjit.devices.cpu import identity
from onnxjit.errors import Error
from onnxjit.execution.custom_ops import Registry
from onnxjit.execution.device_configs import Placement
from onnxjit.execution.settings import Settings
from onnxjit.storage import archive, bundle, digests
from onnxjit.storage.bundle import Bundle, CompiledPlan, ModelSummary, Weight
from onnxjit.storage.cache import PLAN, Cache
from onnxjit.storage.source import Source
from onnxjit.system import host

Plans = Sequence[tuple[CompiledPlan, Sequence[Sequence[Weight]]]]


def recipe_of(placement: Placement, settings: Settings, registered: Registry) -> str:
    """A digest of all that makes plans right or wrong, besides the model and the instruction
    sets."""
    sites = [
        (
            x.name,
            traits and traits.portable(),
            x.queues,
            sorted(x.excluded),
        )
        for x in placement.used
        for traits in [x.traits]
    ]
    operators = sorted((key, not x.function, not x.outputs) for key, x in registered.items())
    options = sorted(settings.sizes.items()), sorted(settings.dump_nodes), settings.decoder
    arithmetic = settings.precision, settings.flushes, settings.matrix_unit
    code = digests.of_code()
    return digests.of_text(code, sites, placement.preference, options, arithmetic, operators)


class PlanCache:
    """The cached plans of one model. One file holds them all, and is rewritten for each new one."""

    def __init__(self, cache: Cache, source: Source, recipe: str, placement: Placement) -> None:
        self._cache, self._source, self._model = cache, source, source.digest()
        processor = identity.processor().design, sorted(identity.abilities())
        self._context = recipe, processor, [x.traits for x in placement.used], self._tuning()
        self._note = digests.of_text("locations", self._model)
        self.has_stored = False

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """A lock under which one process compiles, while the others wait for its plans."""
        return self._cache.lock(digests.of_text("lock", self._model, self._context))

    def _tuning(self) -> list[tuple[str, int, int]]:
        with (
            contextlib.suppress(OSError),
            os.scandir(self._cache.folder.with_name("tuning")) as files,
        ):
            return sorted((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files)
        return []

    def _name(self, locations: Sequence[str]) -> str:
        data = [(location, self._source.digest(location)) for location in locations]
        return digests.of_text(self._model, data, self._context) + PLAN

    def fetch(self) -> Bundle | None:
        try:
            # The list of external files is a guess, which the name of the plans then proves.
            locations = list(map(str, json.loads(self._cache.read_note(self._note) or "[]")))
            with self._cache.open(name := self._name(locations)) as file:
                found = archive.read(file)
        except (OSError, Error, ValueError, TypeError, RecursionError):
            return None
        if found.about.get("name") != name:
            return None
        if self._cache.read_note(name) is None:
            self._cache.write_note(name, b"")
        return bundle.read(found)

    def store(self, summary: ModelSummary, plans: Plans) -> None:
        weights = {x.memory: x for _, devices in plans for weights in devices for x in weights}
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in weights.values())
        modules = [device.module for built, _ in plans for device in built.plan.devices]
        size += sum(len(x.source) + len(x.pool) + sum(map(len, x.objects)) for x in modules)
        if not summary.portable or digests.code_has_changed() or not self._cache.make_room(size):
            return
        with contextlib.suppress(OSError, Error, MemoryError):
            name = self._name(summary.locations)
            with self._cache.create(name) as file:
                bundle.write(writer := archive.Writer(file), summary, plans)
                digest = writer.finish({"name": name, "model": str(self._source)})
                length, written = file.tell() - len(digest), os.fstat(file.fileno())
            with self._cache.open(name) as file:
                if os.path.samestat(written, os.fstat(file.fileno())):
                    digests.remember(self._cache, file, length, digest)
            self._cache.write_note(name, b"")
            if summary.locations:
                self._cache.write_note(self._note, json.dumps(summary.locations).encode())
            self.has_stored = True
        self._cache.make_room(0)


def model_of(path: Path) -> str:
    """What a file of the cache was compiled from."""
    try:
        with host.open_to_read(path) as file:
            return str(archive.read(file, verify=False).about.get("model", ""))
    except (OSError, Error):
        return "(damaged)"
