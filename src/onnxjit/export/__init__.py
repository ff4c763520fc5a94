"""Writes models as a shared library with ONNX Runtime's C API, which runs them without Python.

`rehearsal` finds the plans that a model needs, and compiles them for each level of processor.
`catalog` turns those into data and kernels, `library/` writes the code that serves them, and
`formats/` puts it all into the system's kind of file.
"""
