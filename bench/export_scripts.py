"""Exports scripted PyTorch programs with loops and branches. Runs in its own environment.

Beside each model it saves some inputs, with the results that PyTorch gives for them.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn


class Recurrent(nn.Module):
    """A cell that is written by hand, whose states are collected in a list."""

    def __init__(self) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(32, 32), nn.Linear(16, 32)

    def forward(self, x: Tensor) -> Tensor:
        state, states = torch.zeros(32), []
        for step in range(x.size(0)):
            state = torch.tanh(self.inner(state) + self.outer(x[step]))
            states.append(state)
        return torch.stack(states)


class Greedy(nn.Module):
    """A decoder whose text grows until it gives the last token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(200, 16), nn.Linear(16, 200)

    def forward(self, x: Tensor) -> Tensor:
        tokens, step, going = torch.zeros(1, dtype=torch.int64), 0, True
        while going:
            seen = self.embed(tokens)
            token = self.head(seen.mean(0) + seen[-1] + x[step]).argmax()
            tokens = torch.cat([tokens, token.unsqueeze(0)])
            step += 1
            going = bool(token != 199) and step < x.size(0)
        return tokens


class Newton(nn.Module):
    """Square roots, until they stop changing."""

    def forward(self, x: Tensor) -> Tensor:
        square = x.abs() + 1
        root = square * 100
        while bool((root * root - square).abs().max() > 1e-3):
            root = (root + square / root) / 2
        return root


class Branching(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        total = torch.zeros(16)
        for step in range(x.size(0)):
            row = x[step]
            if bool(row.sum() > 0):
                total = total + row.relu()
            elif bool(row[0] > 0):
                total = total * 0.5
            else:
                total = total - row
        return total


class InPlace(nn.Module):
    """A running mean, which is written into the rows of its result."""

    def forward(self, x: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for step in range(1, x.size(0)):
            y[step] = 0.9 * y[step - 1] + 0.1 * x[step]
        return y


class Nested(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        total = torch.zeros(16)
        for outer in range(x.size(0)):
            for inner in range(outer % 5):
                total = torch.sin(total + x[outer] * x[inner])
        return total


PROGRAMS = {
    "script_rnn": Recurrent,
    "script_greedy": Greedy,
    "script_newton": Newton,
    "script_branches": Branching,
    "script_in_place": InPlace,
    "script_nested": Nested,
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    program = torch.jit.script(PROGRAMS[name]().eval())
    inputs = [torch.randn(steps, 16) for steps in (7, 2, 60)]
    with torch.no_grad():
        np.savez(path.with_suffix(".npz"), *(y for x in inputs for y in (x, program(x))))
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}, "dynamo": False}
    torch.onnx.export(program, (inputs[0],), partial := path.with_suffix(".part"), **options)
    partial.replace(path)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
