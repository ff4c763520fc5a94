import shlex
import sys
import warnings

import numpy as np
import onnx
import pytest
from support import Net, normal

from onnxjit.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside m.onnx, and gives its error message, if any, and its output.
    `command.told` is then what went to standard error."""
    net, x = Net(), normal(5, 40)
    product = net.MatMul(net.input("x", ["n", 40]), normal(40, 30), name="[red]dense\x1b[0m")
    model = net.model(net.Add(product, net.input("z", ["n", "m"]), name="file"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    unsized = Net()
    unsized.Neg(unsized.input("z", ["n", "m"]))
    onnx.save(unsized.model(), tmp_path / "open.onnx")
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x)
    np.savez("both.npz", x=x, z=np.ones((5, 30), np.float32))
    np.save("objects.npy", np.array([{}]))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["onnxjit", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit, warnings.catch_warnings():
            main()
        shown, call.told = capsys.readouterr()
        return exit.value.code, shown

    return call
