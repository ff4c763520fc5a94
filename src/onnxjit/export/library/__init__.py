"""The code of an exported library, in the kernel language.

It is a second host for the interpreter and the thread pool that Python's sessions use: it gives
the services of `devices/cpu/abi.py`, behind the functions of ONNX Runtime's table. It does not
depend on the models, which it finds in the catalog that `records.py` describes.

The Python functions here run once, when a library is exported. Their `for` and `with` statements
write loops and branches.
"""
