"""Random programs of nested branches, loops and sequences agree with ONNX Runtime."""

import os
from random import Random

import numpy as np
import pytest
from random_programs import random_feed, random_program
from random_updates import random_updates
from support import CPU, OPENCL, load, onnxruntime_result

PROGRAMS = int(os.environ.get("ONNXJIT_TEST_PROGRAMS", "12"))


def check_program(seed, split=False, write=lambda random: random_program(random, steps=4)):
    model, providers = write(random := Random(seed)), None
    if split:
        excluded = random.sample(["Add", "Concat", "MatMul", "Mod", "ReduceSum", "Slice"], 3)
        providers = [(OPENCL, {"exclude_ops": excluded}), CPU]
    session = load(model, providers=providers, quiet=True)
    for feed in (random_feed(random) for _ in range(4)):
        *tensors, sequence = session.run(None, feed)
        *expected, elements = onnxruntime_result(model, feed)
        for got, wanted in zip([*tensors, *sequence], [*expected, *elements], strict=True):
            if wanted.size:  # ONNX Runtime loses the shape of what a loop of no rounds collects
                np.testing.assert_array_equal(got, wanted, strict=True)
            assert got.size == wanted.size


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_programs(seed):
    check_program(seed)


@pytest.mark.real_memory
@pytest.mark.parametrize("seed", range(1000, 1000 + PROGRAMS // 2))
def test_programs_whose_memory_is_reused(seed):
    check_program(seed)


@pytest.mark.real_memory
@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_loops_that_update_in_place(seed):
    check_program(seed, write=random_updates)


@pytest.mark.parametrize("gpu", ["cuda", "discrete-gpu"])
@pytest.mark.parametrize("seed", range(2000, 2000 + PROGRAMS // 6))
def test_programs_on_a_gpu(seed, gpu, use_device):
    use_device(gpu)
    check_program(seed)


@pytest.mark.opencl
@pytest.mark.parametrize("seed", range(3000, 3000 + PROGRAMS // 6))
def test_programs_split_over_devices(seed):
    check_program(seed, split=True)
