"""Launches kernels whose one parameter is a block of words: one by one, or all as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.cuda.driver import Driver
from onnxjit.plan.records import Array


class KernelLaunch(NamedTuple):
    function: cu.CUfunction
    blocks: int
    """The number of thread blocks. With 0, the launch is left out."""
    threads: int
    words: slice


class KernelParams:
    """The words of many kernels. The driver copies those of one during the call that takes them."""

    def __init__(self, words: Array) -> None:
        self.words, self._pointer = words, np.zeros(1, np.uint64)

    def of(self, kernel: KernelLaunch) -> int:
        """A kernel's `kernelParams`, which stay valid until the next call."""
        self._pointer[0] = address_of(self.words) + 8 * kernel.words.start
        return address_of(self._pointer)


def launch(
    driver: Driver, stream: cu.CUstream, kernel: KernelLaunch, arguments: KernelParams
) -> None:
    if kernel.blocks > 0:
        shape = kernel.blocks, 1, 1, kernel.threads, 1, 1
        driver.call(cu.cuLaunchKernel, kernel.function, *shape, 0, stream, arguments.of(kernel), 0)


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
        """`follows` has the kernels that each must wait for, and `code` owns their functions."""
        self._driver, self._words = driver, arguments.words
        self._nodes: dict[int, tuple[cu.CUgraphNode, KernelLaunch]] = {}
        # Changing a node's arguments takes the graph that it came from, so that is kept too.
        graph = driver.call(cu.cuGraphCreate, 0)
        driver.on_release(self, _destroy, cu.cuGraphDestroy, graph, code)
        ends: list[set[int]] = []
        for position, (kernel, earlier) in enumerate(zip(kernels, follows, strict=True)):
            ends.append({end for one in earlier for end in ends[one]})
            if kernel.blocks > 0:
                after = [self._nodes[end][0] for end in sorted(ends[-1])]
                described = _described(kernel, arguments)
                node = driver.call(cu.cuGraphAddKernelNode, graph, after, len(after), described)
                self._nodes[position], ends[-1] = (node, kernel), {position}
        self._runnable = driver.call(cu.cuGraphInstantiate, graph, 0)
        driver.on_release(self, _destroy, cu.cuGraphExecDestroy, self._runnable, code)

    def fits(self, kernels: Sequence[KernelLaunch]) -> bool:
        """Whether the graph has a node for just those launches that are not empty."""
        return list(self._nodes) == [i for i, kernel in enumerate(kernels) if kernel.blocks > 0]

    def update(self, kernels: Sequence[KernelLaunch], arguments: KernelParams) -> None:
        """Updates the kernels whose arguments or grids have changed, which are few if inputs have
        moved or a cache has grown."""
        changes = np.concatenate([[0], np.cumsum(arguments.words != self._words)]).tolist()
        for position, (node, old) in self._nodes.items():
            kernel = kernels[position]
            if (
                changes[kernel.words.stop] > changes[kernel.words.start]
                or kernel.blocks != old.blocks
            ):
                self._nodes[position] = node, kernel
                described = _described(kernel, arguments)
                self._driver.call(
                    cu.cuGraphExecKernelNodeSetParams, self._runnable, node, described
                )
        self._words = arguments.words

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
    return node
