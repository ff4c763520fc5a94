"""The plans of one model, and the dispatch of each run to a plan whose guards it passes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxjit.devices.base import GroupTooLarge
from onnxjit.devices.cpu import arrays
from onnxjit.errors import Fail
from onnxjit.execution.callbacks import Callbacks
from onnxjit.execution.custom_ops import Registry
from onnxjit.execution.device_configs import DeviceConfig, Placement, cpu_config
from onnxjit.execution.notices import NoticeLog
from onnxjit.execution.plan_cache import Plans
from onnxjit.execution.plan_source import PlanSource, SavedPlans, compile_lock
from onnxjit.execution.settings import Settings
from onnxjit.plan.records import HOST, State
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.resources import ResourcePool, SessionDevice
from onnxjit.runtime.run import Run
from onnxjit.storage import later
from onnxjit.storage.bundle import Bundle, CompiledPlan, Notice
from onnxjit.storage.source import Source
from onnxjit.system import host

if TYPE_CHECKING:
    from onnxjit.compiler.kernels.engine import Chooser

_MOST_VARIANTS = 16

_MOST_STORED = 8
"""Every start opens the file of each stored variant."""


class Variants:
    """Starts with the plan for the likely shapes, and adds a variant when a run fails a guard."""

    def __init__(
        self,
        source: Source,
        configs: Sequence[DeviceConfig],
        settings: Settings,
        registered: Registry,
        choose: Chooser | None = None,
        saved: SavedPlans | None = None,
        cached: bool = True,
    ) -> None:
        """`choose` picks engines in place of the tuning results, and turns the cache off."""
        inner = dataclasses.replace(
            settings, dump_nodes=(), sizes={}, skip_padding=False, waits_for_a_run=False
        )
        open_body = functools.partial(_open_body, configs, inner, registered)
        self.settings, self._callbacks = settings, Callbacks(settings, registered, open_body)
        self.source, self.placement, self._registered = source, Placement.of(configs), registered
        self.plan_source = PlanSource(source, self.placement, settings, registered, choose)
        used = self.placement.used
        self.device_names = [config.device.name for config in used]
        self._devices = [SessionDevice.on(x.backend, x.queues, x.user_stream) for x in used]
        self.pool, self._log = ResourcePool(self._devices), NoticeLog(settings)
        self.latest: Executable | None = None
        """The plan that ran last, or before any run, the one for the likely shapes."""
        self.loaded: dict[Executable, tuple[Notice, ...]] = {}
        """The plans with their notices. It is replaced and never changed, so runs need no lock."""
        self._stored: list[Callable[[], CompiledPlan]] = []
        """The stored plans that no run has needed so far."""
        self._usual: dict[str, int] = {}
        self._warned_of_churn = False
        try:
            if not self._adopt(self.plan_source.open(saved, cached)):
                self._compile_first()
        except MemoryError as error:
            raise Fail("Out of memory while loading the model.") from error
        self.interface = self.summary.interface
        weakref.finalize(self, arrays.release).atexit = False
        self._log.report_caveats(device.backend for device in self._devices)

    def _adopt(self, found: Bundle | None) -> bool:
        """Returns whether there were stored plans that this driver takes."""
        if not found:
            return False
        self.summary, stored = found.summary, list(found.plans)
        try:
            self.latest = (
                self._load(stored.pop(0)(), True) if self.summary.has_general_plan else None
            )
        except GroupTooLarge:
            if self.plan_source.cache:
                self.plan_source.cache.start_over()
            return False
        self._stored = stored
        self._log.report(self.summary.notices)
        return True

    def _compile_first(self) -> None:
        def compile_and_load() -> Executable | None:
            compiler = self.plan_source.compiler_after_reading()
            self.summary, built = compiler.first(compiler.model())
            return built and self._load(built)

        with self.plan_source.progress.shown(), self.plan_source.first_compile() as found:
            if not self._adopt(found):
                self.latest = self.plan_source.fitted(compile_and_load)
                self._log.report(self.summary.notices)
                self._after_compiling()

    def plans(self) -> Plans:
        """Every plan with its weights, for storing."""
        with compile_lock:
            while self._load_stored():
                pass
            return self._loaded_plans()

    def _loaded_plans(self) -> Plans:
        return [(CompiledPlan(x.plan, notices), x.weights) for x, notices in self.loaded.items()]

    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Compiles the plan that a feed needs. For an absent device, a run on the CPU finds it."""
        if all(device.backend.present for device in self._devices):
            self.run(Run(feeds))
            return
        quiet = dataclasses.replace(self.settings, quiet=True, strict=False)
        stand_in = Variants(self.source, [cpu_config()], quiet, self._registered, cached=False)
        general = stand_in.latest
        if stand_in.run(run := Run(feeds))[1] is not general:
            with compile_lock:
                self.latest = self._load(self.plan_source.compiler.variant(run, {}))

    def run_unchecked(
        self, feed: Mapping[str, Any], shared: tuple[State, ...] = ()
    ) -> list[Any] | None:
        """The outputs in order, if the plan that ran last takes the feed just as it is."""
        resources = self.pool.take()
        try:
            return self.latest.run_unchecked(feed, resources, shared) if self.latest else None
        finally:
            self.pool.idle.append(resources)

    def run(self, run: Run) -> tuple[dict[str, Any], Executable]:
        """The outputs, and the plan that gave them."""
        resources = self.pool.take()
        try:
            # A plan may fail late, at a size that depends on data, so the last to serve goes first.
            candidates: tuple[Executable, ...] = (self.latest,) if self.latest else ()
            tried: set[Executable] = set()
            while True:
                for executable in candidates:
                    outputs = executable.run(run, resources)
                    if outputs is not None and self._is_complete(executable):
                        self.latest, self._usual = executable, run.sizes
                        later.start()
                        return outputs, executable
                tried.update(candidates)
                candidates = self._next_candidates(run, tried)
        except MemoryError as error:
            raise Fail("Out of memory. The model can still run on smaller inputs.") from error
        finally:
            self.pool.idle.append(resources)

    def _is_complete(self, executable: Executable) -> bool:
        """A partial plan only runs far enough to show the sizes that the next one needs."""
        return bool(executable.plan.outputs) or not self.summary.interface.outputs

    def _next_candidates(self, run: Run, tried: set[Executable]) -> tuple[Executable, ...]:
        """The loaded plans that are left, or else a stored one, or else a newly compiled one."""

        def untried() -> tuple[Executable, ...]:
            return tuple(x for x in self.loaded if x not in tried)

        if others := untried():
            return others
        with compile_lock:
            if others := untried():  # another thread has compiled meanwhile
                return others
            if stored := self._load_stored():
                return (stored,)
            # A variant holds for all that its witness saw, so only what is new can fail it.
            seen = dict(run.sizes), dict(run.types), sum(map(len, run.rounds.values()))
            if seen in run.witnessed:
                raise Fail("A plan failed the guards that it was compiled for. Please report this.")
            if not run.witnessed:
                self._announce(run)
            run.witnessed.append(seen)
            plans = self.plan_source
            with plans.progress.shown():
                executable = plans.fitted(
                    lambda: self._load(plans.compiler.variant(run, self._usual))
                )
                self._after_compiling(self._is_complete(executable))
            return (executable,)

    def _announce(self, run: Run) -> None:
        """Logs why the run compiles. It is a warning, once, when plans start to be dropped."""
        from onnxjit.execution.recompile_reasons import why_not

        latest = self.latest
        why = why_not(latest.plan, run) if latest else "no plan can be made without a feed"
        self.settings.inform(f"This run compiles, since {why}.")
        if len(self.loaded) == _MOST_VARIANTS and not self._warned_of_churn:
            self._warned_of_churn = True
            self.settings.warn(
                f"This model has needed more than {_MOST_VARIANTS} plans, so runs may keep "
                f"compiling. This one does since {why}."
            )

    def _load_stored(self) -> Executable | None:
        """Loads the next stored plan. The run may not need it, so it must not fail `strict`."""
        while self._stored:
            built = self._stored.pop(0)()
            if not (built.notices and self.settings.strict):
                with contextlib.suppress(GroupTooLarge):
                    return self._load(built, True)
        return None

    def _load(self, built: CompiledPlan, is_stored: bool = False) -> Executable:
        self._log.report(built.notices)
        executable = Executable(built.plan, self._devices, self._callbacks, self.settings.threads)
        if is_stored and (cache := self.plan_source.cache):
            cache.note_loaded(built, executable.weights)
        # The first plan is the most general, so it stays when the oldest of the others goes.
        if self._is_complete(executable):
            kept, new = list(self.loaded.items()), (executable, built.notices)
            self.loaded = dict((*kept[:1], new, *kept[1 : _MOST_VARIANTS - 1]))
        return executable

    def _after_compiling(self, changed: bool = True) -> None:
        self.source.finish_hashing()
        plans = self.plan_source
        if not (changed and plans.cache and len(self.loaded) <= _MOST_STORED):
            return _give_back_memory()
        plans.progress.show("writing the cache")
        tuning = plans.compiler.consulted
        plans.cache.store(self.summary, self._loaded_plans(), tuning, self._share_weights)
        if plans.compiler.kernels:  # after the plans, which other processes may be waiting for
            plans.compiler.kernels.store()
        later.defer(_give_back_memory)

    def _share_weights(self, stored: Mapping[Hashable, memoryview]) -> None:
        """Trades the weights for their pages in the cache's file, as a warm start has them."""
        self._devices[HOST].store.move(stored)
        for executable in self.loaded:
            executable.follow_weights()


def _give_back_memory() -> None:
    """A compile leaves holes in the heap, and has run over 50 MB of LLVM's code."""
    host.trim_heap()
    host.drop_code("libllvmlite")


def _open_body(
    configs: Sequence[DeviceConfig], settings: Settings, registered: Registry, model: bytes
) -> Callable[[dict[str, Any]], Mapping[str, Any]]:
    variants = Variants(Source(model), configs, settings, registered)
    return lambda feeds: variants.run(Run(feeds))[0]
