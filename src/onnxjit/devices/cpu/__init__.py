"""The CPU back end.

Each kernel is an ELF object of its own, with its system's calling convention, stack probes and
reserved registers. A plan's objects are linked into one image, which the system maps. The
interpreter and the thread pool are generated code too, and `abi.py` is their interface.
"""
