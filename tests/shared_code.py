"""Lets the processes of one test run share what LLVM and NVRTC have compiled.

A process already reuses its own kernels, but each of pytest's workers would compile the common ones
again. The key is the whole source, and the folder lasts for one run, so every source that a test
generates is still compiled.
"""

import hashlib
import os
import pickle
import threading

from onnxjit.compiler.render import objects


class Store:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder = folder

    def _path(self, key):
        return self._folder / hashlib.sha256(repr(key).encode()).hexdigest()

    def get(self, key):
        return pickle.loads(path.read_bytes()) if (path := self._path(key)).exists() else None

    def put(self, key, compiled):
        draft = self._folder / f"{os.getpid()}.{threading.get_ident()}"
        draft.write_bytes(pickle.dumps(compiled))
        draft.replace(self._path(key))
        return compiled

    def llvm(self):
        """A stand-in for `objects._Unit`."""
        store = self

        class Unit(objects._Unit):
            def __init__(self, *key):
                self._key, self._stored = key, store.get(key)
                if not self._stored:
                    super().__init__(*key)

            def emit(self):
                return self if self._stored else super().emit()

            def code(self):
                return self._stored or store.put(self._key, super().code())

        return Unit

    def nvrtc(self, compile_cubin):
        return lambda *key: self.get(key) or self.put(key, compile_cubin(*key))
