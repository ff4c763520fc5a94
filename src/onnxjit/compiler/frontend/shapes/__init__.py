"""Sizes while a model is lowered: their arithmetic, and what is assumed about them.

Each open axis of an input is a symbol, and the shapes that a file annotates are ignored. Arithmetic
on shapes is evaluated on demand and leaves no kernel. A size that depends on data is read back: a
step between two segments gives it to a new symbol, which has guards like any other.
"""
