"""Feeds damaged files and mutated graphs to the loaders and the compiler."""
