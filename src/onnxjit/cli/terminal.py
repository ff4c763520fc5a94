"""Shows progress on standard error, and keeps reports printable in any encoding."""

from __future__ import annotations

import codecs
import io
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.progress import Progress

from onnxjit.errors import printable

_progress = Console(stderr=True)

_IN_ASCII = {"×": "x", "…": "..."}


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    return _IN_ASCII.get(character, ascii(character)[1:-1]), error.start + 1


def escape_what_cannot_be_shown() -> None:
    """A character that the terminal's encoding lacks is then written as an escape."""
    codecs.register_error("onnxjit", _escape)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="onnxjit")


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def working(what: str) -> AbstractContextManager[object]:
    if _progress.is_terminal:
        return _progress.status(what, spinner="line" if _progress.options.ascii_only else "dots")
    tell(f"{what}...")
    return nullcontext()


def rounds(seconds: float) -> Iterator[None]:
    """Counts at least three rounds. The bar is drawn between them, so that no thread competes."""
    quiet = not _progress.is_terminal
    with Progress(console=_progress, auto_refresh=False, transient=True, disable=quiet) as bar:
        task = bar.add_task("Measuring", total=seconds)
        start = drawn = time.perf_counter()
        count = 0
        while (now := time.perf_counter()) < start + seconds or count < 3:
            if now > drawn + 0.2:
                bar.update(task, completed=now - start, refresh=True)
                drawn = now
            count += 1
            yield
