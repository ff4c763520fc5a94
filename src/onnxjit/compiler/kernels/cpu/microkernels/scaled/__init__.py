"""Micro-kernels that go past the FMA limit, by bringing both operands to one size first.

The depth is cut into chunks of 256 or so. Each chunk of a row, and of a column, is scaled to
a fixed L2 norm. A tile multiplies one chunk in registers, and adds the result to the sums in memory
at the product of the two scales. `paired.py` saves multiplies that way, and `shorts.py` rounds to
int16.
"""
