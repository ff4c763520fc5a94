"""Loads a model and lowers its operators to primitives.

An operator without a lowering is expanded from ONNX's own definition, if it has one. Sequences and
optionals end here. So do strings, but for the edge tasks that turn them into codes and back.
"""
