"""The `onnxjit` command. Reports go to standard output, and progress to standard error."""

from __future__ import annotations

import contextlib
import enum
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

from onnxjit.api import trace
from onnxjit.api.explain import Stage
from onnxjit.api.providers import config_of
from onnxjit.cli import data, execute, outputs, reports
from onnxjit.cli.cache import cache
from onnxjit.cli.common import Json, Seconds, Subject, report, with_subject
from onnxjit.cli.export import Target, export, save_for
from onnxjit.cli.generate import generate
from onnxjit.cli.models import devices_named
from onnxjit.cli.serve import serve
from onnxjit.cli.terminal import escape_what_cannot_be_shown, rounds, tell, working
from onnxjit.devices.discovery import survey
from onnxjit.errors import Error, Fail, InvalidArgument, printable
from onnxjit.tools import peer

app = typer.Typer(
    help="Compile ONNX models into fused kernels, and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Peer(enum.StrEnum):
    onnxruntime = peer.PEER


@app.command()
@with_subject()
def run(
    subject: Subject,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            help="Save the outputs to FILE (.npz, .json, .npy, .csv or .pb), or one: NAME=FILE.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a model once and show its outputs."""
    session, feed = subject.session, subject.feed.arrays
    names = [port.name for port in session.get_outputs()]
    targets = [outputs.target_of(entry, names) for entry in output or ()]
    subject.check_writable(*(x.path for x in targets))
    with working("Running"):
        values = dict(zip(names, session.run(None, feed), strict=True))
    report(as_json, data.outputs(values), lambda: reports.outputs_report(values))
    for target in targets:
        outputs.save(target, values)


@app.command()
@with_subject()
def bench(
    subject: Subject,
    seconds: Seconds = 2.0,
    against: Annotated[
        Peer | None,
        typer.Option(case_sensitive=False, help="Compare results, latency, start and memory."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure how long a model takes to load and to run, alone or beside ONNX Runtime."""
    if against:
        from onnxjit.cli.against import compare

        found = compare(subject, seconds)
        report(as_json, found, lambda: reports.comparison_report(found))
        return
    subject.file  # noqa: B018 (a download is no part of loading)
    start = time.perf_counter()
    session = subject.session
    load = time.perf_counter() - start
    feed = subject.feed.arrays

    def timed() -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return time.perf_counter() - start

    figures = {"load": load, "first_run": timed()} | data.spread([timed() for _ in rounds(seconds)])
    figures["threads"] = subject.variants.settings.threads
    report(as_json, figures, lambda: reports.latency_report(figures))


@app.command()
@with_subject("threads")
def explain(
    subject: Subject,
    stage: Annotated[Stage, typer.Option(help="How far along to show the model.")] = Stage.plan,
    as_json: Json = False,
) -> None:
    """List the kernels and host tasks that a model becomes. With inputs, those that they take."""
    session = subject.session
    feed = subject.feed.arrays if subject.has_inputs or not subject.variants.latest else None
    if stage is not Stage.plan:
        from onnxjit.tools.stages import lines_of  # it imports the compiler

        with working("Compiling"):
            lines = lines_of(session, feed, stage)
        report(as_json, {"stage": stage, "lines": lines}, lambda: "\n".join(lines))
        return
    if feed is not None:
        subject.prepare()
    report(as_json, session.explain(), session.explain)


@app.command()
@with_subject()
def profile(
    subject: Subject,
    seconds: Seconds = 2.0,
    trace_file: Annotated[
        Path | None, typer.Option("--trace", help="Write a Chrome trace.")
    ] = None,
    page: Annotated[Path | None, typer.Option("--html", help="Write an HTML report.")] = None,
    as_json: Json = False,
) -> None:
    """Show the ten slowest kernels, and then each one's time, nodes and GFLOP/s."""
    from onnxjit.cli.page import profile_page
    from onnxjit.tools.profile import profile as measure

    subject.check_writable(trace_file, page)
    found = measure(subject.session, subject.feed.arrays, rounds(seconds))
    report(as_json, data.profile(found), lambda: reports.profile_report(found))
    if trace_file:
        trace.write(trace_file, [found.spans()])
    if page:
        trace.write_text(page, profile_page(Path(subject.model).name, found))


@app.command()
@with_subject("threads", "strict", "on")
def diff(
    subject: Subject,
    on: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", help="Two to compare, or one to compare with ONNX Runtime."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="As a relative L2 distance: 1e-3, or 1e-2 for 16-bit floats."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the first node at which two devices, or onnxjit and ONNX Runtime, part ways.

    The exit status is then 1. It also names the largest jump, the first infinity and the first NaN.
    """
    from onnxjit.tools import diff as differ

    chosen = devices_named(on or ["cpu"])
    if len(chosen) > 2 or len(set(chosen)) < len(chosen):
        raise Fail("Give two different devices, or one to compare with ONNX Runtime.")
    if len(chosen) == 1:
        peer.require_peer()
    subject.on = [chosen[0].name]
    session, feed = subject.session, subject.feed.arrays
    sides = {device.name: differ.on_devices(session, [config_of(device)]) for device in chosen}
    with working("Comparing"), contextlib.ExitStack() as stack:
        if len(sides) == 1:
            path, variants = subject.file.path, subject.variants
            if subject.file.is_saved:
                unpacked = peer.unpacked(variants.source, variants.summary.locations)
                path = stack.enter_context(unpacked)
            sides[peer.PEER] = differ.on_peer(path.parent)
        found = differ.compare(session, feed, sides, tolerance)
    report(as_json, found, lambda: reports.diff_report(found))
    if found.differs:
        raise typer.Exit(1)


@app.command()
@with_subject()
def tune(
    subject: Subject,
    seconds: Annotated[
        float, typer.Option("--seconds", "--budget", min=0, max=86400, help="The time it may take.")
    ] = 120.0,
    as_json: Json = False,
) -> None:
    """Measure engines and knobs for a model on this machine. Later loads use the winners."""
    from onnxjit.execution import tuning_results
    from onnxjit.tools.tuner import Tuner

    if (folder := tuning_results.folder()) is None:
        raise Fail("ONNXJIT_CACHE is off, so there is no place for the results. Name a folder.")
    start = time.monotonic()
    tuner = Tuner(subject.session, subject.feed.arrays, folder)

    def show(tried: int, won: int) -> None:
        counts = f"{tried} candidates tried, {won} of {len(tuner.problems)} problems improved"
        tell(f"{time.monotonic() - start:.0f} of {seconds:.0f} s: {counts}")

    show(0, 0)
    try:
        tuner.run(seconds - (time.monotonic() - start), show)
    finally:
        report(as_json, data.tuning(tuner, folder), lambda: reports.tuning_report(tuner, folder))


@app.command("compile")
@with_subject("threads")
def compile_to_file(
    subject: Subject,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file for onnxjit.load.")],
    target: Target = None,
) -> None:
    """Save a model with its compiled plans. With inputs, with the plans that they take too."""
    subject.check_writable(output)
    if target is not None:
        save_for(subject, target, output)
    else:
        if subject.has_inputs:
            subject.prepare()
        with working("Saving"):
            subject.session.save(output)
    if subject.variants.latest is None:
        tell("Warning: this model has no plan without inputs. Give some.")
    print(f"Saved {printable(str(output))}: {output.stat().st_size / 2**20:.1f} MB.")


app.command()(export)
app.command()(cache)
app.command()(generate)
app.command()(serve)


@app.command()
def devices(
    as_json: Json = False,
    check: Annotated[
        bool,
        typer.Option("--check", help="Run every engine of each GPU, and compare with the CPU."),
    ] = False,
    on: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", help="Check only this one, such as cuda:0."),
    ] = None,
) -> None:
    """List the devices that work, and say what the others need."""
    if on and not check:
        raise InvalidArgument("--device picks the device for --check. Add that, or leave it out.")
    found = [] if on else list(map(reports.tried, survey()))
    if not check:
        report(as_json, {"devices": found}, lambda: reports.devices_report(found))
        return
    from onnxjit.cli import check as checks

    named = devices_named(on or [x["device"] for x in found if x["works"]])
    if not (gpus := [device for device in named if device.name != "cpu"]):
        raise InvalidArgument("There is no GPU to check. `onnxjit devices` says what each needs.")
    results = []
    for device in gpus:
        with working(f"Checking {device.name}"):
            results.append(checks.check(device))
    report(as_json, {"devices": results}, lambda: "\n\n".join(map(checks.report, results)))
    raise typer.Exit(any(x["failures"] for x in results))


app.command("exec", context_settings=execute.SETTINGS)(execute.execute)


def main() -> None:
    def show(message: Warning | str, *_: object, **__: object) -> None:
        tell(f"Warning: {message}")

    escape_what_cannot_be_shown()
    warnings.showwarning = show
    try:
        app()
    except Error as error:
        sys.exit(f"Error: {printable(str(error))}")
