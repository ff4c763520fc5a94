"""The primitives, with their shape rules and their meaning in NumPy."""
