"""Pickles of `ConvEngine` from earlier releases name this module. Nothing else imports it."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(importlib.import_module("onnxjit.authoring.conv"), name)
