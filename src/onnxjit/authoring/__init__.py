"""Builds models in Python: `Graph` and `fused_conv`."""
