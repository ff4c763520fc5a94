"""Keeps a replica of Ray Serve from listening on every interface.

Serve gives each replica a gRPC port for calls from other deployments. It binds that to `[::]`, also
where the rest of Ray is on loopback, and has no option for it. So this module, alone in the
package, reaches into Ray's private parts.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import ray

_MODULE, _BINDER = "ray.serve._private.replica", "add_port_to_grpc_server"


def bind_to_the_node() -> None:
    """Has this process's replica take its node's address, which is the one that callers dial."""
    if not (bind := getattr(module := sys.modules.get(_MODULE), _BINDER, None)):
        if module:  # without it this is no replica, as in Serve's local testing mode
            warnings.warn(
                f"With Ray {ray.__version__}, a replica's gRPC port may be open on all interfaces.",
                stacklevel=1,
            )
        return
    node = ray.util.get_node_ip_address()
    host = f"[{node}]" if ":" in node else node

    def bind_narrowly(server: Any, address: str) -> Any:
        return bind(server, address.replace("[::]", host))

    setattr(module, _BINDER, bind_narrowly)
