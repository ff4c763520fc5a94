"""The GPU family of engines: an item is a work-group, and kernels count in 32 bits."""
