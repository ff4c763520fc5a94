"""The records of the catalog, which describes the exported models and never changes."""

from __future__ import annotations

from onnxjit.export.library.language import (
    CATALOG,
    Chars,
    Field,
    Ints,
    Link,
    Many,
    Numbers,
    Record,
    Words,
    Writer,
    number,
)

NONE = -1
"""Stands for an open size, an unknown rank, or an external or register that does not exist."""


class File(Record):
    """A model's file, or one of its external data."""

    location = Link(Chars)
    size = Field(number)
    modified = Field(number)
    """The time of its last change, in microseconds since 1970."""
    sample = Field(number)
    whole = Field(number)
    """The digests of some of its pages, and of all of it."""


class Name(Record):
    text = Link(Chars)


class Pair(Record):
    key = Link(Chars)
    value = Link(Chars)


class Port(Record):
    name = Link(Chars)
    type = Field(number)
    rank = Field(number)
    sizes = Numbers()
    size_names = Many(Name)
    is_required = Field(number)


class Piece(Record):
    """Text of a message, and the register whose number follows it."""

    text = Link(Chars)
    register = Field(number)


class Failure(Record):
    """What to say when the bytecode ends with that result, or a kernel sets that register."""

    cause = Field(number)
    pieces = Many(Piece)


class Patch(Record):
    """A register that takes a number, or an address that is given as an offset or a position."""

    register = Field(number)
    source = Field(number)


class External(Record):
    type = Field(number)
    item_bytes = Field(number)


class Constant(Record):
    """A tensor that is part of the model, at an offset in the weights' file."""

    external = Field(number)
    sizes = Numbers()
    offset = Field(number)


class Fixed(Record):
    """An input whose value is compiled in."""

    port = Field(number)
    sizes = Numbers()
    content = Link(Chars)


class Output(Record):
    external = Field(number)
    is_own = Field(number)
    """Whether the caller may have the run's tensor itself, and needs no copy."""


class Shared(Record):
    """The positions of an input and of the output that is its next value."""

    input = Field(number)
    output = Field(number)


class Plan(Record):
    instructions = Link(Words)
    register_count = Field(number)
    registers = Link(Ints)
    wide = Many(Patch)
    """These have the registers whose first values do not fit in 32 bits."""
    kernels = Many(Patch)
    weights = Many(Patch)
    math = Many(Patch)
    own = Many(Patch)
    """These take the address of another register."""
    blocks = Numbers()
    externals = Many(External)
    constants = Many(Constant)
    entropy = Field(number)
    inputs = Numbers()
    """The external of each of the model's inputs."""
    outputs = Many(Output)
    made = Numbers()
    fixed = Many(Fixed)
    shared = Many(Shared)
    exits = Many(Failure)
    faults = Many(Failure)


class Build(Record):
    """A model's plans for one level of processor, in the order in which a run tries them."""

    plans = Many(Plan)
    blocks = Field(number)
    """How many blocks of memory they may ask for."""


class Model(Record):
    files = Many(File)
    weights_name = Link(Chars)
    weights_size = Field(number)
    weights_digest = Link(Chars)
    inputs = Many(Port)
    """Those that are initializers come last, from position `plain_inputs` on."""
    plain_inputs = Field(number)
    outputs = Many(Port)
    states = Many(Shared)
    builds = Many(Build)
    compiled_in = Link(Chars)
    """A sentence on the values and the sets of inputs that there are plans for."""
    producer_name = Link(Chars)
    graph_name = Link(Chars)
    domain = Link(Chars)
    description = Link(Chars)
    graph_description = Link(Chars)
    version = Field(number)
    metadata = Many(Pair)


class Catalog(Record):
    """It lies at the catalog's start."""

    models = Many(Model)
    names = Link(Chars)

    @staticmethod
    def of(f: Writer) -> Catalog:
        return Catalog(f.symbol(CATALOG, True))
