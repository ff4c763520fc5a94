"""Tiny seeded language models of many architectures, beside genai and transformers.

Run it with `make test-architectures`. Each exporter runs once, in an environment of its own.
"""
