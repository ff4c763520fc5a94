"""The parts of ONNX Runtime that onnxjit lacks. Each has its name, and gives advice when used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from onnxjit.errors import Unimplemented

NO_ADAPTERS = "Merge the adapter into the model, or feed its weights as inputs."
NO_CONTEXTS = "Compiled code is kept in the cache, or in the file that `session.save` writes."
NO_PACKAGES = "Open the ONNX file of the variant that you want."
NO_PLUGINS = "Such a library is built for ONNX Runtime. `get_ep_devices()` lists the devices."
NO_SPARSE_TENSORS = "Every tensor is dense."
ONE_DATA_FILE = "`external_initializers_file_path` names one file for the large initializers."
OWN_QUEUES = "Use the queues of `onnxjit.devices`, or the provider option `user_compute_stream`."
USE_EXPLAIN = "`session.explain().tasks` has the device of every node."


def refusing(name: str, advice: str) -> Callable[..., NoReturn]:
    """A function or a method that raises."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise Unimplemented(f"onnxjit has no {name}. {advice}")

    return refuse


class Refused(type):
    """A class that serves in annotations and in `isinstance`, and raises for any other use."""

    advice: str

    def __call__(cls, *arguments: object, **keywords: object) -> NoReturn:
        refusing(cls.__name__, cls.advice)()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusing(f"{cls.__name__}.{name}", cls.advice)
