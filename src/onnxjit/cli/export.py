"""The commands that compile for other machines: `export`, and `compile --target`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxjit.api.feeds import FeedChecker
from onnxjit.api.options import SessionOptions, settings_of
from onnxjit.api.state import state_of
from onnxjit.cli.common import Dims, Json, Precision, PrecisionName, SkipPadding, Subject, report
from onnxjit.cli.feeds.inputs import Feed
from onnxjit.cli.feeds.ordinary import ordinary_feeds
from onnxjit.cli.feeds.several import SeveralFeeds
from onnxjit.cli.models import ModelFile
from onnxjit.cli.terminal import tell, working
from onnxjit.devices.cpu.levels import Platform, platform_named
from onnxjit.errors import InvalidArgument, printable
from onnxjit.execution import saved
from onnxjit.execution.device_configs import cpu_config
from onnxjit.execution.variants import Variants
from onnxjit.storage.source import Source

if TYPE_CHECKING:
    from onnxjit.export.rehearsal import Rehearsal

Target = Annotated[
    str | None,
    typer.Option(
        help="A system and levels of processor, or one of the two: linux-x86_64:avx512,avx2."
    ),
]

_MOST_SHOWN = 8


def platform_of(target: str | None) -> Platform:
    from onnxjit.compiler.target import host_target

    return platform_named(target or "", host_target().cpu)


def _rehearsed(
    path: Path, options: SessionOptions, given: SeveralFeeds, is_last: bool
) -> Rehearsal:
    from onnxjit.export import refusals
    from onnxjit.export.rehearsal import Rehearsal
    from onnxjit.export.switches import switches_of

    variants = Variants(Source(path), [cpu_config()], settings_of(options), {}, cached=False)
    name, interface, rehearsal = printable(path.name), variants.interface, Rehearsal(variants)
    if rehearsal.general:
        refusals.require_native(name, rehearsal.general, interface)
    refusals.require_tensors(name, interface)

    def take(feed: Feed) -> None:
        rehearsal.add(FeedChecker(interface)(feed.arrays))
        for note in feed.notes:
            tell(note)

    given.offer(interface, take)
    if is_last:
        given.require_used()
    switches = switches_of(variants.plan_source.compiler.model())
    for feed, shared in ordinary_feeds(interface, variants.summary.states, switches):
        rehearsal.guess(feed, shared)
    rehearsal.guess_empty_results()
    if not rehearsal.plans:
        raise InvalidArgument(
            f"{name} has no plan without its inputs' values or ranks, and made-up ones did not "
            "serve. Give it a usual feed with --feed or --shape."
        )
    return rehearsal


def export(
    models: Annotated[list[str], typer.Argument(help="Paths, or hf://owner/repo/file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    files: Annotated[
        list[str] | None,
        typer.Option("--feed", "--input", "-i", help="An .npz or .json file with one whole feed."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", "-s", help="NAME=1x3x224x224. A name that comes again starts another feed."
        ),
    ] = None,
    dims: Dims = None,
    precision: Precision = PrecisionName.float32,
    skip_padding: SkipPadding = False,
    target: Target = None,
    as_json: Json = False,
) -> None:
    """Write a library with ONNX Runtime's C API that runs these models, without Python.

    It has plans for ordinary feeds and for those that are given. The report says what they assume.
    """
    from onnxjit.export import folder
    from onnxjit.export.assumptions import assumed

    platform, given = platform_of(target), SeveralFeeds(files or (), shapes or (), dims or ())
    options = SessionOptions(precision=precision.value, skip_padding=skip_padding)
    found, described = [ModelFile.find(model, trust=True) for model in models], []
    for file in (file for file in found if file.is_saved):
        raise InvalidArgument(f"{printable(str(file.path))} is a saved plan. Export the ONNX file.")

    def each() -> Generator[tuple[Path, Rehearsal], None, None]:
        for file in found:
            with working(f"Compiling {printable(file.path.name)}"):
                rehearsal = _rehearsed(file.path, options, given, file is found[-1])
                plans = [assumed(plan, rehearsal.variants.interface) for plan in rehearsal.plans]
                described.append({"model": str(file.path), "plans": plans})
                yield file.path, rehearsal
                del rehearsal

    with contextlib.closing(each()) as rehearsed:
        sizes = folder.write(rehearsed, platform, output)
    summary = {"target": str(platform), "folder": str(output), "files": sizes, "models": described}
    report(as_json, summary, lambda: "\n".join(map(printable, _lines(summary))))


def save_for(subject: Subject, target: str, output: Path) -> None:
    """`onnxjit compile --target`."""
    from onnxjit.export.rehearsal import Rehearsal

    if (platform := platform_of(target)).system != "linux":
        raise InvalidArgument(
            f"A saved plan can be for Linux alone, since {platform.system} does not list a "
            "processor's instructions. Compile there, or use `onnxjit export`."
        )
    state = state_of(subject.session)
    if state.variants.device_names != ["cpu"]:
        raise InvalidArgument("--target names processors. For a GPU, use --device cuda:sm_90.")
    with working(f"Compiling for {platform}"):
        if (variants := state.variants).settings.matrix_unit:  # no level has AMX
            plain = dataclasses.replace(variants.settings, matrix_unit="")
            variants = Variants(variants.source, state.configs, plain, state.registered)
        rehearsal = Rehearsal(variants)
        if subject.has_inputs:
            rehearsal.add(state.check_feed(subject.feed.arrays))
        saved.save(variants, state.configs, output, rehearsal.builds(platform))


def _lines(summary: Mapping[str, Any]) -> Iterator[str]:
    def listed(title: str, guards: Sequence[str]) -> Iterator[str]:
        yield f"  {title} {'that' if guards else 'nothing more.'}"
        yield from (f"    {guard}" for guard in guards[:_MOST_SHOWN])
        if rest := len(guards[_MOST_SHOWN:]):
            yield f"    and {rest} more, which --json lists"

    for model in summary["models"]:
        first, *others = plans = model["plans"]
        common = [guard for guard in first if all(guard in plan for plan in others)]
        yield f"{model['model']} has {len(plans)} plan{'s' * bool(others)}."
        subject = "every plan" if others else "it"
        yield from listed(f"Beyond what the model declares, {subject} assumes", common)
        for number, plan in enumerate(plans if others else (), 1):
            yield from listed(f"Plan {number} also assumes", [x for x in plan if x not in common])
    yield f"Wrote {summary['folder']} for {summary['target']}:"
    yield from (f"  {name}, {size / 2**20:.1f} MB" for name, size in summary["files"].items())
