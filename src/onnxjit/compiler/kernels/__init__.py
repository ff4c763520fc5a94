"""Fused problems, and the engines that write kernels for them."""
