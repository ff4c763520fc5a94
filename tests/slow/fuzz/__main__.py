"""Tries numbered cases in a child process, under a cap on memory and time, and lists the faults."""

import argparse
import faulthandler
import resource
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

_MEMORY = 6 << 30
_SECONDS_FOR_ONE = 30


def work(first: int, end: int, deadline: float) -> None:
    """Prints each number before its case, so that the parent knows which one killed it."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    faulthandler.enable()
    from fuzz.cases import attempt

    with tempfile.TemporaryDirectory() as folder:
        for number in range(first, end):
            if time.time() > deadline:
                return
            print(number, flush=True)
            faulthandler.dump_traceback_later(_SECONDS_FOR_ONE, exit=True)
            try:
                attempt(number, Path(folder))
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                place = [frame for frame in frames if "site-packages" not in frame.filename][-1]
                where = f"{Path(place.filename).name}:{place.lineno}"
                print(f"{number} {where} {error!r:.150}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    number, end, faults = options.first, options.first + options.cases, 0
    deadline = time.time() + options.seconds
    if options.child:
        work(number, end, deadline)
        return
    while number < end and (left := deadline - time.time()) > 0:
        rest = [f"--first={number}", f"--cases={end - number}", f"--seconds={left}", "--child"]
        command = [sys.executable, "-m", "fuzz", *rest]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                started, _, fault = line.strip().partition(" ")
                number = int(started) + 1
                if fault:
                    faults += 1
                    print(f"Case {started}: {fault}", flush=True)
        if not child.returncode:
            break
        faults += 1
        print(f"Case {number - 1} hung, or ended the process ({child.returncode}).", flush=True)
    print(f"{number - options.first} cases, {faults} faults.")
    sys.exit(bool(faults))


main()
