"""The options and steps that commands share."""

from __future__ import annotations

import enum
import functools
import inspect
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxjit
from onnxjit.api.explain import summary
from onnxjit.api.state import state_of
from onnxjit.cli import data
from onnxjit.cli.feeds.inputs import Feed
from onnxjit.cli.models import ModelFile, providers_named
from onnxjit.cli.outputs import check_writable
from onnxjit.cli.terminal import tell, working
from onnxjit.execution.settings import PRECISIONS
from onnxjit.execution.variants import Variants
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
SkipPadding = Annotated[
    bool, typer.Option("--skip-padding", help="Give zeros at padded tokens, and spare their work.")
]


class PrecisionName(enum.StrEnum):
    float32, fma, half = PRECISIONS


_precision = functools.partial(
    typer.Option, case_sensitive=False, help="Of float32 products. half rounds them to 16 bits."
)
Precision = Annotated[PrecisionName, _precision()]
PrecisionOrSaved = Annotated[
    PrecisionName | None, _precision(show_default="float32, or a saved plan's")
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", "-d", help="Such as cuda:0. Give several in order of preference."),
]
Seconds = Annotated[float, typer.Option(min=0, max=86400, help="How long to measure for.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def report(as_json: bool, found: object, text: Callable[[], object]) -> None:
    print(json.dumps(data.plain(found), indent=2) if as_json else text())


def option_fields(
    threads: int, strict: bool, precision: PrecisionName | None, skip_padding: bool
) -> dict[str, Any]:
    """The arguments of `SessionOptions`. Without a precision, a saved plan keeps its own."""
    named: dict[str, Any] = {"precision": precision.value} if precision else {}
    named |= {"skip_padding": True} if skip_padding else {}
    return {"intra_op_num_threads": threads, "strict": strict, **named}


@dataclass
class Subject:
    """The model that a command works on, and its inputs. Each field is one of its parameters."""

    model: Model
    files: Files = None
    shapes: Shapes = None
    dims: Dims = None
    threads: Threads = 0
    strict: Strict = False
    precision: PrecisionOrSaved = None
    skip_padding: SkipPadding = False
    on: Devices = None
    trust: Trust = False

    @functools.cached_property
    def file(self) -> ModelFile:
        return ModelFile.find(self.model, self.trust)

    @functools.cached_property
    def session(self) -> onnxjit.InferenceSession:
        fields = option_fields(self.threads, self.strict, self.precision, self.skip_padding)
        options = onnxjit.SessionOptions(**fields)
        file, providers = self.file, providers_named(self.on)
        with working("Loading and compiling"):
            return file.open(options, providers)

    @property
    def variants(self) -> Variants:
        return state_of(self.session).variants

    @property
    def has_inputs(self) -> bool:
        return bool(self.files or self.shapes or self.dims)

    @functools.cached_property
    def feed(self) -> Feed:
        return self.feed_for(state_of(self.session).interface)

    def feed_for(self, interface: Interface) -> Feed:
        """Builds the feed, and tells the user what was made up or changed."""
        feed = Feed(interface, self.files or (), self.shapes or (), self.dims or ())
        for note in feed.notes:
            tell(note)
        by_shape = defaultdict(list)
        for name in feed.made_up:
            by_shape[feed.arrays[name].shape].append(name)
        if by_shape:
            listed = (f"{summary(names, 3)} {list(shape)}" for shape, names in by_shape.items())
            tell(f"Made-up inputs: {'; '.join(listed)}")
        return feed

    def prepare(self) -> None:
        """Compiles the plan that the feed needs."""
        feed = state_of(self.session).check_feed(self.feed.arrays)
        with working("Running"):
            self.variants.prepare(feed)

    def check_writable(self, *paths: Path | None) -> None:
        inputs = self.feed.files if self.has_inputs else []
        locations = () if self.file.is_saved else self.variants.summary.locations
        weights = (self.file.path.parent / location for location in locations)
        check_writable(paths, [self.file.path, *weights, *inputs])


def with_subject(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the fields of `Subject`, but for these, in place of its first parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        fields, own = (inspect.signature(x, eval_str=True).parameters for x in (Subject, command))
        shared = [x for name, x in fields.items() if name not in without]

        def expanded(**given: Any) -> None:
            command(Subject(**{x.name: given.pop(x.name) for x in shared}), **given)

        every = [x.replace(kind=x.KEYWORD_ONLY) for x in (*shared, *list(own.values())[1:])]
        functools.update_wrapper(expanded, command, assigned=("__name__", "__doc__"))
        vars(expanded)["__signature__"] = inspect.Signature(every)
        expanded.__annotations__ = {x.name: x.annotation for x in every}
        return expanded

    return decorate
