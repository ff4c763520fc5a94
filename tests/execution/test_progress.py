"""A long compile shows its progress on a terminal, and only there."""

import contextlib
import gc
import io
import signal
import sys
import threading

import pytest
from support import load, normal, one_node

import onnxjit
from onnxjit.execution import compiling, progress
from onnxjit.parallel import parallel_map


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def flush(self):
        self.written.set()


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, False), (True, True), (False, False)])
def test_the_line_is_drawn_and_erased(is_terminal, quiet, monkeypatch):
    screen, shows, compile_model = (
        Screen(is_terminal),
        is_terminal and not quiet,
        compiling.compile_model,
    )
    for name in ("stderr", "__stderr__"):
        monkeypatch.setattr(sys, name, screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)

    def slowly(*arguments):
        screen.written.wait(60 if shows else 0.05)
        return compile_model(*arguments)

    monkeypatch.setattr(compiling, "compile_model", slowly)
    load(one_node("Relu", normal(3))[0], quiet=quiet)
    *drawn, erased, rest = screen.getvalue().split("\r") if shows else ("", screen.getvalue())
    assert not erased.strip() and not rest and "\n" not in screen.getvalue()
    assert bool(drawn) == shows and all(line.startswith("onnxjit: compiling") for line in drawn)


def test_parallel_work_keeps_its_order_passes_errors_on_and_leaves_no_thread():
    before = threading.active_count()
    assert parallel_map(str, range(50), 3) == list(map(str, range(50)))
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda n: 1 / (n - 20), range(50), 3)
    assert threading.active_count() == before


@pytest.mark.parametrize("fails", [False, True])
def test_a_compile_and_a_run_change_no_setting_of_the_process_even_for_a_moment(fails):
    def settings():
        handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
        collector = gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()
        return handlers, collector, sys.getswitchinterval(), sys.getrecursionlimit()

    load(one_node("Relu", normal(3))[0])
    model, feed = one_node("MatMul", normal(2, 3), normal(3 + fails, 5))
    before, threads, seen = settings(), threading.active_count(), []
    sys.setprofile(lambda _, event, __: event == "call" and seen.append(settings() == before))
    try:
        with pytest.raises(onnxjit.Error) if fails else contextlib.nullcontext():
            load(model).run(None, feed)
    finally:
        sys.setprofile(None)
    assert len(seen) > 100 and all(seen) and threading.active_count() == threads
