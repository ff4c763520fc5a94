"""Two queues share a buffer. Nothing here waits or sets a fence, and yet the order is right.

python examples/two_queues.py [DEVICE]
"""

import sys
import time

import numpy as np

import onnxjit

device = onnxjit.devices.get(sys.argv[1] if len(sys.argv) > 1 else "cpu")
producer, consumer = device.queue(), device.queue()
shared = device.zeros(4, np.float32)
totals = device.zeros(4, np.float32)


def produce(out):
    time.sleep(0.1)  # the consumer would be far ahead, if it did not have to wait
    out += 1


def consume(values, out):
    out += values


for _ in range(3):
    producer.call(produce, writes=[shared])  # waits until the consumer has read the last value
    consumer.call(consume, reads=[shared], writes=[totals])  # waits for the producer's write

print("while the queues work, can_release:", shared.can_release())
print("1 + 2 + 3 =", totals.numpy())  # waits for the last write
print("afterwards, can_release:", shared.can_release())
