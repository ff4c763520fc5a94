import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SHARED = [
    "while the queues work, can_release: False",
    "[6. 6. 6. 6.]",
    "afterwards, can_release: True",
]


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ("two_queues.py", SHARED),
        ("two_queues.py opencl:0", SHARED),
        pytest.param(
            "own_kernel.py", ["mean brightness on opencl:0: 0.500"], marks=pytest.mark.opencl
        ),
        ("native_operator.py", ["native", "[-1.  0.  7.]"]),
        ("native_operator.py OpenCLExecutionProvider", ["download", "native", "[-1.  0.  7.]"]),
    ],
)
def test_example(command, lines):
    if "native" in command and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    folder = Path(__file__).parents[1] / "examples"
    output = subprocess.check_output([sys.executable, *command.split()], cwd=folder, text=True)
    assert all(line in output for line in lines), output
