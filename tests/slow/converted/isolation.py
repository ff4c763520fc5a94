"""Runs each step of the suite in a process of its own."""

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import onnxruntime

from converted.conversions import DoesNotApply

_MOST_SECONDS = 1800


class StepFailed(Exception):
    """A step raised an error, or its process died."""


def _quietly(function: Callable, *arguments: object) -> object:
    """ONNX Runtime's tools print and log at length, and leave files in the working folder."""
    signal.alarm(_MOST_SECONDS)
    logging.disable()
    onnxruntime.set_default_logger_severity(4)
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        try:
            return function(*arguments)
        except DoesNotApply:
            raise
        except Exception as error:  # not every class of theirs can be pickled
            raise StepFailed(f"{type(error).__name__}: {' '.join(str(error).split())}") from None


def isolated(function: Callable, *arguments: object) -> object:
    """Calls it in a process of its own, so that a crash costs one cell of the table."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        try:
            return pool.submit(_quietly, function, *arguments).result()
        except BrokenProcessPool:
            raise StepFailed(f"The process crashed, or took over {_MOST_SECONDS} s.") from None
