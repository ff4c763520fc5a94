"""Runs the program of `onnxjit exec`, and says at its end if nothing has used the alias.

    python launcher.py VARIABLE NAME PROGRAM ARGUMENT...

It lives as long as the program does, so it imports nothing of onnxjit. The program gets its signals
and its open files, and it ends in the way that the program did.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

_UNUSED = (
    "Warning: the alias was not used, since no Python under {!r} got onnxjit for `import "
    "onnxruntime`. A native program keeps its own ONNX Runtime. A Python must have onnxjit "
    "installed, and must read PYTHONPATH, which -I and -E prevent."
)

_SET_PARENT_DEATH_SIGNAL = 1


@contextlib.contextmanager
def _marker(variable: str) -> Iterator[Callable[[], bool]]:
    """Lists an empty file in the variable, for the alias to touch. It yields a function that tells
    whether the file is known to be untouched."""
    try:
        descriptor, path = tempfile.mkstemp(prefix="onnxjit-")
    except OSError:  # as in a container with no folder to write to
        yield lambda: False
        return
    os.close(descriptor)
    os.chmod(path, 0o622)  # the program may become another user
    os.utime(path, (0, 0))
    untouched = os.stat(path).st_mtime
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), path]))
    try:
        yield lambda: os.path.exists(path) and os.stat(path).st_mtime == untouched
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


if sys.platform == "win32":

    def _status_of(line: list[str]) -> int:
        with subprocess.Popen(line) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console tells the child too
        return child.returncode

else:
    _FROM_TERMINALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
    _AWAITED = {signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
    _AWAITED |= {signal.SIGCHLD, *_FROM_TERMINALS}

    def _next_signal() -> tuple[int, bool]:
        """The signal, and whether a terminal has sent it, which tells the program as well."""
        if sys.platform == "darwin":  # it does not name the sender
            number = signal.sigwait(_AWAITED)
            return number, number in _FROM_TERMINALS and any(map(os.isatty, range(3)))
        found = signal.sigwaitinfo(_AWAITED)
        return found.si_signo, found.si_signo in _FROM_TERMINALS and found.si_code > 0

    def _status_of(line: list[str]) -> int:
        """The exit status, or the negated number of the signal that ended the program."""
        signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored signal may be dropped
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
            if sys.platform == "linux":  # SIGKILL cannot be passed on, so the kernel does it
                import ctypes

                ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))

        child = subprocess.Popen(line, close_fds=False, preexec_fn=prepare)
        while True:
            number, from_terminal = _next_signal()
            if number != signal.SIGCHLD and not from_terminal:
                with contextlib.suppress(PermissionError):
                    os.kill(child.pid, number)
            # The first process of a container also inherits every orphan.
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child.pid:
                    child.returncode = os.waitstatus_to_exitcode(ended[1])
                    return child.returncode


def _end_by(number: int) -> None:
    """A shell stops a loop only if its command died of the signal."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's own dump is the one to keep
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    sys.exit(128 + number)  # the first process of a container cannot signal itself


def main(variable: str, name: str, *line: str) -> None:
    with _marker(variable) as is_untouched:
        try:
            status = _status_of(list(line))
        except OSError as error:
            sys.exit(f"Error: Cannot run {name!r}: {error.strerror}.")
        if is_untouched():
            with contextlib.suppress(OSError):
                print(_UNUSED.format(name), file=sys.stderr, flush=True)
    if status < 0:
        _end_by(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
