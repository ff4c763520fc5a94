"""What a session does: it compiles, caches and picks plans, and runs their Python parts.

A warm start imports no compiler, `onnx` or llvmlite, unless its plan has a host task or a Python
operator. So this package and `api` import those lazily.
"""
