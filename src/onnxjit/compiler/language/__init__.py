"""The kernel language and its math library."""
