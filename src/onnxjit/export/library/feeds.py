"""Checks the names, types and shapes of a run's tensors, and notes them in its workspace."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Items, Native, Words, Writer
from onnxjit.export.library.messages import Error, Message, Quoted, Sizes, compose, refuse, say
from onnxjit.export.library.records import NONE, Port, Shared
from onnxjit.export.library.tensors import Tensor, type_name
from onnxjit.export.library.workspaces import Workspace


@Native
def position_of(f: Writer, listed: Value, name: Chars, guess: Value) -> int:
    """The position of a name among ports, or `NONE`. Callers mostly keep the model's order."""
    ports = Items[Port](listed, Port)
    f.give(NONE, name.is_null)
    for step in f.range(0, ports.count):
        index = (guess + step) % ports.count
        f.give(index, f.same_text(ports[index].name, name))
    return NONE


@Native
def _unknown(f: Writer, listed: Value, name: Chars, kind: Chars) -> Message:
    shown = Quoted(Chars(name.is_null.select(f.word("(null)"), name.at)))
    status = compose(f, Error.INVALID_ARGUMENT, "The model has no ", kind, " ", shown, ". It has")
    for index, port in Items[Port](listed, Port).numbered():
        say(status, Chars(index.eq(0).select(f.word(" "), f.word(", "))), Quoted(port.name))
    return say(status, ".")


def find(ports: Items[Port], kind: str, name: Value, guess: Value) -> Value:
    """The position of a port. If there is none of that name, the function returns a status."""
    f = ports.f
    with f.when((index := position_of(f, ports, name, guess)).eq(NONE)):
        f.leave(_unknown(f, ports, name, kind))
    return index


@Native
def check_input(f: Writer, port: Port, tensor: Tensor) -> None:
    """As in ONNX Runtime, what is declared as a scalar may have any shape."""
    named = "Input ", Quoted(port.name)
    with f.when(tensor.type.ne(port.type)):
        types = type_name(port.type), "), but is tensor(", type_name(tensor.type)
        f.leave(compose(f, Error.INVALID_ARGUMENT, *named, " must be tensor(", *types, ").").at)
    f.give(0, port.rank < 1)
    needs = *named, " has shape ", tensor.shape, ", but the model needs "
    declared = ": ", Sizes(port.rank, port.sizes.items), "."
    refuse(tensor.rank.ne(port.rank), *needs, "rank ", port.rank, *declared)
    for axis, size in port.sizes.numbered():
        differs = size.ne(NONE) & size.ne(tensor.sizes[axis])
        refuse(differs, *needs, "size ", size, " on axis ", axis, *declared)


@Native
def take_inputs(f: Writer, own: Workspace, names: Words, tensors: Words, count: Value) -> None:
    ports = own.session.model.inputs
    for index in f.range(0, ports.count):
        own.feeds[index] = 0
    refuse(count.ne(0) & (names.is_null | tensors.is_null), "The inputs or their names are null.")
    for at in f.range(0, count):
        index = find(ports, "input", names[at], at)
        own.feeds[index] = tensor = Tensor(tensors[at])
        with f.when(tensor.exists):
            f.check(check_input(f, ports[index], tensor))
    for index, port in ports.numbered():
        is_missing = port.is_required.ne(0) & own.feeds[index].eq(0)
        refuse(is_missing, "The required input ", Quoted(port.name), " is missing from the feed.")


@Native
def take_outputs(f: Writer, own: Workspace, names: Words, tensors: Words, count: Value) -> None:
    model = own.session.model
    for index in f.range(0, model.outputs.count):
        own.targets[index] = 0
    refuse((count < 1) | names.is_null | tensors.is_null, "A run must ask for an output.")
    for at in f.range(0, count):
        own.targets[find(model.outputs, "output", names[at], at)] = tensors[at]
    for index in f.range(0, model.outputs.count):
        with f.when((target := Tensor(own.targets[index])).exists):
            others = f.var(0 - target.overlaps(target).to(I64))
            for at in f.range(0, model.inputs.count + model.outputs.count):  # targets follow feeds
                with f.when((other := Tensor(own.feeds[at])).exists):
                    others.set(others.get() + target.overlaps(other).to(I64))
            own.neighbours[index] = others.get()


@Native
def count_in_place(f: Writer, own: Workspace, listed: Value) -> Value:
    """How many of these states have one memory for their input and output, and for no more."""
    count = f.var(0)
    for state in Items[Shared](listed, Shared):
        fed, target = Tensor(own.feeds[state.input]), Tensor(own.targets[state.output])
        with f.when(fed.exists & target.exists):
            is_same = target.data.eq(fed.data) & target.has(fed.type, fed.shape)
            count.set(count.get() + (is_same & own.neighbours[state.output].eq(1)).to(I64))
    return count.get()
