"""The functions of edge tasks, which work on Python's own objects: lists, strings and maps.

Plans hold them as records, so they need neither `onnx` nor the compiler. Each returns new objects.
"""
