"""Lowers branches and loops."""
