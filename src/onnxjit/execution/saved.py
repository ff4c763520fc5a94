"""The file for deployment: a model with its external data, its options and its plans.

The model and the options are what every later release reads. The plans only serve the code that
made them, on devices that have their instructions.

A change to the container, or to `model`, `data/...`, `providers` or `sizes`, needs a new
`archive.VERSION`, and a file of that version beside `tests/execution/test_cache.py`.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import stat
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxjit import system
from onnxjit.devices.cpu import identity
from onnxjit.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile, printable
from onnxjit.execution.device_configs import DeviceConfig, Placement, Provider
from onnxjit.execution.plan_cache import Plans
from onnxjit.files import replacing
from onnxjit.frozen import frozen
from onnxjit.plan.records import HOST
from onnxjit.storage import archive, bundle, digests
from onnxjit.storage.archive import Archive
from onnxjit.storage.source import Source

if TYPE_CHECKING:
    from onnxjit.execution.variants import Variants

_MODEL, _DATA = "model", "data/"


def _abilities(placement: Placement, on_cpu: bool = True) -> set[str]:
    """The instruction sets of these devices. Their code runs wherever all of them are present."""
    backends = [config.backend for config in placement.used]
    gpus = {f"{n}: sm_{x}" for n, one in enumerate(backends) for x in one.architectures}
    return gpus.union(identity.abilities() if on_cpu else ())


def _provider(config: DeviceConfig) -> Provider:
    """The provider to save. A plan for an absent GPU is meant for the first GPU that is present."""
    options = dataclasses.replace(config, user_stream=None).options()
    return config.name, options | ({} if config.backend.present else {"device_id": "0"})


class Build(NamedTuple):
    """Plans, and what a machine must have to take them."""

    plans: Plans
    needs: Collection[str]
    system: str
    is_only_for_amd: bool = False


def _own_build(variants: Variants) -> Iterator[Build]:
    plans = variants.plans()
    on_cpu = any(built.plan.devices[HOST].module.functions for built, _ in plans)
    yield Build(plans, _abilities(variants.placement, on_cpu), identity.system())


def _write_builds(
    writer: archive.Writer, summary: bundle.ModelSummary, builds: Iterable[Build]
) -> Iterator[dict[str, Any]]:
    stored: dict[Hashable, int] = {}
    for number, build in enumerate(builds):
        stored |= bundle.write(writer, summary, build.plans, stored, len(stored), f"{number}/")
        yield {"needs": sorted(build.needs), "system": build.system, "amd": build.is_only_for_amd}


def save(
    variants: Variants,
    configs: Sequence[DeviceConfig],
    path: Path,
    builds: Iterable[Build] | None = None,
) -> None:
    """`builds` take the place of the session's own plans. A machine takes the first that it can."""
    source, summary = variants.source, variants.summary
    if source.reads(path):
        raise InvalidArgument(f"{str(path)!r} is the model itself. Save it under another name.")
    providers = list(map(_provider, configs))
    about: dict[str, Any] = {"providers": providers, "sizes": dict(variants.settings.sizes)}
    about["precision"] = variants.settings.precision
    about["skip_padding"] = variants.settings.skip_padding
    try:
        with replacing(path) as file:
            writer = archive.Writer(file)
            writer.add(_MODEL, [source.content()])
            for location, pieces in source.data_files(summary.locations):
                writer.add(_DATA + location, pieces)
            if summary.portable and not digests.code_has_changed():
                written = list(_write_builds(writer, summary, builds or _own_build(variants)))
                about |= {"recipe": variants.plan_source.recipe, "builds": written}
            writer.finish(about)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Fail(f"Cannot save to {str(path)!r}: {error.strerror}.") from error


@frozen()
class SavedFile:
    """A file that `save` wrote, opened and verified."""

    source: Source
    providers: Sequence[Provider]
    sizes: Mapping[str, int]
    contents: Archive

    @staticmethod
    def open(path: Path) -> SavedFile:
        name = printable(str(path))
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InvalidArgument(f"{name} is not a file.")
            with system.host.open_to_read(path) as file:
                found = archive.read(file, path=path.absolute())
        except FileNotFoundError:
            raise NoSuchFile(f"{name} does not exist.") from None
        except OSError as error:
            raise Fail(f"Cannot read {name}: {error.strerror}.") from error
        except InvalidProtobuf as error:
            raise InvalidProtobuf(f"Cannot load {name}: {error}.") from None
        sections = found.sections
        match found.about:
            case {"providers": list(providers), "sizes": dict(sizes)} if _MODEL in sections:
                data = {
                    n.removeprefix(_DATA): x for n, x in sections.items() if n.startswith(_DATA)
                }
                source = Source.embedded(name, sections[_MODEL], data)
                return SavedFile(source, providers, sizes, found)
        raise InvalidProtobuf(
            f"Cannot load {name}: it holds no model, as a file of the cache does."
        )

    @property
    def precision(self) -> Any:
        """Files of earlier releases name none."""
        return self.contents.about.get("precision", "float32")

    @property
    def skip_padding(self) -> bool:
        return bool(self.contents.about.get("skip_padding"))

    def plans(self, recipe: str, placement: Placement) -> bundle.Bundle | None:
        about = self.contents.about
        for number, build in enumerate(about["builds"] if about.get("recipe") == recipe else ()):
            if (
                _abilities(placement).issuperset(build["needs"])
                and identity.is_amd() >= build["amd"]
            ):
                found = bundle.read(self.contents, prefix=f"{number}/")
                moved = [functools.partial(_moved, x) for x in found.plans]
                is_at_home = build["system"] == identity.system()
                return found if is_at_home else bundle.Bundle(found.summary, moved)
        return None


def _moved(read: Callable[[], bundle.CompiledPlan]) -> bundle.CompiledPlan:
    """A plan for a GPU that another kind of host compiled, with an interpreter for this one."""
    from onnxjit.compiler.families.cpu_module import CpuModule
    from onnxjit.compiler.target import host_target

    plan, notices, _ = read()
    host, *gpus = plan.devices
    host = dataclasses.replace(host, module=CpuModule(host_target()).finish())
    return bundle.CompiledPlan(dataclasses.replace(plan, devices=(host, *gpus)), notices)
