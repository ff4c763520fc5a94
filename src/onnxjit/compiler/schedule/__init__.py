"""From kernels to a plan's tasks and memory."""
