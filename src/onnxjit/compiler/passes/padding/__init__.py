"""Leaves out the work on a batch's padding.

`attention.py` finds the masks. `demand.py` proves that positions meet nowhere else on their way to
the outputs, and `margins.py` that a masked key weighs exactly 0. `spans.py` has the kernels that
read a run's masks, and `packing.py` rewrites the graph. Where padded rows are needed, attention
still gets the number of each text's keys.
"""
