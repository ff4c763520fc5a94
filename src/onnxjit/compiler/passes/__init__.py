"""Rewrites from one graph of primitives to another."""
