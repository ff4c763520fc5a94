"""The engine `paged_attention`, which serves prompts and single tokens with the same arithmetic.

A sequence's positions are cut into *stretches* at fixed places. `stretch.py` takes a few queries
through one stretch, into a *record* each: the weighted sum of the values, the greatest score and
the sum of the weights. A query's records are merged in their order. So its bits depend neither on
its neighbours nor on which thread took which stretch.
"""
