"""Builds a model's inputs from the command line: from files, or made up for given sizes."""
