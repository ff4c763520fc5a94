"""The `onnxjit` command. Reports go to standard output, and progress to standard error."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

from onnxjit.api import trace
from onnxjit.api.providers import config_of
from onnxjit.api.state import state_of
from onnxjit.cli import data, execute, outputs, reports
from onnxjit.cli.cache import cache
from onnxjit.cli.common import (
    Devices,
    Dims,
    Files,
    Json,
    Model,
    PrecisionName,
    PrecisionOrSaved,
    Seconds,
    Shapes,
    Strict,
    Threads,
    Trust,
    feed_for,
    load_session,
    report,
)
from onnxjit.cli.generate import generate
from onnxjit.cli.models import ModelFile, devices_named, providers_named
from onnxjit.cli.serve import serve
from onnxjit.cli.terminal import escape_what_cannot_be_shown, rounds, tell, working
from onnxjit.devices.discovery import survey
from onnxjit.errors import Error, Fail, InvalidArgument, printable
from onnxjit.execution.saved import SavedFile
from onnxjit.tools import peer
from onnxjit.tools.stages import Stage, lines_of

app = typer.Typer(
    help="Compile ONNX models into fused kernels, and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Peer(enum.StrEnum):
    onnxruntime = peer.PEER


@app.command()
def run(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            help="Save the outputs to FILE (.npz, .json, .npy, .csv or .pb), or one: NAME=FILE.",
        ),
    ] = None,
    threads: Threads = 0,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    on: Devices = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Run a model once and show its outputs."""
    session = load_session(file := ModelFile.find(model, trust), threads, strict, on, precision)
    feed = feed_for(state_of(session).interface, files, shapes, dims)
    names = [port.name for port in session.get_outputs()]
    targets = [outputs.target_of(entry, names) for entry in output or ()]
    outputs.check_writable((x.path for x in targets), [*file.files(session), *feed.files])
    with working("Running"):
        values = dict(zip(names, session.run(None, feed.arrays), strict=True))
    report(as_json, data.outputs(values), lambda: reports.outputs_report(values))
    for target in targets:
        outputs.save(target, values)


@app.command()
def bench(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    seconds: Seconds = 2.0,
    threads: Threads = 0,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    on: Devices = None,
    trust: Trust = False,
    against: Annotated[
        Peer | None,
        typer.Option(case_sensitive=False, help="Compare results, latency, start and memory."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure how long a model takes to load and to run, alone or beside ONNX Runtime."""
    file = ModelFile.find(model, trust)
    if against:
        from onnxjit.cli.against import compare

        inputs = functools.partial(feed_for, files=files, shapes=shapes, dims=dims)
        usual = SavedFile.open(file.path).precision if file.is_saved else PrecisionName.float32
        found = compare(
            file, inputs, providers_named(on), threads, strict, str(precision or usual), seconds
        )
        report(as_json, data.comparison(found), lambda: reports.comparison_report(found))
        return
    start = time.perf_counter()
    session = load_session(file, threads, strict, on, precision)
    load = time.perf_counter() - start
    feed = feed_for(state_of(session).interface, files, shapes, dims).arrays

    def timed() -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return time.perf_counter() - start

    first = timed()
    times = [timed() for _ in rounds(seconds)]
    figures = data.latency(load, first, times, state_of(session).variants.settings.threads)
    report(as_json, figures, lambda: reports.latency_report(figures))


@app.command()
def explain(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    on: Devices = None,
    trust: Trust = False,
    stage: Annotated[Stage, typer.Option(help="How far along to show the model.")] = Stage.plan,
    as_json: Json = False,
) -> None:
    """List the kernels and host tasks that a model becomes. With inputs, those that they take."""
    session, feed = load_session(ModelFile.find(model, trust), 0, strict, on, precision), None
    if files or shapes or dims or state_of(session).variants.latest is None:
        feed = feed_for(state_of(session).interface, files, shapes, dims).arrays
    if stage is not Stage.plan:
        with working("Compiling"):
            lines = lines_of(session, feed, stage)
        report(as_json, {"stage": stage, "lines": lines}, lambda: "\n".join(lines))
        return
    if feed is not None:
        with working("Running"):
            state_of(session).variants.prepare(state_of(session).check_feed(feed))
    report(as_json, session.explain(), session.explain)


@app.command()
def profile(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    seconds: Seconds = 2.0,
    threads: Threads = 0,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    on: Devices = None,
    trust: Trust = False,
    trace_file: Annotated[
        Path | None, typer.Option("--trace", help="Write a Chrome trace.")
    ] = None,
    page: Annotated[Path | None, typer.Option("--html", help="Write an HTML report.")] = None,
    as_json: Json = False,
) -> None:
    """Show the ten slowest kernels, and then each one's time, nodes and GFLOP/s."""
    from onnxjit.cli.page import profile_page
    from onnxjit.tools.profile import profile as measure

    session = load_session(file := ModelFile.find(model, trust), threads, strict, on, precision)
    feed = feed_for(state_of(session).interface, files, shapes, dims)
    outputs.check_writable([trace_file, page], [*file.files(session), *feed.files])
    found = measure(session, feed.arrays, rounds(seconds))
    report(as_json, data.profile(found), lambda: reports.profile_report(found))
    if trace_file:
        trace.write(trace_file, [found.spans()])
    if page:
        trace.write_text(page, profile_page(Path(model).name, found))


@app.command()
def diff(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    on: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", help="Two to compare, or one to compare with ONNX Runtime."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="As a relative L2 distance: 1e-3, or 1e-2 for 16-bit floats."),
    ] = None,
    precision: PrecisionOrSaved = None,
    trust: Trust = False,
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
    session = load_session(
        file := ModelFile.find(model, trust), 0, False, [chosen[0].name], precision
    )
    feed = feed_for(state_of(session).interface, files, shapes, dims).arrays
    sides = {device.name: differ.on_devices(session, [config_of(device)]) for device in chosen}
    with working("Comparing"), contextlib.ExitStack() as stack:
        if len(sides) == 1:
            path, variants = file.path, state_of(session).variants
            if file.is_saved:
                path = stack.enter_context(
                    peer.unpacked(variants.source, variants.summary.locations)
                )
            sides[peer.PEER] = differ.on_peer(path.parent)
        found = differ.compare(session, feed, sides, tolerance)
    report(as_json, found, lambda: reports.diff_report(found))
    if found.differs:
        raise typer.Exit(1)


@app.command()
def tune(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    seconds: Annotated[
        float, typer.Option("--seconds", "--budget", min=0, max=86400, help="The time it may take.")
    ] = 120.0,
    threads: Threads = 0,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    on: Devices = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure engines and knobs for a model on this machine. Later loads use the winners."""
    from onnxjit.execution import tuning_results
    from onnxjit.tools.tuner import Tuner

    if (folder := tuning_results.folder()) is None:
        raise Fail("ONNXJIT_CACHE is off, so there is no place for the results. Name a folder.")
    start = time.monotonic()
    session = load_session(ModelFile.find(model, trust), threads, strict, on, precision)
    tuner = Tuner(
        session, feed_for(state_of(session).interface, files, shapes, dims).arrays, folder
    )

    def show(tried: int, won: int) -> None:
        counts = f"{tried} candidates tried, {won} of {len(tuner.problems)} problems improved"
        tell(f"{time.monotonic() - start:.0f} of {seconds:.0f} s: {counts}")

    show(0, 0)
    try:
        tuner.run(seconds - (time.monotonic() - start), show)
    finally:
        report(as_json, data.tuning(tuner, folder), lambda: reports.tuning_report(tuner, folder))


@app.command("compile")
def compile_to_file(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file for onnxjit.load.")],
    files: Files = None,
    shapes: Shapes = None,
    dims: Dims = None,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    on: Devices = None,
    trust: Trust = False,
) -> None:
    """Save a model with its compiled plans. With inputs, with the plans that they take too."""
    session = load_session(file := ModelFile.find(model, trust), 0, strict, on, precision)
    feed = (
        feed_for(state_of(session).interface, files, shapes, dims)
        if files or shapes or dims
        else None
    )
    outputs.check_writable([output], [*file.files(session), *(feed.files if feed else ())])
    if feed:
        with working("Running"):
            state_of(session).variants.prepare(state_of(session).check_feed(feed.arrays))
    with working("Saving"):
        session.save(output)
    if state_of(session).variants.latest is None:
        tell("Warning: this model has no plan without inputs. Give some.")
    print(f"Saved {printable(str(output))}: {output.stat().st_size / 2**20:.1f} MB.")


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
            results.append(checks.summary(device, list(checks.check(device))))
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
