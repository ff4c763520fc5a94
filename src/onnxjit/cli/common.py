"""The options and steps that commands share."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxjit
from onnxjit.api.explain import summary
from onnxjit.cli import data
from onnxjit.cli.feeds.inputs import Feed, build_feed
from onnxjit.cli.models import ModelFile, providers_named
from onnxjit.cli.terminal import tell, working
from onnxjit.execution.settings import PRECISIONS

if TYPE_CHECKING:
    from onnxjit.plan.interface import Interface

Model = Annotated[
    str, typer.Argument(help="A path, hf://owner/repo/file, or with --trust a saved plan.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Open a saved plan, which runs the machine code in it.")
]
Files = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        help="NAME=FILE (.npy, .json, .csv or .pb), or an .npz or .json file of inputs by name.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", "-s", help="Make up an input of this shape: NAME=1x3x224x224."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", help="Fix a named size of the made-up inputs: sequence_length=128."),
]
Threads = Annotated[int, typer.Option(min=0, help="0 means one for each core.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse operators that are not compiled.")]


class PrecisionName(enum.StrEnum):
    float32, fma, half = PRECISIONS


Precision = Annotated[
    PrecisionName,
    typer.Option(case_sensitive=False, help="Of float32 products. half rounds them to 16 bits."),
]
PrecisionOrSaved = Annotated[
    PrecisionName | None,
    typer.Option(
        case_sensitive=False,
        help="Of float32 products. half rounds them to 16 bits.",
        show_default="float32, or a saved plan's",
    ),
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", "-d", help="Such as cuda:0. Give several in order of preference."),
]
Seconds = Annotated[float, typer.Option(min=0, max=86400, help="How long to measure for.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def report(as_json: bool, found: object, text: Callable[[], object]) -> None:
    print(data.text(found) if as_json else text())


def option_fields(threads: int, strict: bool, precision: PrecisionName | None) -> dict[str, Any]:
    """The arguments of `SessionOptions`. Without a precision, a saved plan keeps its own."""
    named = {"precision": precision.value} if precision else {}
    return {"intra_op_num_threads": threads, "strict": strict, **named}


def load_session(
    model: ModelFile,
    threads: int,
    strict: bool,
    on: list[str] | None,
    precision: PrecisionName | None,
) -> onnxjit.InferenceSession:
    options = onnxjit.SessionOptions(**option_fields(threads, strict, precision))
    providers = providers_named(on)
    with working("Loading and compiling"):
        return model.session(options, providers)


def feed_for(
    interface: Interface, files: list[str] | None, shapes: list[str] | None, dims: list[str] | None
) -> Feed:
    """Builds the feed from the command line, and tells the user what was made up or changed."""
    feed = build_feed(interface, files or (), shapes or (), dims or ())
    for note in feed.notes:
        tell(note)
    by_shape = defaultdict(list)
    for name in feed.made_up:
        by_shape[feed.arrays[name].shape].append(name)
    if by_shape:
        listed = (f"{summary(names, 3)} {list(shape)}" for shape, names in by_shape.items())
        tell(f"Made-up inputs: {'; '.join(listed)}")
    return feed
