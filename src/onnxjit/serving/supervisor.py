"""Starts the replicas of `onnxjit serve` on one socket, and replaces any that dies."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from onnxjit.errors import Fail
from onnxjit.serving.replica import Models
from onnxjit.serving.rules import STALL_SECONDS

_BACKLOG = 2048
_POLL_SECONDS, _RETRY_SECONDS = 0.1, 1
_START = "from onnxjit.serving.replica import main; main()"

_SILENT_CLIENTS = {
    "TCP_KEEPIDLE": STALL_SECONDS // 2,
    "TCP_KEEPINTVL": STALL_SECONDS // 6,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": STALL_SECONDS * 1000,
}
"""With these the system closes the connection of a client that has vanished, or reads nothing."""


def bind(host: str, port: int) -> socket.socket:
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise Fail(f"Cannot listen on {host}:{port}: {error}. See --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _SILENT_CLIENTS.items():
        with contextlib.suppress(AttributeError, OSError):  # each system has some of them
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener


class Supervisor:
    """Connections wait at the socket while no replica is ready. Leaving `with` stops them all."""

    def __init__(
        self, models: Models, listener: socket.socket, tell: Callable[[str], None]
    ) -> None:
        self._models, self._listener, self._tell = models, listener, tell
        self._metrics = tempfile.TemporaryDirectory(prefix="onnxjit-", ignore_cleanup_errors=True)
        self._replicas: dict[subprocess.Popen[bytes], bool] = {}
        """Each replica, and whether it has become ready."""

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for replica, is_ready in self._replicas.items():
                assert replica.stdin
                (replica.stdin.close if is_ready else replica.kill)()
            for replica in self._replicas:
                replica.wait()
        finally:
            for replica in self._replicas:
                replica.kill()
            self._metrics.cleanup()

    def start(self, count: int) -> None:
        """The first compiles alone, so that the others find the plans in the cache."""
        for size in (1, count - 1):
            for replica in [self._launch() for _ in range(size)]:
                if problem := self._await(replica):
                    raise Fail(problem)

    def keep_alive(self) -> None:
        """It returns only through an exception, such as that of Ctrl-C."""
        while True:
            time.sleep(_POLL_SECONDS)
            for replica in [x for x in self._replicas if x.poll() is not None]:
                from prometheus_client.multiprocess import mark_process_dead

                mark_process_dead(replica.pid, self._metrics.name)  # type: ignore[no-untyped-call]
                if self._replicas.pop(replica):
                    self._tell(
                        f"A replica ended with status {replica.returncode}. Starting another."
                    )
                if problem := self._await(self._launch()):
                    self._tell(problem)
                    time.sleep(_RETRY_SECONDS)

    def _launch(self) -> subprocess.Popen[bytes]:
        replica = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._listener.fileno()] * (sys.platform != "win32"),
            env=os.environ | {"PROMETHEUS_MULTIPROC_DIR": self._metrics.name},
        )
        self._replicas[replica] = False
        assert replica.stdin
        with contextlib.suppress(OSError):  # one that has ended already is found out later
            if sys.platform == "win32":
                handle = self._listener.share(replica.pid)
            else:
                handle = self._listener.fileno()
            pickle.dump((self._models, handle), replica.stdin)
            replica.stdin.flush()
        return replica

    def _await(self, replica: subprocess.Popen[bytes]) -> str:
        """Waits until a replica is ready, and otherwise returns why it is not."""
        assert replica.stdout
        with replica.stdout:
            line = replica.stdout.readline().decode()
        self._replicas[replica] = line.isspace()
        return line.strip() if line else f"A replica ended with status {replica.wait()} on loading."
