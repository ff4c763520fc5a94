"""`install`: makes `import onnxruntime` give onnxjit. Nothing is written into its folder."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxjit import errors
from onnxjit.files import PACKAGE

FOLDER = Path(PACKAGE, "alias")
"""With this folder on `PYTHONPATH`, every Python that imports onnxruntime gets the alias."""

_VERSION = "1.23.0"
_NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"


def install() -> None:
    """From now on `import onnxruntime` gives onnxjit in this process, even if it is installed.

    Its offline tools, such as `onnxruntime.quantization`, still come from its own folder.
    """
    onnxjit = sys.modules["onnxjit"]
    if hasattr(sys.modules.get("onnxruntime"), "__onnxjit__"):
        return
    elsewhere = [entry for entry in sys.path if Path(entry) != FOLDER]
    real = importlib.machinery.PathFinder.find_spec("onnxruntime", elsewhere)
    folders = list(real.submodule_search_locations or ()) if real else []
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    public = {name: getattr(onnxjit, name) for name in onnxjit.__all__}
    public["get_version_string"] = lambda: _VERSION
    state = public | {name: getattr(errors, name) for name in _ERRORS}
    state |= {"NotImplemented": errors.Unimplemented, "EPFail": errors.Unavailable}
    state |= dict.fromkeys(("RuntimeException", "EngineError"), errors.Fail)
    state |= {name: type(name, (errors.Error,), {"__module__": _NATIVE}) for name in _NEVER_RAISED}
    inner = [str(Path(folder) / "capi") for folder in folders]
    _add(
        "onnxruntime",
        public | {"__version__": _VERSION, "__onnxjit__": onnxjit.__version__},
        folders,
    )
    _add("onnxruntime.capi", {}, inner)
    _add(
        "onnxruntime.capi.onnxruntime_inference_collection",
        public | {"Session": onnxjit.InferenceSession},
    )
    for name in (_NATIVE, "onnxruntime.capi._pybind_state"):
        _add(name, state | {"__getattr__": lambda attribute: _quantizer(inner, attribute)})
    sys.modules["onnxruntime.backend"] = onnxjit.backend


_ERRORS = ("Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile")

_NEVER_RAISED = (
    "DeviceReset",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NotFound",
)
"""Programs import these error classes to catch them, but their causes do not exist here."""


def _add(name: str, content: Mapping[str, Any], folders: list[str] | None = None) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=folders is not None)
    spec.submodule_search_locations = folders
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(content)
    if folders:
        module.__file__ = str(Path(folders[0]) / "__init__.py")
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)


_loaded: list[ModuleType] = []


def _quantizer(folders: list[str], name: str) -> Any:
    """Gets a function of ONNX Runtime's real library, which only its n-bit quantizers may use."""
    spec = name.startswith("quantize_") and importlib.machinery.PathFinder.find_spec(
        _NATIVE, folders
    )
    if not spec or not spec.loader:
        raise AttributeError(f"onnxjit stands in for onnxruntime, and has no {name!r}.")
    if not _loaded:
        alias = sys.modules[_NATIVE]
        _loaded.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(_loaded[0])
        sys.modules[_NATIVE] = alias
    return getattr(_loaded[0], name)
