"""What every back end must do. A new one joins by its name in `DEVICES`."""

import copy
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support
from support import normal

import onnxjit
from onnxjit import devices
from onnxjit.devices.device import memory_of

DEVICES = ["cpu", "opencl:0", "cuda:0", "webgpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return support.device(request.param)


@pytest.fixture(params=[*DEVICES, "opencl:1", "cuda:1"])
def other(request):
    return support.device(request.param)


@pytest.fixture
def gate():
    """Holds a queue up until it is set."""
    event = threading.Event()
    yield event
    event.set()


def is_held(fence):
    time.sleep(0.05)
    return not fence.done()


@pytest.mark.parametrize(
    "array",
    [
        normal(3, 5),
        normal(4, 6)[::-1, ::2].T,
        np.arange(7, dtype=">i2"),
        np.array([True, False, True]),
        np.float64(2.5),
        np.zeros((2, 0, 3), np.int8),
        normal(1_000_003),
    ],
)
def test_a_buffer_gives_back_what_was_uploaded(device, array):
    buffer = device.upload(array)
    assert (buffer.shape, buffer.nbytes, buffer.device) == (array.shape, array.nbytes, device)
    np.testing.assert_array_equal(buffer.numpy(), array)
    assert buffer.dtype == array.dtype.newbyteorder("=")
    assert not device.zeros(array.shape, buffer.dtype).numpy().any()


def test_an_upload_takes_the_contents_at_the_time_of_the_call(device, gate):
    queue, array = device.queue(), np.ones(1000)
    queue.call(gate.wait)
    buffer = device.upload(array, queue=queue)
    array[:] = 2
    gate.set()
    assert (buffer.numpy() == 1).all()


def test_a_queue_is_asynchronous_and_in_order(device, gate):
    queue, seen = device.queue(), []
    first = queue.call(gate.wait)
    fences = [queue.call(lambda n=n: seen.append(n)) for n in range(50)]
    assert is_held(first) and not seen and not fences[-1].done()
    device.queue().call(lambda: None).wait()  # another queue is not held up
    gate.set()
    fences[-1].wait()
    assert seen == list(range(50)) and all(fence.done() for fence in (first, *fences))


def test_a_queue_waits_for_the_fence_of_another(device, other, gate):
    one, two = device.queue(), other.queue()
    one.call(gate.wait)
    two.wait_for(one.fence())
    buffer = other.zeros(3, np.int32, queue=two)
    assert is_held(two.fence()) and not buffer.can_release()
    gate.set()
    two.finish()
    assert buffer.can_release()


def test_a_read_waits_for_the_last_write(device, other, gate):
    x, y = device.zeros(4, np.int32), other.zeros(4, np.int32)
    device.queue().call(lambda a: (gate.wait(), a.fill(7)), writes=[x])
    assert is_held(other.queue().copy(x, y))
    gate.set()
    assert y.numpy().tolist() == [7] * 4


def test_a_write_waits_for_all_reads_and_reads_not_for_each_other(device, other, gate):
    x, seen = device.upload([1, 2]), []
    slow, quick = device.queue(), other.queue()
    slow.call(gate.wait)
    slow.call(lambda a: seen.append(a.tolist()), reads=[x])
    quick.call(lambda a: seen.append(a.tolist()), reads=[x]).wait()
    assert is_held(other.queue().copy(other.upload([8, 9]), x))
    gate.set()
    assert x.numpy().tolist() == [8, 9] and seen == [[1, 2], [1, 2]]


def test_nothing_is_added_within_one_queue(device, gate):
    queue = device.queue()
    queue.call(gate.wait)
    x, y = (device.zeros(4, np.int32, queue=queue) for _ in range(2))
    queue.copy(x, y), queue.copy(y, x)
    assert [submission.waits for submission in queue._timeline._held] == [()] * 5


def test_memory_is_recycled_but_never_while_in_use(device, gate):
    queue, y = device.queue(), device.zeros(12_345, np.uint8)
    x = device.upload(np.full(12_345, 5, np.uint8))
    queue.call(gate.wait)
    queue.copy(x, y)
    memory = memory_of(x)
    assert not x.can_release()
    del x, queue
    gc.collect()
    others = [device.upload(np.full(12_345, 9, np.uint8)) for _ in range(3)]
    assert all(memory_of(buffer) is not memory for buffer in others)
    gate.set()
    assert (y.numpy() == 5).all()
    reused = device.zeros(12_345, np.uint8)
    assert memory_of(reused) is memory and not reused.numpy().any()


def test_a_failure_reaches_every_waiter_and_nobody_else(device, other, gate):
    one, two, three = device.queue(), other.queue(), other.queue()
    x, y, z = device.zeros(2, np.int8), other.zeros(2, np.int8), other.upload([3])
    before = one.call(gate.wait)
    failing = one.call(lambda *_: 1 / 0, reads=[z], writes=[x])
    ran = []
    waiters = [failing, one.call(lambda: ran.append(1)), two.copy(x, y)]
    three.wait_for(waiters[-1])
    with ThreadPoolExecutor(3) as pool:
        blocked = [pool.submit(wait) for wait in (failing.wait, y.numpy, three.finish)]
        gate.set()
        assert all("ZeroDivisionError" in str(future.exception()) for future in blocked)
    for wait in (*(fence.wait for fence in waiters * 2), x.numpy, two.finish):
        with pytest.raises(onnxjit.Error, match="division by zero") as caught:
            wait()
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    before.wait()
    assert not ran and x.can_release() and z.numpy().tolist() == [3]
    assert device.upload([4]).numpy().tolist() == [4]


def test_a_failed_write_is_not_done_before_the_reads_that_it_follows(device, gate):
    x, reader, writer = device.zeros(2, np.int8), device.queue(), device.queue()
    reader.call(lambda _: gate.wait(), reads=[x])
    writer.call(lambda: 1 / 0)
    assert is_held(writer.call(lambda _: None, writes=[x])) and not x.can_release()


def test_waiting_inside_a_task_for_that_task_is_an_error_and_no_hang(device):
    queue, x = device.queue(), device.zeros(1, np.int8)
    with pytest.raises(onnxjit.Error, match="for itself"):
        queue.call(lambda _: x.numpy(), writes=[x]).wait()


def test_many_threads_share_queues_and_buffers(device):
    queues, counters = [device.queue() for _ in range(3)], [device.zeros(1, int) for _ in range(2)]

    def count(a, b):
        a += 1
        b += 1

    with ThreadPoolExecutor(4) as pool:
        for i in range(300):
            pool.submit(queues[i % 3].call, count, writes=counters[:: i % 2 * 2 - 1])
    assert [counter.numpy().item() for counter in counters] == [300, 300]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda d: d.zeros((-1,), "f4"), "negative"),
        (lambda d: d.zeros((1.5,), "f4"), "no shape"),
        (lambda d: d.zeros((1 << 60,), "f4"), "Out of memory"),
        (lambda d: d.upload(["text"]), "holds numbers"),
        (lambda d: d.upload([[1], [1, 2]]), "Cannot upload"),
        (lambda d: d.upload([1], queue="first"), "must be a queue of"),
        (lambda d: d.queue().copy(d.upload([1]), d.upload([1, 2])), "must be alike"),
        (lambda d: d.queue().copy(np.ones(1), d.upload([1.0])), "Expected a buffer"),
        (lambda d: d.queue().call(print, reads=d.upload([1])), "list of buffers"),
        (lambda d: d.queue().wait_for(None), "waits for a fence"),
        (lambda d: d.queue().call(lambda a: a.fill(0), reads=[d.upload([1])]).wait(), "read-only"),
        (lambda d: copy.copy(d.upload([1])), "cannot be copied"),
    ],
)
def test_misuse_is_explained(device, misuse, words):
    with pytest.raises(onnxjit.Error, match=words):
        misuse(device)


STIR = """{
    volatile int spin = 0;
    while (spin < rounds) spin = spin + 1;
    b[0] = (b[0] * 31 + a[0]) * 17 + salt;
}"""
HEADS = {
    "opencl": "kernel void stir(global const uint *a, global uint *b, uint salt, int rounds)",
    "cuda": "__global__ void stir(const unsigned *a, unsigned *b, unsigned salt, int rounds)",
}


@pytest.mark.parametrize(
    "names",
    [*([name] for name in DEVICES), ["cpu", "opencl:0", "opencl:1"], [*DEVICES, "cuda:1"]],
    ids=str,
)
def test_random_task_graphs_equal_serial_execution(names):
    others = (name.replace("webgpu", "webgpu:0") for name in names[1:])
    used = [devices.get(name) for name in others if name in devices.available()]
    used.insert(0, support.device(names[0]))
    queues = [used[i % len(used)].queue() for i in range(4)]
    modules = {kind: devices.Module(head + STIR, kind) for kind, head in HEADS.items()}
    for seed in range(700):
        chance = random.Random(seed)
        expected = [chance.randrange(1 << 32) for _ in range(4)]
        buffers = [chance.choice(used).upload(np.uint32([value])) for value in expected]
        for salt in range(chance.randint(4, 12)):
            (a, b), queue = chance.sample(range(4), 2), chance.choice(queues)
            kind, delay = chance.random(), chance.choice((0, 0, 0, 1, 3))
            if kind < 0.2:
                queue.copy(buffers[a], buffers[b])
                expected[b] = expected[a]
                continue
            expected[b] = ((expected[b] * 31 + expected[a]) * 17 + salt) % (1 << 32)
            if kind < 0.8 and (language := queue.device.name.partition(":")[0]) in modules:
                arguments = buffers[a], buffers[b], salt, delay * 50_000
                modules[language]["stir"](*arguments, grid=1, block=1, queue=queue)
                continue

            def stir(x, y, salt=salt, delay=delay):
                time.sleep(delay * 1e-4)
                y[:] = (y * 31 + x) * 17 + salt

            queue.call(stir, reads=[buffers[a]], writes=[buffers[b]])
        assert [buffer.numpy().item() for buffer in buffers] == expected, seed
