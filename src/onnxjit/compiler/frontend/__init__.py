"""Loads a model and lowers its operators to primitives."""
