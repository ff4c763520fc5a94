"""What the files in this folder were made from. Release 0.1.0 wrote them, and they never change."""

import numpy as np
from support import Net, normal

from onnxjit.compiler import target

FEED = {"x": normal(2, 16, 12, 12), "tokens": normal(2, 9, 24)}


def tuned_model():
    """It has a problem for each engine of the CPU that has knobs, with sizes that are left open."""
    net = Net()
    y = net.Relu(
        net.Conv(net.input("x", ["n", 16, 12, 12]), normal(16, 16, 3, 3) / 12, pads=[1] * 4)
    )
    y = net.Sigmoid(net.Conv(y, normal(16, 1, 3, 3), group=16))
    y = net.MaxPool(net.Conv(y, normal(24, 16, 1, 1)), kernel_shape=[2, 2], strides=[2, 2])
    q = net.MatMul(net.input("tokens", ["n", "t", 24]), normal(24, 24) / np.float32(24))
    scores = net.Softmax(net.MatMul(q, net.Transpose("tokens", perm=[0, 2, 1])))
    return net.model(y, net.MatMul(scores, "tokens"))


def generic_processor():
    """A tuning file names its processor, so this gives the same name on every machine."""
    host = target.host_target()
    return target.Target(host.triple, "generic", host.features, 16, 16)
