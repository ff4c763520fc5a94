"""Exports Keras's recurrent layers over masked tokens, which become loops. Runs in its own
environment. Beside each model it saves some inputs, with the results that Keras gives for them."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

RECURRENT = {
    "keras_lstm": lambda: [layers.LSTM(64)],
    "keras_gru": lambda: [
        layers.Bidirectional(layers.GRU(32, return_sequences=True)),
        layers.GRU(32),
    ],
}


def export(name: str, path: Path) -> None:
    keras.utils.set_random_seed(0)
    first = [
        keras.Input([None], dtype="int32", name="x"),
        layers.Embedding(5000, 64, mask_zero=True),
    ]
    model = keras.Sequential([*first, *RECURRENT[name](), layers.Dense(4)])
    inputs = [np.random.randint(1, 5000, shape, np.int32) for shape in ((3, 9), (1, 1), (8, 40))]
    for x in inputs:
        x[1::2, x.shape[1] // 2 :] = 0
    np.savez(path.with_suffix(".npz"), *(y for x in inputs for y in (x, model(x))))
    model.export(str(partial := path.with_suffix(".part.onnx")), format="onnx")
    partial.replace(path)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
