"""Packs the tokens of many sequences into one row, so that one run advances them all.

A decoder's tokens meet only through its state, or it could not take them one at a time. So it is
enough to replace each node that reads a state by one that looks up each token's sequence in tables.
`rewrite.py` edits the model in that way, and `model.py` runs the result.
"""
