"""The GEMM's micro-kernels. A kind of product is a file here and a line in `catalog.py`."""
