"""The limits of a service, and the check that a model can be served under them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from onnxjit.api.arguments import whole_number
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Interface, Port
from onnxjit.serving import batching, protocol

STALL_SECONDS = 60
"""How long a client may leave its answer unread. It holds its place in the queue meanwhile."""


@dataclass(frozen=True)
class Rules:
    name: str
    max_batch: int
    batch_wait_ms: float
    max_queue: int
    max_request_mb: float
    stuck_after_s: float = 60
    version: str = "1"
    speaks_openai: bool = False
    """Its requests then name it in their bodies, so its name may be such as `owner/model:8b`."""

    def __post_init__(self) -> None:
        form = r".+" if self.speaks_openai else r"\w[\w.+ -]*"
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and re.fullmatch(form, name)):
            raise InvalidArgument(
                f"{self.name!r} cannot name a model in a URL. Give a name of letters and digits."
            )
        batch, queue = (whole_number(x, getattr(self, x)) for x in ("max_batch", "max_queue"))
        if not 1 <= batch <= queue:
            raise InvalidArgument(f"A batch of {batch} must be from 1 to the queue's {queue}.")
        if not (0 <= self.batch_wait_ms < math.inf and 0 < self.max_request_mb < 1 << 20):
            raise InvalidArgument("The wait for a batch and a request's size must be positive.")
        if not self.stuck_after_s > 0:
            raise InvalidArgument("The time after which a model is stuck must be positive.")

    @property
    def most_bytes(self) -> int:
        return int(self.max_request_mb * (1 << 20))


@dataclass(frozen=True)
class LanguageRules:
    """The limits of a language model's scheduler. None leaves one to the scheduler."""

    max_batch: int | None
    cache_mb: float | None
    speculate: bool

    def __post_init__(self) -> None:
        if self.cache_mb is not None and not 0 < self.cache_mb < 1 << 30:
            raise InvalidArgument("The size of a language model's cache must be positive.")

    def arguments(self) -> dict[str, Any]:
        """Those of `LanguageModel`."""
        size = None if self.cache_mb is None else int(self.cache_mb * (1 << 20))
        batch = {"most_sequences": self.max_batch} if self.max_batch else {}
        return {"cache_bytes": size, "speculate": self.speculate, **batch}


def served_outputs(interface: Interface, rules: Rules) -> list[Port]:
    """The outputs that the service returns. It raises for a model that cannot be served."""
    every = dict.fromkeys(interface.outputs)
    outputs = [x for x in every if protocol.can_carry(x) or not x.type.startswith("tensor")]
    for port in (*interface.inputs, *([] if outputs else interface.outputs)):
        if not protocol.can_carry(port):
            raise InvalidArgument(f"The protocol has no type for {port.name!r}, a {port.type}.")
    if rules.max_batch > 1:
        batching.check_can_batch(interface)
    return outputs
