"""Opens and releases sessions, and tells what their models declare."""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.api.options import DATA_FOLDER
from onnxjit.compiler.dtypes import U64
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library import recognition
from onnxjit.export.library.entries import ENTRIES, does_nothing, entry, getter
from onnxjit.export.library.language import Chars, Native, Pointer, Words, Writer
from onnxjit.export.library.memory import Allocator, cpu_memory, give_text
from onnxjit.export.library.messages import Error, allocated, refuse
from onnxjit.export.library.options import Options, look_up
from onnxjit.export.library.recognition import Content
from onnxjit.export.library.records import NONE, Model, Port
from onnxjit.export.library.state import state
from onnxjit.export.library.systems import system_of
from onnxjit.export.library.systems.base import PATH_BYTES
from onnxjit.export.library.tensors import TypeInfo, give_type_info
from onnxjit.export.library.workers import join_pool, leave_pool
from onnxjit.export.library.workspaces import Session, Workspace, free_workspace


@Native
def _open(
    f: Writer,
    environment: Options,
    content: Content,
    name: Chars,
    folder: Value,
    options: Options,
    out: Words,
) -> None:
    platform, level = f.unit.platform, state(f).level
    refuse(
        level.eq(NONE),
        f"This processor lacks instructions that the library needs, which is for {platform}. "
        "Run `onnxjit export` with a lower level in --target.",
        code=Error.FAIL,
    )
    named = look_up(f, options, DATA_FOLDER)
    f.check(
        recognition.recognize(
            f, content, name, named.eq(0).select(folder, named), found := f.local(1)
        )
    )
    session, threads = Session(allocated(f, 8 * Session.WORDS)), f.var(0)
    session.model = found[0]
    with f.when(
        (status := recognition.map_weights(f, found[0], session.place_of("weights"))).ne(0)
    ):
        f.c("free", session)
        f.leave(status)
    with f.when(options.exists):
        threads.set(options.takes_global_threads.ne(0).select(environment.threads, options.threads))
    session.build, session.threads = session.model.builds[level], join_pool(f, threads.get())
    session.key, out[0] = system_of(f).nanoseconds(f) + session.at, session


@entry("CreateSession")
def _create(f: Writer, environment: Options, given: Pointer, options: Value, out: Words) -> Value:
    path, content = Chars(allocated(f, 2 * PATH_BYTES)), Content(f.local(Content.WORDS).at)
    system_of(f).copy_path(f, given, path)
    recognition.cut_to_folder(f, folder := f.c("strcpy", path + PATH_BYTES, path))
    status = f.var(recognition.open_content(f, path, content))
    with f.when(status.get().eq(0)):
        status.set(_open(f, environment, content, path, folder, options, out))
        recognition.close_content(f, content)
    f.c("free", path)
    return status.get()


@entry("CreateSessionFromArray")
def _create_from_bytes(
    f: Writer, environment: Options, given: Pointer, size: Value, options: Value, out: Words
) -> Value:
    content = Content(f.local(Content.WORDS).at)
    content.file, content.memory, content.size = NONE, given, size
    return _open(f, environment, content, "the model's bytes", 0, options, out)


@entry("CreateSessionWithPrepackedWeightsContainer")
def _create_with_container(
    f: Writer, environment: Value, path: Value, options: Value, container: Value, out: Value
) -> Value:
    """Sessions share their weights anyway."""
    return _create(f, environment, path, options, out)


@entry("CreateSessionFromArrayWithPrepackedWeightsContainer")
def _create_from_bytes_with_container(
    f: Writer, environment: Value, given: Value, size: Value, options: Value, _: Value, out: Value
) -> Value:
    return _create_from_bytes(f, environment, given, size, options, out)


@entry("ReleaseSession")
def _release(f: Writer, session: Session) -> None:
    with f.loop():
        f.break_if((idle := Workspace(session.idle)).is_null)
        session.idle = idle.next
        free_workspace(f, idle)
    system_of(f).unmap_file(f, session.weights, session.model.weights_size)
    f.c("free", session)
    leave_pool(f)


# Inputs and outputs


def _describe(kind: str, ports_of: Callable[[Model], tuple[Port, Value]]) -> None:
    """The entries for one kind of port. `ports_of` gives the first of them, and their count."""

    def port_at(session: Session, index: Value) -> Port:
        first, count = ports_of(session.model)
        refuse(
            index.bits(U64) >= count.bits(U64), f"There is no {kind} ", index, ", of ", count, "."
        )
        return first[index]

    @entry(f"SessionGet{kind}Count")
    def get_count(f: Writer, session: Session, out: Words) -> None:
        out[0] = ports_of(session.model)[1]

    @entry(f"SessionGet{kind}Name")
    def get_name(
        f: Writer, session: Session, index: Value, allocator: Allocator, out: Words
    ) -> Value:
        return give_text(f, port_at(session, index).name, allocator, out)

    @entry(f"SessionGet{kind}TypeInfo")
    def get_type_info(f: Writer, session: Session, index: Value, out: Words) -> None:
        port = port_at(session, index)
        f.check(give_type_info(f, port.type, port.rank, port.sizes.items, out))
        for axis, name in port.size_names.numbered():
            TypeInfo(out[0]).names[axis] = name.text


_describe("Input", lambda model: (model.inputs[0], model.plain_inputs))
_describe("Output", lambda model: (model.outputs[0], model.outputs.count))
_describe(
    "OverridableInitializer",
    lambda model: (model.inputs[model.plain_inputs], model.inputs.count - model.plain_inputs),
)


@entry("SessionGetMemoryInfoForInputs", "SessionGetMemoryInfoForOutputs")
def _get_memory_infos(f: Writer, session: Session, out: Words, count: Value) -> None:
    for index in f.range(0, count):
        out[index] = cpu_memory(f)


# Metadata. Its handle is the model's record in the catalog.

getter("SessionGetModelMetadata", Session, "model")
getter("ModelMetadataGetVersion", Model, "version")
ENTRIES["ReleaseModelMetadata"] = does_nothing


def _text_getter(field: str) -> None:
    @entry(f"ModelMetadataGet{field.title().replace('_', '')}")
    def get(f: Writer, model: Model, allocator: Allocator, out: Words) -> Value:
        return give_text(f, getattr(model, field), allocator, out)


for _field in ("producer_name", "graph_name", "domain", "description", "graph_description"):
    _text_getter(_field)


@entry("ModelMetadataLookupCustomMetadataMap")
def _look_up(f: Writer, model: Model, allocator: Allocator, key: Chars, out: Words) -> None:
    out[0] = 0
    for pair in model.metadata:
        with f.when(f.same_text(pair.key, key)):
            f.leave(give_text(f, pair.value, allocator, out))


@entry("ModelMetadataGetCustomMetadataMapKeys")
def _get_keys(f: Writer, model: Model, allocator: Allocator, out: Words, count: Words) -> None:
    out[0], count[0] = 0, model.metadata.count
    f.give(0, count[0].eq(0))
    keys = Words(allocator.take(8 * count[0]))
    for index, pair in model.metadata.numbered():
        with f.when((status := give_text(f, pair.key, allocator, keys + index)).ne(0)):
            for earlier in f.range(0, index):
                allocator.give_back(keys[earlier])
            allocator.give_back(keys.at)
            f.leave(status)
    out[0] = keys
