"""Turns each row of logits into a token and its text."""
