"""The plans of one model. Finds one whose guards a run passes: loaded, stored or newly compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from onnxjit.api.callbacks import Callbacks
from onnxjit.api.custom import Registry
from onnxjit.api.options import Settings
from onnxjit.api.providers import Choice, Placement, cpu_choice
from onnxjit.api.shelf import Plans, Shelf, recipe_of
from onnxjit.devices.base import GroupTooLarge
from onnxjit.devices.cpu import arrays
from onnxjit.devices.cpu.memory import trim_heap
from onnxjit.errors import Fail, printable
from onnxjit.plan.bundle import Built, Bundle, Notice
from onnxjit.plan.cache import Cache
from onnxjit.plan.source import Source
from onnxjit.runtime.executable import Executable, Run
from onnxjit.runtime.queues import Resources, Station

if TYPE_CHECKING:
    from onnxjit.api.compiling import Compiler
    from onnxjit.compiler.kernels.engine import Chooser

_T = TypeVar("_T")

_MOST_VARIANTS = 16

_MOST_STORED = 8
"""Each one more writes the model's file in the cache again."""

compiling = threading.RLock()
"""LLVM compiles one thing at a time anyway. A fork waits for it, so a child finds it whole."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )


class Variants:
    def __init__(
        self,
        source: Source,
        choices: Sequence[Choice],
        settings: Settings,
        registered: Registry,
        choose: Chooser | None = None,
        saved: Callable[[str, Placement], Bundle | None] | None = None,
        cached: bool = True,
    ) -> None:
        """With `choose`, the cache is left out. `saved` gives the plans for a recipe, if any."""
        inner = dataclasses.replace(settings, dump_nodes=(), sizes={})
        open_body = functools.partial(_open_body, choices, inner, registered)
        self.settings, self._callbacks = settings, Callbacks(settings, registered, open_body)
        self.source, self.placement = source, Placement.of(choices)
        self._registered, self._choose = registered, choose
        self._compiler: Compiler | None = None
        used = self.placement.used
        self.devices = [choice.device.name for choice in used]
        self._stations = [Station.on(choice.device._backend, choice.queues) for choice in used]
        self.latest: Executable | None = None
        """The plan that ran last, or before any run, the one for the likely shapes."""
        self._executables: tuple[Executable, ...] = ()
        self._notices: dict[Executable, tuple[Notice, ...]] = {}
        self._stored: list[Callable[[], Built]] = []
        """Plans that no run has needed so far."""
        self._idle: list[Resources] = []
        self._usual: dict[str, int] = {}
        self._warned_of_churn = False
        self._reported: set[tuple[str, str]] = set()
        try:
            found = saved(self.recipe(), self.placement) if saved else None
            cache = Cache.current() if cached and not (choose or found) else None
            self._shelf = Shelf(cache, source, self.recipe(), self.placement) if cache else None
            self._start(found or (self._shelf.fetch() if self._shelf else None))
        except MemoryError as error:
            raise Fail("Out of memory while loading the model.") from error
        self.interface = self.outline.interface
        weakref.finalize(self, arrays.release).atexit = False
        for backend in (station.backend for station in self._stations):
            if backend.caveat and not settings.quiet:
                caveat, backend.caveat = backend.caveat, ""
                settings.warn(caveat)

    def _adopt(self, found: Bundle | None) -> bool:
        """Returns whether there were stored plans that this driver takes."""
        if not found:
            return False
        self.outline, stored = found.outline, list(found.plans)
        try:
            self.latest = self._load(stored.pop(0)()) if self.outline.has_general_plan else None
        except GroupTooLarge:
            return False
        self._stored = stored
        self._report(self.outline.notices)
        return True

    def _start(self, found: Bundle | None) -> None:
        if self._adopt(found):
            return
        with compiling, self._shelf.turn() if self._shelf else contextlib.nullcontext():
            if self._shelf and self._adopt(self._shelf.fetch()):  # another process was first
                return
            self.latest = self._fitted(self._first)
            self._report(self.outline.notices)
            self._tidy()

    def _first(self) -> Executable | None:
        self.outline, built = self.compiler.first(self.compiler.model())
        return built and self._load(built)

    def _fitted(self, compile_and_load: Callable[[], _T]) -> _T:
        """Compiles again with smaller work-groups until the driver takes them."""
        limits: dict[str, int] = {}
        while True:
            try:
                return compile_and_load()
            except GroupTooLarge as error:
                if not 0 < error.most < limits.get(error.device, error.most + 1):
                    raise
                self.settings.inform(f"{error} The model is compiled again.")
                self.compiler.limit_groups(error.device, error.most)
                limits[error.device] = error.most

    @property
    def has_stored(self) -> bool:
        return bool(self._shelf and self._shelf.has_stored)

    def recipe(self) -> str:
        return recipe_of(self.placement, self.settings, self._registered)

    @property
    def compiler(self) -> Compiler:
        from onnxjit.api.compiling import Compiler

        self._compiler = self._compiler or Compiler(
            self.source, self.placement, self.settings, self._registered, self._choose
        )
        return self._compiler

    def plans(self) -> Plans:
        with compiling:
            while self._load_stored():
                pass
            return [(Built(x.plan, self._notices[x]), x.weights()) for x in self._executables]

    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Makes the plan that a feed needs. For an absent device, the CPU finds out which."""
        if all(station.backend.present for station in self._stations):
            self.run(Run(feeds))
            return
        quiet = dataclasses.replace(self.settings, quiet=True, strict=False)
        stand_in = Variants(self.source, [cpu_choice()], quiet, self._registered, cached=False)
        general = stand_in.latest
        if stand_in.run(run := Run(feeds))[1] is not general:
            with compiling:
                self.latest = self._load(self.compiler.variant(run, {}))

    def rerun(self, feed: Mapping[str, Any]) -> list[Any] | None:
        """The outputs in order, if the unchecked feed has the very form of the one before."""
        try:
            resources = self._idle.pop()
        except IndexError:
            return None
        try:
            return resources.rerun.attempt(feed) if resources.rerun else None
        finally:
            self._idle.append(resources)

    def run(self, run: Run) -> tuple[dict[str, Any], Executable]:
        """The outputs, and the plan that gave them."""
        try:
            resources = self._idle.pop()
        except IndexError:
            resources = Resources(self._stations)
        try:
            # A plan may fail late, at a size that depends on data, so the last to serve goes first.
            candidates: tuple[Executable, ...] = (self.latest,) if self.latest else ()
            tried: set[Executable] = set()
            while True:
                for executable in candidates:
                    outputs = executable.run(run, resources)
                    if outputs is not None and self._is_whole(executable):
                        self.latest, self._usual = executable, run.sizes
                        return outputs, executable
                tried.update(candidates)
                candidates = self._more(run, tried)
        except MemoryError as error:
            raise Fail("Out of memory. The model can still run on smaller inputs.") from error
        finally:
            self._idle.append(resources)

    def _is_whole(self, executable: Executable) -> bool:
        """A partial plan only runs far enough to show the sizes that the next one needs."""
        return bool(executable.plan.outputs) or not self.outline.interface.outputs

    def _more(self, run: Run, tried: set[Executable]) -> tuple[Executable, ...]:
        def untried() -> tuple[Executable, ...]:
            return tuple(e for e in self._executables if e not in tried)

        if others := untried():
            return others
        with compiling:
            if others := untried():  # another thread has compiled meanwhile
                return others
            if stored := self._load_stored():
                return (stored,)
            # A variant holds for all that its witness saw, so only what is new can fail it.
            if (seen := (dict(run.sizes), dict(run.types))) in run.witnessed:
                raise Fail("A plan failed the guards that it was compiled for. Please report this.")
            if not run.witnessed:
                self._announce(run)
            run.witnessed.append(seen)
            executable = self._fitted(lambda: self._load(self.compiler.variant(run, self._usual)))
            self._tidy(self._is_whole(executable))
            return (executable,)

    def _announce(self, run: Run) -> None:
        """Logs why the run compiles. It is a warning, once, when plans start to be dropped."""
        from onnxjit.api.misses import why_not

        why = (
            why_not(self.latest.plan, run) if self.latest else "no plan can be made without a feed"
        )
        self.settings.inform(f"This run compiles, since {why}.")
        if len(self._executables) == _MOST_VARIANTS and not self._warned_of_churn:
            self._warned_of_churn = True
            self.settings.warn(
                f"This model has needed more than {_MOST_VARIANTS} plans, so runs may keep "
                f"compiling. This one does since {why}."
            )

    def _load_stored(self) -> Executable | None:
        """The run may not need this one, so it must not fail `strict` for it."""
        while self._stored:
            built = self._stored.pop(0)()
            if not (built.notices and self.settings.strict):
                with contextlib.suppress(GroupTooLarge):
                    return self._load(built)
        return None

    def _load(self, built: Built) -> Executable:
        self._report(built.notices)
        executable = Executable(built.plan, self._stations, self._callbacks, self.settings.threads)
        # The first plan is the most general, so it stays when the oldest of the others goes.
        if self._is_whole(executable):
            kept = self._executables
            self._executables = (*kept[:1], executable, *kept[1 : _MOST_VARIANTS - 1])
            notices = self._notices | {executable: built.notices}
            self._notices = {one: notices[one] for one in self._executables}
        return executable

    def _tidy(self, changed: bool = True) -> None:
        """After compiling."""
        trim_heap()
        if changed and self._shelf and len(self._executables) <= _MOST_STORED:
            self._shelf.store(self.outline, self.plans())

    def _report(self, notices: Iterable[Notice]) -> None:
        """Once for each operator."""
        new: dict[tuple[str, str], dict[str, str]] = {}
        for problem, consequence, operator, node, reason in notices:
            if (problem, operator) in self._reported:
                continue
            if not operator:  # the problem names its nodes itself
                self.settings.fall_back(problem, consequence)
                self._reported.add((problem, operator))
            else:
                text = f"{printable(operator)} (node {node!r}: {reason})"
                new.setdefault((problem, consequence), {}).setdefault(operator, text)
        for (problem, consequence), texts in new.items():
            self.settings.fall_back(f"{problem}: {', '.join(texts.values())}.", consequence)
            self._reported.update((problem, operator) for operator in texts)


def _open_body(
    choices: Sequence[Choice], settings: Settings, registered: Registry, model: bytes
) -> Callable[[dict[str, Any]], Mapping[str, Any]]:
    variants = Variants(Source(model), choices, settings, registered)
    return lambda feeds: variants.run(Run(feeds))[0]
