"""Turns a graph of primitives into problems, each of which becomes a kernel."""
