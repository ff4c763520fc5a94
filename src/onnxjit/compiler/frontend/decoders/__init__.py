"""What lowering does for language models: their caches, and the lengths at which they change."""
