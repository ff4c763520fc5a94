"""One process of `onnxjit serve`: it loads the models, and answers on the socket that it is given.

Its standard input brings the models, and ends when it should stop. Its first line of output is
empty when it is ready, and otherwise says why it cannot start.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from onnxjit.errors import Error, printable
from onnxjit.serving.rules import Rules

_PARTING_SECONDS = 30
"""How long the requests under way may take once the replica has been told to stop."""


Models: TypeAlias = Sequence[tuple[Callable[[], object], Rules]]
"""The function that opens each model, which must pickle, and the model's rules."""


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a console tells the supervisor too
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    status = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)  # what an operator prints must not be taken for the status
    models, handle = pickle.load(sys.stdin.buffer)
    if sys.platform == "win32":
        listener = socket.fromshare(handle)
    else:
        listener = socket.socket(fileno=handle)
    import uvicorn

    from onnxjit.serving.routes import Service

    with status:
        try:
            service = Service([(opener(), rules) for opener, rules in models])
        except Error as error:
            print(" ".join(str(error).split()), file=status)
            return
        quiet: dict[str, Any] = {"access_log": False, "log_level": "error", "server_header": False}
        plain: dict[str, Any] = {"ws": "none", "proxy_headers": False, "lifespan": "off"}
        config = uvicorn.Config(
            service, timeout_graceful_shutdown=_PARTING_SECONDS, **quiet, **plain
        )
        config.load()
        print(file=status)
    server = uvicorn.Server(config)

    def stop_with_the_input() -> None:
        os.read(0, 1)
        server.should_exit = True

    threading.Thread(target=stop_with_the_input, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
