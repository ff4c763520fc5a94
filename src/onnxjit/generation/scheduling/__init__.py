"""Continuous batching: which sequences take part in each step, and what their caches keep."""
