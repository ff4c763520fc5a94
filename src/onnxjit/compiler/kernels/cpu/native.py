"""The engine `native`: packs the block of a user's native operator, and calls the operator.

`include/onnxjit_op.h` describes the block. All that does not depend on the run is a weight.
"""

from __future__ import annotations

import struct

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from onnxjit.compiler.dtypes import I32, I64, U8, U32
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import Arguments, Launch, Local, Size, Strided, value
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Buffer, NativeCall
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_HEADER = struct.Struct("=IIIQ")
_EXTENSION_ADDRESS = 12
_EXTENSION_VERSION = 1
_CHUNK = 16


@frozen()
class NativeKernel:
    function: Strided
    pattern: Strided
    length: Size
    tensors: tuple[Strided | None, ...]
    cleared: tuple[tuple[int, Size], ...]
    """Each output's place among the tensors, and its bytes."""
    words: tuple[Size, ...]
    status: Strided
    earlier: Strided | None
    """The status of the native operator before this one."""
    block: Local
    extension: Local

    def write(self, k: Code) -> None:
        status = self.status.at(k)
        if self.earlier is None:
            self._call(k, status)
            return
        with k.when(self.earlier.at(k).load().eq(0)):
            self._call(k, status)
        with k.otherwise():
            status.store(1)

    def _call(self, k: Code, status: Value) -> None:
        block, extension = self.block.pointer(k), self.extension.pointer(k)
        for i in k.range(0, value(k, self.length), _CHUNK):
            (block + i).store((self.pattern.at(k) + i).load(Span(_CHUNK)))
        for place, word in enumerate(self.words):
            (extension + place).store(value(k, word))
        _store_address(block + _EXTENSION_ADDRESS, extension)
        starts = [tensor and tensor.at(k) for tensor in self.tensors]
        for place, start in enumerate(starts):
            if start:
                _store_address(block + (_HEADER.size + 8 * place), start)
        for position, size in self.cleared:
            output, count = starts[position], value(k, size)
            assert output
            for i in k.range(0, count, _CHUNK):
                (output.pointer(U8) + i).store(0, Span(_CHUNK, count - i))
        result = k.call(self.function.at(k).address(), block.address(), result=I32).to(I64)
        with k.when(result.ne(0)):
            status.store(1)
            (status + 1).store(result)


def _store_address(place: Value, pointer: Value) -> None:
    """Stores an address in two halves, since the block is packed.

    All our targets are little-endian.
    """
    address, halves = pointer.address(), place.pointer(U32)
    halves.store(address.to(U32))
    (halves + 1).store((address >> 32).to(U32))


def _launch(call: NativeCall, target: Target, knobs: Knobs) -> Launch:
    args, operands, node = Arguments(), (*call.inputs, *call.outputs), call.op.node
    words: list[Dim] = [_EXTENSION_VERSION, len(call.inputs), len(call.outputs)]
    for x in operands:
        code = np_dtype_to_tensor_dtype(x.access.memory.dtype) if x else 0
        words += [code, len(x.shape), *x.shape] if x else [code, 0]
    rest = bytes(8 * len(operands)) + struct.pack("=I", len(node)) + node
    length = _HEADER.size + len(rest)
    content = _HEADER.pack(length, len(operands), 8 * len(words), 0) + rest
    pattern = np.frombuffer(content + bytes(-length % _CHUNK), U8)
    kernel = NativeKernel(
        function=args.whole(Buffer(U8, 0, function=call.op.function)),
        pattern=args.table(pattern),
        length=args.size(length),
        tensors=tuple(x and args.strided(x.access, ()) for x in operands),
        cleared=tuple(
            (position, args.size(dims.product(x.shape) * x.access.memory.dtype.itemsize))
            for position, x in enumerate(call.outputs, len(call.inputs))
            if x
        ),
        words=tuple(map(args.size, words)),
        status=args.whole(call.status),
        earlier=args.whole(call.earlier) if call.earlier else None,
        block=args.local(pattern.size, U8),
        extension=args.local(len(words), I64),
    )
    return Launch("native", kernel, args, 1, 0, (call.op.operator,), effort=1)


ENGINE = Engine("native", _launch)
