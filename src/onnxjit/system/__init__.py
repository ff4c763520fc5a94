"""What differs between operating systems, behind the one interface of `base.System`."""

import sys

from onnxjit.system.base import System

host: System
if sys.platform == "win32":
    from onnxjit.system.windows import Windows

    host = Windows()
elif sys.platform == "darwin":
    from onnxjit.system.macos import MacOS

    host = MacOS()
elif sys.platform == "linux":
    from onnxjit.system.linux import Linux

    host = Linux()
else:
    from onnxjit.system.posix import Posix

    host = Posix()
