"""Compiles the plans of one session. A start from stored plans never imports this."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx

from onnxjit.compiler import target
from onnxjit.compiler.driver import CompileOptions, compile_model
from onnxjit.compiler.families.cpu import CpuFamily
from onnxjit.compiler.family import DeviceTarget, Family
from onnxjit.compiler.faults import Fallbacks, is_bug
from onnxjit.compiler.formats import FORMATS
from onnxjit.compiler.frontend.calls import Custom, Extensions
from onnxjit.compiler.frontend.decoders.kv_caches import states_of
from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.loading.nodes import all_nodes, subgraphs
from onnxjit.compiler.frontend.loading.outputs import inferred_interface
from onnxjit.compiler.frontend.lower import OnHosted, Witness, has_lowering
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.frontend.schema import attributes_of
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.compiler.kernels.engine import Chooser
from onnxjit.devices.base import Traits
from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.execution import custom_ops, tuning_results
from onnxjit.execution.device_configs import CPU_PROVIDER, DeviceConfig, Placement
from onnxjit.execution.settings import Settings
from onnxjit.plan.interface import key_of
from onnxjit.plan.records import ControlFlowTask, FallbackTask
from onnxjit.runtime.run import Run
from onnxjit.storage.bundle import CompiledPlan, ModelSummary, Notice
from onnxjit.storage.cache import Cache
from onnxjit.storage.kernels import KernelCache
from onnxjit.storage.source import Source

_KEPT_MODEL_BYTES = 8 << 20
"""A larger model is read again for a variant, so that its weights are in memory only once."""

_HOSTED = (
    "These operators cannot be compiled",
    "They run as host tasks, in Python, which is slow. explain() lists them.",
)
_REFUSED = (
    "No listed provider takes these operators",
    f"They run on the CPU. To choose that, list {CPU_PROVIDER!r} last.",
)
_PLAINER = "compiled in a plainer and slower way. Please report this, with the model."


class Compiler:
    """Compiles a model's general plan and its variants, for one session's devices."""

    consulted: Mapping[str, str] = {}
    """The tuning results that its plans depend on."""

    def __init__(
        self,
        source: Source,
        placement: Placement,
        settings: Settings,
        registered: custom_ops.Registry,
        choose: Chooser | None,
        show: Callable[[str], None] = lambda _: None,
        cpu: target.Target | None = None,
    ) -> None:
        """`cpu` is the processor to compile for, if not this one."""
        _check_exclusions(placement.used, registered)
        self._source, self._sizes = source, settings.sizes
        self._waits_for_a_run = settings.waits_for_a_run
        operators = {
            key_of(*key): Custom(
                not one.function, one.outputs and functools.partial(_apply, one.outputs)
            )
            for key, one in registered.items()
        }
        if not choose:
            choose = tuning = tuning_results.StoredTuning(settings.warn)
            self.consulted = tuning.consulted
        self.kernels = KernelCache(cache) if (cache := Cache.current()) else None
        self.setup = CompileOptions(
            [_site(config, settings, self.kernels, cpu) for config in placement.used],
            placement.preference,
            Extensions(operators, frozenset(settings.dump_nodes)),
            choose=choose,
            recovers=not settings.strict,
            show=show,
            formats=FORMATS[settings.precision],
            skips_padding=settings.skip_padding,
        )
        self._kept: Model | None = None

    def model(self) -> Model:
        return self._kept or Model(self._source, self._sizes)

    def limit_groups(self, device: str, most: int) -> None:
        """From now on, the kernels for that device have at most so many threads in a group."""
        sites = [
            dataclasses.replace(site, family=_gpu(dataclasses.replace(traits, group=most)))
            if site.name == device and isinstance(traits := site.family.target, Traits)
            else site
            for site in self.setup.sites
        ]
        self.setup = dataclasses.replace(self.setup, sites=sites)

    def first(self, model: Model) -> tuple[ModelSummary, CompiledPlan | None]:
        """The plan for the likely shapes, unless the model needs a feed to have one."""
        hosted: dict[str, Notice] = {}

        def note(operator: str, node: str, reason: str) -> None:
            hosted[node] = Notice(*_HOSTED, operator, node, reason)

        try:
            if self._waits_for_a_run:
                raise NeedsFeed
            built = self._compile(model, None, note)
            unplanned = [inner for n in model.nodes for g in subgraphs(n) for inner in g.node]
            unplanned *= any(isinstance(s.host, ControlFlowTask) for s in built.plan.segments)
        except NeedsFeed:
            built, unplanned = None, model.nodes
        own, opset = self.setup.extensions.operators, model.opsets.get("", 0)
        for node in all_nodes(unplanned):
            if not has_lowering(node, opset) and key_of(node.domain, node.op_type) not in own:
                note(operator_name(node), node.name, "it has no lowering")
        steps = [segment.host for segment in built.plan.segments] if built else []
        planned = {step.node for step in steps if isinstance(step, FallbackTask)}
        demoted = planned - {notice.node for notice in (built.notices if built else ())}
        notices = tuple(notice for node, notice in hosted.items() if node not in demoted)
        used = (own.get(key_of(node.domain, node.op_type)) for node in all_nodes(model.nodes))
        portable = not any(one and one.rule for one in used)
        interface = inferred_interface(model, built.plan if built else None)
        states = states_of(model)
        summary = ModelSummary(interface, notices, model.locations, bool(built), portable, states)
        return summary, built

    def variant(self, run: Run, usual: Mapping[str, int]) -> CompiledPlan:
        rounds = copy.deepcopy(run.rounds)
        witness = Witness(run.feeds, dict(run.sizes), dict(run.types), usual, rounds, run.shared)
        return self._compile(self.model(), witness)

    def _compile(
        self, model: Model, witness: Witness | None, on_hosted: OnHosted = lambda *_: None
    ) -> CompiledPlan:
        notices: list[Notice] = []
        demoted: set[str] = set()

        def refused(nodes: Iterable[tuple[str, str, str]]) -> None:
            notices.extend(Notice(*_REFUSED, *node) for node in nodes)

        def recovered(fallbacks: Fallbacks) -> None:
            scope = "The whole model was" if fallbacks.floor else "That part was"
            notices.append(Notice(fallbacks.describe(), f"{scope} {_PLAINER}", "", "", ""))
            demoted.update(fallbacks.nodes)

        setup = dataclasses.replace(
            self.setup, on_refusals=refused, on_fallbacks=recovered, on_hosted=on_hosted
        )
        try:
            plan = compile_model(model, setup, witness)
        except Exception as error:
            if isinstance(error, Fail) or not is_bug(error):
                raise
            cause = printable(repr(error))[:200]
            raise Fail(
                f"The compiler failed with {cause}. Please report this, with the model."
            ) from error
        finally:
            self._kept = model if model.size <= _KEPT_MODEL_BYTES else None
        hosts = [s.host for s in plan.segments if isinstance(s.host, FallbackTask)]
        hosts = [task for task in hosts if task.node not in demoted]
        notices += (Notice(*_HOSTED, x.operator, x.node, x.reason) for x in hosts)
        return CompiledPlan(plan, tuple(notices))


def _apply(rule: Callable[..., Any], inputs: Sequence[Any], node: onnx.NodeProto) -> Any:
    return rule(*inputs, **custom_ops.accepted(rule, len(inputs), attributes_of(node)))


def _gpu(traits: Traits) -> Family:
    from onnxjit.compiler.families.gpu import GpuFamily  # slow to import

    return GpuFamily(traits)


def _site(
    config: DeviceConfig, settings: Settings, kernels: KernelCache | None, cpu: target.Target | None
) -> DeviceTarget:
    allowed = dataclasses.replace(config, tf32=False) if settings.precision == "fma" else config
    cpu = cpu or dataclasses.replace(target.host_target(), matrix_unit=settings.matrix_unit)
    cpu = dataclasses.replace(cpu, flushes=settings.flushes)
    family = _gpu(allowed.traits) if allowed.traits else CpuFamily(cpu, kernels)
    return DeviceTarget(config.device.name, family, config.queues, config.excluded)


def _check_exclusions(configs: Sequence[DeviceConfig], registered: custom_ops.Registry) -> None:
    """Refuses unknown names in `exclude_ops`, which would silently leave an operator where it
    is."""
    if not (names := {name for config in configs for name in config.excluded}):
        return
    names -= {name for _, name in registered} | {name.rpartition(".")[2] for name in OPERATORS}
    if names and (unknown := names - {schema.name for schema in onnx.defs.get_all_schemas()}):
        raise InvalidArgument(
            f"exclude_ops names {sorted(unknown)}, but onnxjit has no such operator. Names look "
            "like 'Add,Softmax'."
        )
