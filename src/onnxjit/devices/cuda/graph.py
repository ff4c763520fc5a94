"""Launches kernels that take a block of words and a phase: one by one, or all as a CUDA graph."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.cuda.driver import Driver
from onnxjit.plan.records import Array


class KernelLaunch(NamedTuple):
    """One launch of a task's kernel."""

    task: int
    function: cu.CUfunction
    blocks: int
    """The grid, which has one axis."""
    threads: int
    shared: int
    """The bytes of dynamic shared memory."""
    words: slice
    phase: int


class KernelParams:
    """The words of many kernels. The driver copies those of one during the call that takes them."""

    def __init__(self, words: Array) -> None:
        self.words, self._pointers = words, np.zeros(3, np.uint64)
        self._start, self._address = address_of(words), address_of(self._pointers)
        self._pointers[1] = self._address + 16

    def of(self, kernel: KernelLaunch) -> int:
        """A kernel's `kernelParams`, which stay valid until the next call."""
        self._pointers[::2] = self._start + 8 * kernel.words.start, kernel.phase
        return self._address


def launch(
    driver: Driver, stream: cu.CUstream, kernel: KernelLaunch, arguments: KernelParams
) -> None:
    shape = kernel.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared
    driver.call(cu.cuLaunchKernel, kernel.function, *shape, stream, arguments.of(kernel), 0)


class CudaGraph:
    """An instantiated CUDA graph. One thread uses it at a time, within `with driver:`."""

    def __init__(
        self,
        driver: Driver,
        kernels: Sequence[KernelLaunch],
        follows: Iterable[Iterable[int]],
        arguments: KernelParams,
        code: object,
    ) -> None:
        """`follows` has the tasks that each task must wait for, and `code` owns their functions."""
        self._driver, self._words = driver, arguments.words
        self._nodes: list[cu.CUgraphNode] = []
        self._kernels = kernels
        # Changing a node's arguments takes the graph that it came from, so that is kept too.
        graph = driver.call(cu.cuGraphCreate, 0)
        driver.on_release(self, _destroy, cu.cuGraphDestroy, graph, code)
        ends: list[set[int]] = []
        waiting = collections.deque(kernels)
        for task, earlier in enumerate(follows):
            ends.append({end for one in earlier for end in ends[one]})
            while waiting and waiting[0].task == task:
                after = [self._nodes[end] for end in sorted(ends[-1])]
                described = _described(waiting.popleft(), arguments)
                node = driver.call(cu.cuGraphAddKernelNode, graph, after, len(after), described)
                ends[-1] = {len(self._nodes)}
                self._nodes.append(node)
        self._runnable = driver.call(cu.cuGraphInstantiate, graph, 0)
        driver.on_release(self, _destroy, cu.cuGraphExecDestroy, self._runnable, code)

    def fits(self, kernels: Sequence[KernelLaunch]) -> bool:
        """Whether the graph has a node for each of these launches, and no other."""
        return [x[:2] for x in kernels] == [x[:2] for x in self._kernels]

    def update(self, kernels: Sequence[KernelLaunch], arguments: KernelParams) -> None:
        """Updates the kernels whose arguments or grids have changed, which are few if inputs have
        moved or a cache has grown."""
        changes = np.concatenate([[0], np.cumsum(arguments.words != self._words)]).tolist()
        for node, old, kernel in zip(self._nodes, self._kernels, kernels, strict=True):
            if (
                changes[kernel.words.stop] > changes[kernel.words.start]
                or kernel.blocks != old.blocks
            ):
                described = _described(kernel, arguments)
                self._driver.call(
                    cu.cuGraphExecKernelNodeSetParams, self._runnable, node, described
                )
        self._words, self._kernels = arguments.words, kernels

    def launch(self, stream: cu.CUstream) -> None:
        self._driver.call(cu.cuGraphLaunch, self._runnable, stream)


def _destroy(function: Callable[[object], object], handle: object, code: object) -> None:
    """Destroys the graph. It holds `code` so that the functions outlive the graph."""
    function(handle)


def _described(kernel: KernelLaunch, arguments: KernelParams) -> cu.CUDA_KERNEL_NODE_PARAMS:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = kernel.function, arguments.of(kernel)
    node.gridDimX, node.gridDimY, node.gridDimZ = kernel.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = kernel.threads, 1, 1
    node.sharedMemBytes = kernel.shared
    return node
