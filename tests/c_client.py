"""A client of ONNX Runtime's C API through ctypes, for ONNX Runtime's library and for ours."""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import onnx

from onnxjit.export.library.names import NAMES, gives_status


class Status(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def _argument(x):
    if isinstance(x, str):
        return c_char_p(x.encode())
    if isinstance(x, list):
        kind = c_char_p if x and isinstance(x[0], str) else c_void_p
        return (kind * len(x))(*(y.encode() if isinstance(y, str) else y for y in x))
    return c_void_p(x) if isinstance(x, int) else x


class Api:
    """`api.Name(...)` calls an entry, and raises its status. `api.get("Name", ...)` adds a last
    argument, and gives what was written to it."""

    def __init__(self, path, version=24):
        self.library = ctypes.CDLL(str(path))
        self.library.OrtGetApiBase.restype = ctypes.POINTER(c_void_p)
        self.base = self.library.OrtGetApiBase()
        self.table = self.table_for(version)
        self.environment = self.get("CreateEnv", 4, "tests")
        self.allocator = self.get("GetAllocatorWithDefaultOptions")
        self.memory = self.get("CreateCpuMemoryInfo", 0, 0)

    def table_for(self, version):
        return ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), ctypes.c_uint32)(self.base[0])(version)

    def call(self, position, *arguments):
        return ctypes.CFUNCTYPE(c_void_p)(self.table[position])(*map(_argument, arguments))

    def __getattr__(self, name):
        def call(*arguments):
            result = self.call(NAMES.index(name), *arguments)
            return self.check(result) if gives_status(name) else result

        return call

    def check(self, status):
        if status:
            text = ctypes.string_at(self.GetErrorMessage(status)).decode(errors="replace")
            error = Status(self.GetErrorCode(status) & 0xFFFF, text)
            self.ReleaseStatus(status)
            raise error

    def get(self, name, *arguments, kind=c_void_p):
        getattr(self, name)(*arguments, byref(out := kind()))
        return out.value

    def text(self, address):
        """Takes a string that the allocator has made."""
        found = address and ctypes.string_at(address).decode()
        self.AllocatorFree(self.allocator, address)
        return found

    def tensor(self, array):
        """A value over the array's memory, which the caller keeps alive."""
        shape = (c_int64 * array.ndim)(*array.shape)
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        given = self.memory, array.ctypes.data, array.nbytes, shape, array.ndim, kind
        return self.get("CreateTensorWithDataAsOrtValue", *given)

    def described(self, type_info):
        """The element type, the sizes and their names. It releases the description."""
        info = self.get("CastTypeInfoToTensorInfo", type_info)
        rank = self.get("GetDimensionsCount", info, kind=c_size_t)
        self.GetDimensions(info, sizes := (c_int64 * rank)(), rank)
        self.GetSymbolicDimensions(info, names := (c_char_p * rank)(), rank)
        found = self.get("GetTensorElementType", info, kind=c_int), list(sizes), list(names)
        self.ReleaseTypeInfo(type_info)
        return found

    def array(self, value):
        """A copy of a value, which is released."""
        kind, shape, _ = self.described(self.get("GetTypeInfo", value))
        array = np.empty(shape, onnx.helper.tensor_dtype_to_np_dtype(kind))
        ctypes.memmove(array.ctypes.data, self.get("GetTensorMutableData", value), array.nbytes)
        self.ReleaseValue(value)
        return array

    def session(self, model, threads=2, entries=()):
        """From a path or from bytes."""
        self.SetIntraOpNumThreads(options := self.get("CreateSessionOptions"), threads)
        for pair in dict(entries).items():
            self.AddSessionConfigEntry(options, *pair)
        try:
            if isinstance(model, bytes):
                given = "CreateSessionFromArray", self.environment, model, len(model)
            else:
                path = (
                    ctypes.c_wchar_p(str(model)) if sys.platform == "win32" else os.fsencode(model)
                )
                given = "CreateSession", self.environment, path
            return Session(self, self.get(*given, options))
        finally:
            self.ReleaseSessionOptions(options)


class Session:
    def __init__(self, api, handle):
        self.api, self.handle = api, handle
        self.outputs = self.names("Output")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.ReleaseSession(self.handle)

    def _count(self, side):
        return range(self.api.get(f"SessionGet{side}Count", self.handle, kind=c_size_t))

    def names(self, side):
        api, name = self.api, f"SessionGet{side}Name"
        return [api.text(api.get(name, self.handle, n, api.allocator)) for n in self._count(side)]

    def types(self, side):
        api, name = self.api, f"SessionGet{side}TypeInfo"
        return [api.described(api.get(name, self.handle, n)) for n in self._count(side)]

    def run(self, feed, names=None, into=None, options=None):
        """`into` has arrays for some of the outputs."""
        api, names, into = self.api, self.outputs if names is None else names, into or {}
        arrays = [np.asarray(x, order="C") for x in feed.values()]
        inputs = list(map(api.tensor, arrays))
        outputs = _argument([api.tensor(into[x]) if x in into else None for x in names])
        try:
            api.Run(self.handle, options, list(feed), inputs, len(feed), names, len(names), outputs)
        except Status:
            inputs += filter(None, outputs)
            raise
        finally:
            for value in inputs:
                api.ReleaseValue(value)
        return list(map(api.array, outputs))
