"""Matrix products and direct convolutions on the CPU."""
