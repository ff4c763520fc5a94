"""Stands first on the path under `onnxjit exec`, and swaps itself for the alias when imported."""

import onnxjit

onnxjit.install()
