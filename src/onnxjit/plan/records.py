"""The records that make up a plan."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from onnxjit.plan.dims import Dim, Shape, symbol

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

Text: TypeAlias = tuple[str | Dim, ...]
"""Words for people, with sizes among them that may only be known in a run."""

THREADS = symbol("threads", hint=4)
"""Sizes blocks of work. It never decides the order of a sum."""


@dataclass(frozen=True)
class Guard:
    """Something about sizes that the compiler assumed: `dim <relation> 0`."""

    dim: Dim
    relation: Literal["==", "!=", ">="]


class Space(enum.Enum):
    """The classes of memory."""

    WEIGHT = "weight"  # packed once, shared by all runs
    ARENA = "arena"  # temporaries, which share bytes by lifetime
    EXTERNAL = "external"  # bound for each run
    FAULTS = "faults"  # where kernels report bad indices: see `IndexCheck`


@dataclass(frozen=True)
class Region:
    """Where a kernel's operand starts: `offset` bytes into a buffer."""

    space: Space
    index: int
    offset: Dim


@dataclass(frozen=True)
class External:
    """A value that the runtime holds as a Python object: it enters, leaves or meets a host task.

    Without a dtype, it is something that only host tasks handle, such as a sequence.
    """

    dtype: DType | None
    shape: Shape
    symbols: tuple[str, ...] = ()
    """For a feed or a host result, the symbol that each axis gives its size to."""


@dataclass(frozen=True)
class Signature:
    """A kernel's entry in its module's function table."""

    name: str
    symbol: str
    buffers: int
    scalars: int


@dataclass(frozen=True)
class ModuleCode:
    """The kernels of a plan, as one relocatable object for each function."""

    objects: tuple[bytes, ...]
    functions: tuple[Signature, ...]
    pool: bytes
    """The thread pool's object. The first one that a process loads serves all its plans."""


@dataclass(frozen=True)
class KernelTask:
    """One launch: `items` independent pieces of work, which threads share."""

    function: str
    bindings: tuple[Region, ...]
    scalars: tuple[Dim, ...]
    items: Dim
    """With none, as for padding that turns out to be 0 wide, the kernel is not called."""
    scratch: Dim
    """Bytes that each thread needs for itself."""
    flops: Dim
    """The multiplies and adds of a contraction or window, done the direct way."""
    effort: Dim
    """A rough cost in the same unit, with the elementwise work counted in."""
    engine: str
    nodes: tuple[str, ...]
    detail: Text


@dataclass(frozen=True)
class HostTask:
    """One ONNX node that runs in Python. Inputs and outputs are indices of externals."""

    model: bytes
    """A serialized model that holds just this node."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    node: str
    operator: str
    reason: str
    sources: tuple[str, ...]
    """The model's inputs that it depends on."""


@dataclass(frozen=True)
class Segment:
    """Kernels that replay without Python, then a host task whose results may define new sizes."""

    guards: tuple[Guard, ...]
    allocations: tuple[int, ...]
    """The externals that these kernels are the first to write."""
    arena: Dim
    kernels: tuple[KernelTask, ...]
    host: HostTask | None


@dataclass(frozen=True)
class IndexCheck:
    """A range check in a kernel.

    Each has two int64 words of the fault buffer. When it fails, it stores 1 and the index there,
    and carries on with index 0.
    """

    node: str
    sources: tuple[str, ...]
    size: Dim


@dataclass(frozen=True, eq=False)
class Plan:
    """A compiled model, valid for the feeds that pass its guards."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    externals: tuple[External, ...]
    constants: Mapping[int, Any]
    """Externals whose value is part of the model."""
    fixed: Mapping[str, Array]
    """Inputs whose values were compiled in, because they decide shapes."""
    weights: tuple[Array, ...]
    """Kernels read each in C order. They may be strided views, which uploading packs."""
    module: ModuleCode
    segments: tuple[Segment, ...]
    checks: tuple[IndexCheck, ...]
