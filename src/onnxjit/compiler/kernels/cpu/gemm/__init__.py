"""Matrix products and direct convolutions on the CPU, which all run through one GEMM.

As in BLIS, its loop nest (`block.py`) is composed of three parts: a packer of rows (`rows.py`), a
source of panels (`panels.py`) and a micro-kernel (`../microkernels/`). The micro-kernel states the
formats of its operands, and the other two follow from those.

Block sizes are dims, so they follow the shape and the thread count at binding. They never change
the order of a sum.
"""
