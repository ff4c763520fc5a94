"""Swaps itself for onnxjit's alias when it is imported.

`onnxjit exec` puts it first on the path of every Python, so it must run on old ones too.
"""

import sys

try:
    import onnxjit
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Here `import onnxruntime` stands for onnxjit, but {sys.executable} (Python "
        f"{sys.version.split()[0]}) has no module {error.name!r}. Install onnxjit in that "
        f"environment, which needs Python 3.11 or later: `{sys.executable} -m pip install PATH`, "
        "where PATH is onnxjit's clone or wheel.",
        name=error.name,
    ) from None

onnxjit.install()
