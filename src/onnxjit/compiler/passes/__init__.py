"""From a graph of primitives to fused problems."""
