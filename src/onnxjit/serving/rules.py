"""The limits of a service, and the check that a model can be served under them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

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

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.+ -]*", self.name):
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
