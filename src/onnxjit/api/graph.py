"""Pickles of `Graph` from earlier releases name this module. Nothing else imports it."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    module = importlib.import_module("onnxjit.authoring.graph")
    return getattr(module, "GraphValue" if name == "Value" else name)
