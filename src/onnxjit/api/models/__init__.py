"""The model that a caller names: where it is, what its options add, and its optimized copy."""
