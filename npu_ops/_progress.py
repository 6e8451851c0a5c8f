"""Shows on stderr that long work is advancing."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ERASE_LINE = "\r\x1b[K"
_TERMINAL_SECONDS = 1.0  # between redraws
_LOG_SECONDS = 30.0  # between reminders, which keep a CI job from looking stuck


@contextmanager
def working(what: str) -> Iterator[Callable[[str], None]]:
    """Show `what` while the block runs. Yield a function that names the present step.

    A terminal gets one line with the step and a running clock, which is erased at the end. A log
    gets a plain line at the start, and another every half minute.
    """
    stream, start, done = sys.stderr, time.monotonic(), threading.Event()
    is_terminal, text = stream.isatty(), what

    def show(clock: str) -> None:
        if is_terminal:  # a line that wrapped could not be erased
            room = shutil.get_terminal_size().columns - len(clock) - 1
            stream.write(_ERASE_LINE + text[:room] + clock)
        else:
            stream.write(f"{text}{clock}\n")
        stream.flush()

    def elapsed() -> str:
        return f" ({time.monotonic() - start:.0f} s)"

    def at_step(step: str) -> None:
        nonlocal text
        text = f"{what}: {step}"
        if is_terminal:
            show(elapsed())

    def tick() -> None:
        while not done.wait(_TERMINAL_SECONDS if is_terminal else _LOG_SECONDS):
            show(elapsed())

    show("")
    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield at_step
    finally:
        done.set()
        clock.join()
        if is_terminal:
            print(_ERASE_LINE, end="", file=stream, flush=True)
