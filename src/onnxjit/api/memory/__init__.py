"""The memory of callers' tensors: its exchange with other libraries, and its overlaps."""
