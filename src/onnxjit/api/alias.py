"""`install`: makes `import onnxruntime` give onnxjit. Nothing is written into its folder."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnxjit import errors
from onnxjit.files import PACKAGE

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

FOLDER = Path(PACKAGE, "alias")
"""With this folder on `PYTHONPATH`, every Python that imports onnxruntime gets the alias."""

MARKERS = "_ONNXJIT_EXEC_MARKERS"
"""In this variable `onnxjit exec` lists files that the alias touches, to show that it is used."""

VERSION = "1.32.0"
"""The release of ONNX Runtime whose names onnxjit has. The metadata in `FOLDER` repeats it."""

_NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"


def is_real(folder: str | Path) -> bool:
    """Whether a package named onnxruntime is ONNX Runtime, and not a copy of the alias."""
    return Path(folder, "capi").is_dir()


def _real_folders() -> list[str]:
    """The folder of the installed ONNX Runtime, if there is one."""
    specs = (importlib.machinery.PathFinder.find_spec("onnxruntime", [x]) for x in sys.path)
    folders = (x for spec in specs if spec for x in spec.submodule_search_locations or ())
    return next(([x] for x in folders if is_real(x)), [])


def install() -> None:
    """From now on `import onnxruntime` gives onnxjit in this process, even if it is installed.

    Its offline tools, such as `onnxruntime.quantization`, still come from its own folder.
    """
    onnxjit = sys.modules["onnxjit"]
    if hasattr(sys.modules.get("onnxruntime"), "__onnxjit__"):
        return
    folders = _real_folders()
    inner = [str(Path(folder) / "capi") for folder in folders]
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]

    def public(name: str) -> Any:
        if name not in onnxjit.__all__:
            raise AttributeError(f"onnxjit stands in for onnxruntime, and has no {name!r}.")
        return getattr(onnxjit, name)

    def native(name: str) -> Any:
        return _quantizer(inner, name) or public(name)

    built = {"package_name": "onnxruntime", "__version__": VERSION, "cuda_version": ""}
    own = {"get_version_string": lambda: VERSION}
    top = own | built | {"version": VERSION, "__onnxjit__": onnxjit.__version__}
    _add("onnxruntime", top, public, folders)
    _add("onnxruntime.capi", {}, folders=inner)
    _add("onnxruntime.capi.build_and_package_info", built)
    collection = {"Session": onnxjit.InferenceSession}
    _add("onnxruntime.capi.onnxruntime_inference_collection", collection, public)
    state = own | _error_classes()
    for name in (_NATIVE, "onnxruntime.capi._pybind_state"):
        _add(name, state, native)
    sys.modules["onnxruntime.backend"] = onnxjit.backend
    if FOLDER not in map(Path, sys.path):
        sys.meta_path.insert(0, _Metadata())
    for marker in filter(None, os.environ.get(MARKERS, "").split(os.pathsep)):
        with contextlib.suppress(OSError):
            os.utime(marker)


class _Metadata:
    """Shows `importlib.metadata` the alias's distribution, and finds no module."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterable[Distribution]:
        from importlib.metadata import DistributionFinder, MetadataPathFinder

        paths = [str(FOLDER)] if context.path is sys.path else []
        here = DistributionFinder.Context(name=context.name, path=paths)
        return MetadataPathFinder().find_distributions(here)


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


def _error_classes() -> dict[str, Any]:
    found = {name: getattr(errors, name) for name in _ERRORS}
    found |= {"NotImplemented": errors.Unimplemented, "EPFail": errors.Unavailable}
    found |= dict.fromkeys(("RuntimeException", "EngineError"), errors.Fail)
    return found | {x: type(x, (errors.Error,), {"__module__": _NATIVE}) for x in _NEVER_RAISED}


def _add(
    name: str,
    content: Mapping[str, Any],
    lookup: Callable[[str], Any] | None = None,
    folders: list[str] | None = None,
) -> None:
    """Registers a module. With `lookup` it also has onnxjit's names, each imported on first use."""
    spec = importlib.machinery.ModuleSpec(name, None, is_package=folders is not None)
    spec.submodule_search_locations = folders
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if lookup:
        onnxjit = sys.modules["onnxjit"]
        vars(module).update({x: y for x, y in vars(onnxjit).items() if x in onnxjit.__all__})
        names = sorted({*onnxjit.__all__, *(x for x in content if not x.startswith("_"))})
        vars(module).update(
            __all__=names, __getattr__=lookup, __dir__=lambda: sorted({*names, *vars(module)})
        )
    vars(module).update(content)
    if folders is not None:
        folder = folders[0] if folders else FOLDER.joinpath(*name.split("."))
        module.__file__ = str(Path(folder) / "__init__.py")
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)


_loaded: list[ModuleType] = []


def _quantizer(folders: list[str], name: str) -> Any:
    """A function of ONNX Runtime's real library, which only its n-bit quantizers may use."""
    is_wanted = name.startswith(("quantize_", "pack_"))
    spec = is_wanted and importlib.machinery.PathFinder.find_spec(_NATIVE, folders)
    if not spec or not spec.loader:
        return None
    if not _loaded:
        alias = sys.modules[_NATIVE]
        _loaded.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(_loaded[0])
        sys.modules[_NATIVE] = alias
    return getattr(_loaded[0], name)
