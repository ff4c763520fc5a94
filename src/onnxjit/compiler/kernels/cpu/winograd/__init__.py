"""Convolutions by Winograd's transforms, whose products run on any micro-kernel.

The engine is taken where a count of vector instructions and of streamed weights says that it saves
15% of the best direct product (`forms.py`). The count is for one image, and takes the hint for a
size that is open. It takes only weights for which a direct sum rounds too (`kernels/weights.py`).
"""
