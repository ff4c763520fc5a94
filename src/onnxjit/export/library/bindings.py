"""`OrtIoBinding`: the arguments of `Run`, kept from one run to the next."""

from __future__ import annotations

from onnxjit.compiler.language.ir import Value
from onnxjit.export.library import feeds
from onnxjit.export.library.entries import ENTRIES, does_nothing, entry
from onnxjit.export.library.language import Chars, Field, Native, Record, Words, Writer, number
from onnxjit.export.library.memory import Allocator, MemoryInfo, require_cpu
from onnxjit.export.library.messages import Quoted, allocated, no_memory, refuse
from onnxjit.export.library.records import Model
from onnxjit.export.library.runs import run
from onnxjit.export.library.tensors import Tensor, release_tensor
from onnxjit.export.library.workspaces import Session


class Binding(Record):
    """It holds a reference to each of its tensors."""

    model = Field(Model)
    input_names = Field(Words)
    inputs = Field(Words)
    """These two are by the position of the model's inputs, of which those not bound are null."""
    count = Field(number)
    names = Field(Words)
    targets = Field(Words)
    results = Field(Words)
    """These three are for so many outputs, in the order in which they were bound."""


@Native
def _replace(f: Writer, place: Words, tensor: Tensor) -> None:
    with f.when(tensor.exists):
        tensor.retained()
    release_tensor(f, place[0])
    place[0] = tensor


@entry("CreateIoBinding")
def _create(f: Writer, session: Session, out: Words) -> None:
    inputs, outputs = session.model.inputs, session.model.outputs.count
    out[0] = own = Binding(allocated(f, 8 * (Binding.WORDS + 2 * inputs.count + 3 * outputs)))
    own.model, own.input_names = session.model, own.end
    own.inputs = own.input_names + inputs.count
    own.names = own.inputs + inputs.count
    own.targets = own.names + outputs
    own.results = own.targets + outputs
    for index, port in inputs.numbered():
        own.input_names[index] = port.name


@entry("ClearBoundInputs")
def _clear_inputs(f: Writer, own: Binding) -> None:
    for index in f.range(0, own.model.inputs.count):
        _replace(f, own.inputs + index, 0)


@entry("ClearBoundOutputs")
def _clear_outputs(f: Writer, own: Binding) -> None:
    for index in f.range(0, own.count):
        _replace(f, own.targets + index, 0)
        _replace(f, own.results + index, 0)
    own.count = 0


@entry("ReleaseIoBinding")
def _release(f: Writer, own: Binding) -> None:
    _clear_inputs(f, own)
    _clear_outputs(f, own)
    f.c("free", own)


@entry("BindInput")
def _bind_input(f: Writer, own: Binding, name: Chars, tensor: Tensor) -> None:
    index = feeds.find(own.model.inputs, "input", name.at, f.const(0))
    f.check(feeds.check_input(f, own.model.inputs[index], tensor))
    _replace(f, own.inputs + index, tensor)


@Native
def _bind(f: Writer, own: Binding, name: Chars, target: Value) -> None:
    ports, at = own.model.outputs, f.var(own.count)
    known = ports[feeds.find(ports, "output", name.at, own.count)].name
    for index in f.range(0, own.count):
        at.set(own.names[index].eq(known.at).select(index, at.get()))
    own.count, own.names[at.get()] = own.count.max(at.get() + 1), known
    _replace(f, own.targets + at.get(), target)
    _replace(f, own.results + at.get(), target)


@entry("BindOutput")
def _bind_output(f: Writer, own: Binding, name: Chars, tensor: Tensor) -> Value:
    return _bind(f, own, name, tensor)


@entry("BindOutputToDevice")
def _bind_output_to_device(f: Writer, own: Binding, name: Chars, info: MemoryInfo) -> Value:
    """Each run then gives a new tensor."""
    require_cpu(info)
    return _bind(f, own, name, 0)


ENTRIES["SynchronizeBoundInputs"] = ENTRIES["SynchronizeBoundOutputs"] = does_nothing


@entry("RunWithBinding")
def _run(f: Writer, session: Session, options: Value, own: Binding) -> Value:
    for index in f.range(0, own.count):
        _replace(f, own.results + index, own.targets[index])
    given = own.input_names, own.inputs, own.model.inputs.count
    return run(f, session, options, *given, own.names, own.count, own.results)


@entry("GetBoundOutputValues")
def _get_values(f: Writer, own: Binding, allocator: Allocator, out: Words, count: Words) -> None:
    out[0] = count[0] = 0
    f.give(0, own.count.eq(0))
    for index in f.range(0, own.count):
        name = Quoted(Chars(own.names[index]))
        refuse(own.results[index].eq(0), "Output ", name, " has no value until a run succeeds.")
    out[0] = values = Words(allocator.take(8 * own.count))
    count[0] = own.count
    for index in f.range(0, own.count):
        values[index] = Tensor(own.results[index]).retained()


@entry("GetBoundOutputNames")
def _get_names(
    f: Writer, own: Binding, allocator: Allocator, text: Words, lengths: Words, count: Words
) -> None:
    """The names follow each other, with nothing in between."""
    text[0] = lengths[0] = count[0] = 0
    f.give(0, own.count.eq(0))
    each, total = Words(allocator.take(8 * own.count)), f.var(1)
    for index in f.range(0, own.count):
        each[index] = f.c("strlen", own.names[index])
        total.set(total.get() + each[index])
    with f.when((joined := Chars(f.call(allocator.allocate, allocator.at, total.get()))).is_null):
        allocator.give_back(each.at)
        f.leave(no_memory(f).at)
    joined[0] = 0
    for index in f.range(0, own.count):
        f.c("strcat", joined, own.names[index])
    text[0], lengths[0], count[0] = joined, each, own.count
