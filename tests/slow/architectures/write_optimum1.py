"""Writes models with a release of Optimum from 2023, as many on the Hub were. They have other
masks, and some have caches of rank 3, or two graphs under `use_cache_branch`."""

import functools
import sys
from pathlib import Path

import torch

from architectures import seeding, write_optimum

if __name__ == "__main__":
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)  # the default back then
    seeding.write_all(write_optimum.write, Path(sys.argv[1]), sys.argv[2:])
