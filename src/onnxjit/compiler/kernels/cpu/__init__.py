"""The engines and kernel templates of the CPU."""
