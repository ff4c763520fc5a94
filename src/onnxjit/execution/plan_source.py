"""Where a model's plans come from: a saved file, the cache, or the compiler."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from onnxjit.devices.base import GroupTooLarge
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.devices.timeline import hold_across_fork
from onnxjit.execution.custom_ops import Registry
from onnxjit.execution.device_configs import Placement
from onnxjit.execution.plan_cache import PlanCache, options_of, recipe_of
from onnxjit.execution.progress import Progress
from onnxjit.execution.settings import Settings
from onnxjit.parallel import Workers
from onnxjit.storage.bundle import Bundle
from onnxjit.storage.cache import Cache
from onnxjit.storage.source import Source

if TYPE_CHECKING:
    from onnxjit.compiler.kernels.engine import Chooser
    from onnxjit.compiler.target import Target
    from onnxjit.execution.compiling import Compiler

_T = TypeVar("_T")

SavedPlans: TypeAlias = Callable[[str, Placement], Bundle | None]
"""Gives a saved file's plans, if they were compiled with this recipe and run on these devices."""

compile_lock = threading.RLock()
"""A compile uses all cores anyway."""

hold_across_fork(compile_lock)


class PlanSource:
    """Finds the stored plans of one model, and compiles those that are missing."""

    def __init__(
        self,
        source: Source,
        placement: Placement,
        settings: Settings,
        registered: Registry,
        choose: Chooser | None,
    ) -> None:
        self._source, self._placement, self._settings = source, placement, settings
        self._registered, self._choose = registered, choose
        self._options = options_of(placement, settings, registered)
        self.cache: PlanCache | None = None
        self.progress = Progress(settings.quiet)

    @property
    def recipe(self) -> str:
        return recipe_of(self._options)

    @functools.cached_property
    def compiler(self) -> Compiler:
        """A start from stored plans never asks for it, and so never imports the compiler."""
        return self.compiler_for(None)

    def compiler_for(self, cpu: Target | None) -> Compiler:
        from onnxjit.execution.compiling import Compiler

        arguments = self._source, self._placement, self._settings, self._registered
        return Compiler(*arguments, self._choose, self.progress.show, cpu)

    def compiler_after_reading(self) -> Compiler:
        """Another thread reads the model while this one imports the compiler."""
        with Workers(Source.read_ahead, min(default_threads(), 2)) as workers:
            workers.add(self._source)
            return self.compiler

    def open(self, saved: SavedPlans | None, cached: bool) -> Bundle | None:
        """The stored plans, if there are any. The cache serves only where a saved file does not."""
        if saved and (found := saved(self.recipe, self._placement)):
            return found
        if cached and not self._choose and (folder := Cache.current()):
            self.cache = PlanCache(
                folder, self._source, self._options, self._placement, self._settings
            )
        return self.cache.fetch() if self.cache else None

    @contextlib.contextmanager
    def first_compile(self) -> Iterator[Bundle | None]:
        """Waits for other threads and processes, and yields any plans that they have stored."""
        with compile_lock, self.cache.lock() if self.cache else contextlib.nullcontext():
            yield self.cache.fetch() if self.cache else None

    def fitted(self, compile_and_load: Callable[[], _T]) -> _T:
        """Compiles again with smaller work-groups until the driver takes them."""
        limits: dict[str, int] = {}
        while True:
            try:
                return compile_and_load()
            except GroupTooLarge as error:
                if not 0 < error.most < limits.get(error.device, error.most + 1):
                    raise
                self._settings.inform(f"{error} The model is compiled again.")
                self.compiler.limit_groups(error.device, error.most)
                limits[error.device] = error.most
