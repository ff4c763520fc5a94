"""Finds the exported model that a client passes, and maps its weights.

A file with the size and the time that it had at export is known by a sample of its pages. Any other
may have been edited anywhere, so all of it is read.
"""

from __future__ import annotations

from onnxjit.api.options import DATA_FOLDER
from onnxjit.compiler.dtypes import I32
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.digests import PIECE, digest
from onnxjit.export.library.language import Chars, Field, Native, Record, Words, Writer, number
from onnxjit.export.library.messages import (
    Error,
    Message,
    Quoted,
    allocated,
    compose,
    no_memory,
    refuse,
    release_message,
    say,
)
from onnxjit.export.library.records import Catalog, File, Model
from onnxjit.export.library.state import area
from onnxjit.export.library.systems import system_of
from onnxjit.storage.archive import DIGEST_BYTES

_AGAIN = " Run `onnxjit export` on the model, and copy all of its folder."
_SECOND = 10**6


class Content(Record):
    """An open file, or else the caller's bytes."""

    file = Field(number)
    memory = Field(number)
    """The bytes, or a buffer for a piece of the file."""
    size = Field(number)
    modified = Field(number)


@Native
def cut_to_folder(f: Writer, path: Chars) -> None:
    """Ends the path behind its last separator."""
    end = f.var(0)
    for at in f.range(0, f.c("strlen", path)):
        for separator in system_of(f).SEPARATORS:
            end.set(path[at].eq(ord(separator)).select(at + 1, end.get()))
    path[end.get()] = 0


@Native
def _read(f: Writer, content: Content, offset: Value, count: Value) -> Value:
    f.give(content.memory + offset, content.file < 0)
    done = f.var(0)
    with f.loop():
        f.break_if((at := done.get()) >= count)
        read = system_of(f).read(f, content.file, content.memory + at, count - at, offset + at)
        f.give(0, read < 1)
        done.set(at + read)
    return content.memory


@Native
def open_content(f: Writer, path: Chars, content: Content) -> None:
    content.memory = allocated(f, PIECE)
    content.file = system_of(f).open(f, path)
    with f.when(content.file < 0):
        f.c("free", content.memory)
    refuse(
        content.file < 0,
        Quoted(path),
        " does not exist or cannot be read.",
        code=Error.NO_SUCH_FILE,
    )
    content.size, content.modified = system_of(f).size_and_time(f, content.file)


@Native
def close_content(f: Writer, content: Content) -> None:
    system_of(f).close(f, content.file)
    f.c("free", content.memory)


@Native
def _matches(f: Writer, content: Content, file: File) -> Value:
    """Archives and images keep only the seconds of a time."""
    f.give(0, content.size.ne(file.size))
    f.give(0, digest(f, _read, content, file.size, True).ne(file.sample))
    is_as_old = content.modified.eq(file.modified) | content.modified.eq(
        file.modified // _SECOND * _SECOND
    )
    f.give(1, (content.file >= 0) & is_as_old | file.sample.eq(file.whole))
    return digest(f, _read, content, file.size, False).eq(file.whole)


@Native
def _check_data(f: Writer, path: Chars, file: File) -> None:
    f.check(open_content(f, path, content := Content(f.local(Content.WORDS).at)))
    matches = _matches(f, content, file)
    close_content(f, content)
    differs = "The external data ", Quoted(path), " is not what this library was exported from."
    refuse(matches.eq(0), *differs, _AGAIN, code=Error.FAIL)


@Native
def _check_all_data(f: Writer, model: Model, folder: Chars) -> None:
    """The weights are the library's own, but two models may differ in these files alone."""
    for index in f.range(1, model.files.count):
        file = model.files[index]
        refuse(
            folder.is_null,
            *("The model keeps weights in ", Quoted(file.location)),
            f". Load it by its path, not from bytes, or set {DATA_FOLDER}.",
        )
        path = compose(f, 0, folder, Chars(folder[0].eq(0).select(f.word(""), f.word("/"))))
        status = _check_data(f, say(path, file.location).text, file)
        release_message(f, path)
        f.check(status)


@Native
def recognize(f: Writer, content: Content, name: Chars, folder: Chars, out: Words) -> Message:
    """Gives the model. `name` is for the error, and `folder` has any external data."""
    catalog, status = Catalog.of(f), f.var(0)
    for model in catalog.models:
        with f.when(_matches(f, content, model.files[0]).ne(0)):
            release_message(f, status.get())
            status.set(_check_all_data(f, model, folder))
            out[0] = model
            f.give(0, status.get().eq(0))
    f.check(status.get())
    unknown = " is none of the models in this library, or has changed since they were exported: "
    return compose(f, Error.FAIL, Quoted(name), unknown, catalog.names, ".", _AGAIN)


@Native
def _map(f: Writer, model: Model, path: Chars, out: Words) -> None:
    content = Content(f.local(Content.WORDS).at)
    with f.when((status := open_content(f, path, content)).ne(0)):
        f.leave(say(Message(status), " It has the model's weights.", _AGAIN).at)
    fits = f.var(content.size.eq(model.weights_size))
    with f.when(fits.get()):
        fits.set((end := _read(f, content, content.size - DIGEST_BYTES, DIGEST_BYTES)).ne(0))
        with f.when(fits.get()):
            fits.set(f.c("memcmp", end, model.weights_digest, DIGEST_BYTES, result=I32).eq(0))
    with f.when(fits.get()):
        out[0] = system_of(f).map_file(f, content.file, content.size)
    close_content(f, content)
    refuse(
        content.size < model.weights_size,
        *(Quoted(path), " is truncated, or from another export. It has ", content.size),
        *(" bytes, and should have ", model.weights_size, ".", _AGAIN),
        code=Error.FAIL,
    )
    other = " is damaged, or from another export than this library."
    refuse(~fits.get(), Quoted(path), other, _AGAIN, code=Error.FAIL)
    refuse(out[0].eq(0), "Out of memory: cannot map ", Quoted(path), ".", code=Error.FAIL)


@Native
def map_weights(f: Writer, model: Model, out: Words) -> Value:
    """They lie beside the library, and nowhere else is looked for them."""
    folder = Chars(area(f, "folder").at)
    refuse(folder[0].eq(0), "The library cannot find its own folder.", code=Error.FAIL)
    path = compose(f, 0, folder, model.weights_name)
    f.give(path, path.at.eq(no_memory(f).at))
    status = _map(f, model, path.text, out)
    release_message(f, path)
    return status
