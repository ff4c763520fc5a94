"""Binds a plan to shapes and replays it."""
