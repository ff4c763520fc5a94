"""Gives attention that a model spells out, as PyTorch exports it, a paged cache.

Exporters have many spellings, and few of them survive lowering. So `probe.py` lowers the model for
a past and a step of any lengths, and the other modules reason about its primitives. `attention.py`
finds the two products around each cache, `scores.py` proves what lies between them, and `rows.py`
that the rest of the model treats each token by itself. `rule.py` and `remains.py` edit the draft.

Nothing is sampled. `elements.py` gives an element of a mask as a linear formula of its indices and
the lengths, piece by piece, and `linear.py` decides inequalities for all lengths up to the context.
"""
