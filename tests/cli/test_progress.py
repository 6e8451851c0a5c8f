import io
import sys
import time

import pytest

from npu_ops import _progress

ERASE = "\r\x1b[K"


def stderr(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    return stream


def test_a_log_gets_one_plain_line_for_short_work(monkeypatch):
    log = stderr(monkeypatch, False)
    with _progress.working("Checking") as at_step:
        at_step("topk")
    assert log.getvalue() == "Checking\n"


def test_a_log_is_reminded_of_long_work(monkeypatch):
    log = stderr(monkeypatch, False)
    monkeypatch.setattr(_progress, "_LOG_SECONDS", 0.01)
    with _progress.working("Checking") as at_step:
        at_step("topk")
        deadline = time.monotonic() + 30
        while "topk" not in log.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert log.getvalue().splitlines()[-1].startswith("Checking: topk (")


def test_a_terminal_gets_one_line_that_fits_and_is_erased_after_an_error(monkeypatch):
    terminal = stderr(monkeypatch, True)
    monkeypatch.setenv("COLUMNS", "30")

    def fail():
        with _progress.working("Checking") as at_step:
            at_step("topk, " * 20)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    *drawn, last = terminal.getvalue().split(ERASE)
    assert drawn[-1].startswith("Checking: topk")
    assert all(len(line) < 30 and "\n" not in line for line in drawn)
    assert last == ""
