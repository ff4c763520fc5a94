"""Who may write to a file or a folder. The cache asks, because what it holds is machine code."""

import sys

if sys.platform == "win32":
    from onnxjit.system.access.windows import LET_READ, STOP_WRITING, make_folder, writers_of
else:
    from onnxjit.system.access.posix import LET_READ, STOP_WRITING, make_folder, writers_of

from onnxjit.system.access.writers import Writers

__all__ = ["LET_READ", "STOP_WRITING", "Writers", "make_folder", "writers_of"]
