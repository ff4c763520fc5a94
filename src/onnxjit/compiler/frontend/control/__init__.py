"""Lowers branches and loops.

A body is lowered among the nodes around it, so passes treat it like them, and later enclose only
what depends on the round. A Scan or a recurrent layer with fixed shapes becomes a `Repeat`, which
is one task. Any other loop becomes a `While`, and an If on data a `Branch`, which jump between
segments. What cannot be compiled runs its bodies from Python, in `execution/control_flow.py`.
"""
