"""Runs tests and the core models with another system's Python: `python -m emulated -- COMMAND...`.

Each model starts cold and then warm, and has to give the results that it gives on this system.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from bench.method import ACCURACY_BAR, OURS, errors, heading, in_turns, row, start
from bench.worker import Worker
from bench.workloads import CORE

_THREADS = 2


def tests_pass(python: list[str], arguments: list[str]) -> bool:
    """Under Wine, Python needs pipes for its standard streams."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*python, "-m", "pytest", "-q", *arguments], **streams) as process:
        while content := process.stdout.read1():
            os.write(sys.stdout.fileno(), content)
    return not process.returncode


def pipe_errors() -> None:
    """Makes standard error a pipe for all workers, even where it was sent to a file."""
    relay = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=sys.stderr)
    os.dup2(relay.stdin.fileno(), sys.stderr.fileno())


def model_passes(python: list[str], name: str, rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        with Worker(cache, python) as worker:
            cold = start(worker, OURS, CORE[name], _THREADS)
        workers = {"here": Worker(), "there": Worker(cache, python)}
        _, warm = (
            start(stack.enter_context(x), OURS, CORE[name], _THREADS) for x in workers.values()
        )
        compiled, error = (
            workers["there"].call("has_imported", "llvmlite"),
            errors(workers, "here")["there"],
        )
        times = in_turns(workers, rounds)
    timing = [f"{median(x) * 1e3:.1f}" for x in times.values()] if rounds else ["", ""]
    ratio = f"{median(np.divide(times['there'], times['here'])):.2f}" if rounds else ""
    row(
        name,
        f"{cold:.2f}",
        "compiled again" if compiled else f"{warm:.2f}",
        *timing,
        ratio,
        f"{error:.0e}",
    )
    return error < ACCURACY_BAR and not compiled


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m emulated", description=__doc__)
    parser.add_argument("--tests", default="", help="the arguments for pytest, as one word")
    parser.add_argument("--models", nargs="*", choices=CORE, default=list(CORE))
    parser.add_argument("--rounds", type=int, default=0, help="of timing beside this system")
    parser.add_argument("python", nargs="+", help="the command that starts the other Python")
    options = parser.parse_args()
    os.chdir(Path(__file__).parents[3])
    pipe_errors()
    passed = [tests_pass(options.python, options.tests.split())] if options.tests else []
    columns = "Cold, s", "Warm, s", "Here, ms", "There, ms", "Ratio", "Error"
    heading("The core models", "Workload", *columns)
    passed += [model_passes(options.python, name, options.rounds) for name in options.models]
    sys.exit(not all(passed))


main()
