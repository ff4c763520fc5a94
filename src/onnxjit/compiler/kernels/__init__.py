"""The engines that write kernels: what all share here, and the rest in `cpu/` and `gpu/`."""
