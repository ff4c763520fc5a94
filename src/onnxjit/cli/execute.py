"""`onnxjit exec`: runs a program with the alias first on the path of every Python in it."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Annotated

import typer

from onnxjit.api import alias, options
from onnxjit.cli import launcher
from onnxjit.cli.common import PrecisionName, SkipPadding

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}
"""All that follows the program's name is the program's."""


def execute(
    command: Annotated[
        list[str], typer.Argument(help="SCRIPT.py, -m MODULE or a program, and its arguments.")
    ],
    strict: Annotated[
        bool, typer.Option("--strict", help="Make every fallback in its sessions an error.")
    ] = False,
    precision: Annotated[
        PrecisionName | None,
        typer.Option(case_sensitive=False, help="That of the sessions which name none."),
    ] = None,
    skip_padding: SkipPadding = False,
) -> None:
    """Run a program with onnxjit in place of onnxruntime, in the Pythons that it starts too."""
    is_python = command[0].startswith("-") or command[0].endswith(".py")
    program = None if is_python else shutil.which(command[0])
    line = [program, *command[1:]] if program else [sys.executable, *command]
    paths = filter(None, [str(alias.FOLDER), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if strict:
        os.environ[options.ALL_STRICT] = "1"
    if precision:
        os.environ[options.PRECISION] = precision.value
    if skip_padding:
        os.environ[options.SKIP_PADDING] = "1"
    arguments = alias.MARKERS, " ".join(command[: 1 + (command[0] == "-m")]), *line
    if os.name == "posix":  # a new Python holds a fraction of the memory that this one does
        os.execv(sys.executable, [sys.executable, "-S", "-P", launcher.__file__, *arguments])
    launcher.main(*arguments)
