"""Starts a worker process, and sends it commands in order.

One thread does all reading and writing. So an interrupt never cuts a message in two, and sending
never blocks, not even from the garbage collector.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing.spawn
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from onnxjit.errors import Fail, Unavailable, printable
from onnxjit.plan.records import Array

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from onnxjit.devices.webgpu.worker.commands import serve; serve()"
)
_PIPE_BYTES = 1 << 20
_LONGEST_CAUSE = 600


class _Message(NamedTuple):
    command: tuple[Any, ...]
    sent: Sequence[Array] = ()
    """The bytes that follow the command."""
    answer: Future[Any] | None = None
    received: Sequence[Array] = ()
    """The arrays for the bytes that follow the answer."""


class Driver:
    """A worker, whose methods are named in `worker/commands.py`."""

    def __init__(self, name: str) -> None:
        if getattr(sys, "frozen", False):
            raise Unavailable("it starts a Python process, which a frozen application cannot.")
        self.name, self.loss = name, ""
        """Once the worker has ended, the error that all commands give."""
        self._parent, self.numbers = os.getpid(), itertools.count(1)
        self._messages = queue.SimpleQueue[_Message | None]()
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self.process = subprocess.Popen(
                [multiprocessing.spawn.get_executable(), "-I", "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, "RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C is for this process alone
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                pipesize=_PIPE_BYTES,
            )
            self._thread = threading.Thread(target=self._relay, name="onnxjit-webgpu", daemon=True)
            self._thread.start()
        except (OSError, RuntimeError) as error:
            raise Unavailable(f"its worker process does not start: {error}.") from error

    @property
    def is_lost(self) -> bool:
        return bool(self.loss) or os.getpid() != self._parent or self.process.poll() is not None

    def post(self, *command: Any, sent: Sequence[Array] = ()) -> None:
        """Sends a command that has no answer. The arrays must stay as they are until it is sent."""
        self._require_worker()
        self._messages.put(_Message(command, sent))

    def ask(self, *command: Any, received: Sequence[Array] = ()) -> Future[Any]:
        self._require_worker()
        self._messages.put(_Message(command, (), answer := Future[Any](), received))
        return answer

    def call(self, *command: Any, received: Sequence[Array] = ()) -> Any:
        return self.ask(*command, received=received).result()

    def flush(self) -> None:
        """Waits until all commands have been sent."""
        self.call()

    def number_for(self, owner: object) -> int:
        """A number for an object of the worker, which is released when `owner` is dropped."""
        release = _Message(("release", number := next(self.numbers)))
        weakref.finalize(owner, self._messages.put, release).atexit = False
        return number

    def close(self) -> None:
        self._messages.put(None)
        self._thread.join()

    def _require_worker(self) -> None:
        if os.getpid() != self._parent:
            raise Unavailable(
                f"Cannot use what was made on {self.name} before a fork. Open the session in the "
                "new process."
            )
        if self.loss:
            raise Fail(self.loss)

    def _relay(self) -> None:
        """After a loss it stays, to fail what other threads were just about to send."""
        while message := self._messages.get():
            if not self.loss:
                try:
                    self._exchange(message)
                except (OSError, EOFError, pickle.UnpicklingError):
                    self.loss = (
                        f"{self.name} was lost: {self._end()} What was on it is gone. A new "
                        "session opens the device again."
                    )
            if message.answer and not message.answer.done():
                message.answer.set_exception(Fail(self.loss))
            del message
        if not self.loss:
            self._end()
            self.loss = f"{self.name} was closed."

    def _exchange(self, message: _Message) -> None:
        command, sent, answer, received = message
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        problem = result = None
        if command:
            requests.write(pickle.dumps((bool(answer), command)))
            requests.writelines(array.data for array in sent)
            requests.flush()
        if command and answer:
            problem, result = pickle.load(replies)
            _fill(received, replies)
        if answer and problem:
            answer.set_exception(Fail(f"{problem[0]} on {self.name}: {problem[1]}"))
        elif answer:
            answer.set_result(result)

    def _end(self) -> str:
        """Ends the worker, and gives its last words."""
        with contextlib.suppress(OSError), self.process:
            self.process.kill()
        with self._log as log:
            log.seek(0)
            words = " ".join(log.read().decode(errors="replace").split())[-_LONGEST_CAUSE:]
        return printable(words or f"its worker process ended with {self.process.returncode}.")


def _fill(arrays: Sequence[Array], pipe: Any) -> None:
    if any(pipe.readinto(array.data) < array.size for array in arrays):
        raise EOFError
