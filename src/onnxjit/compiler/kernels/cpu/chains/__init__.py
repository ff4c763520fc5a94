"""The engines of chains, whose intermediate tensors stay in a thread's scratch memory.

A chain is cut along one axis. By rows (`by_rows.py`), an item takes a few rows through all stages,
which suits many rows and few weights. By columns (`by_columns.py`), it takes a share of each
product's weights, which suits a language model's step. `costs.py` says whether either pays.
"""
