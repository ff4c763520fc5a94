"""Sizes while a model is lowered: their arithmetic, and what is assumed about them."""
