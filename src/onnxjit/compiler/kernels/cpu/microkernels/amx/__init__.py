"""The micro-kernels for Intel's matrix unit, AMX."""
