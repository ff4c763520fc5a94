"""Values that are more than plain tensors, and how tensors hold them."""
