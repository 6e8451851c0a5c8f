"""Makes a change to a cache all or nothing, wherever an error or Ctrl-C stops it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

# Each step is added before the write that it reverses, so it must do no harm if that write never
# happened, or if it runs twice.
UndoLog = list[Callable[[], object]]
T = TypeVar("T")


def atomically(change: Callable[..., T], *arguments: Any) -> T:
    """Return `change(log, *arguments)`. If that raises, run the log backwards first.

    This must be the caller's last statement: nothing reverses a change that has returned.
    """
    log: UndoLog = []
    try:
        return change(log, *arguments)
    except BaseException:
        while log:
            with suppress(KeyboardInterrupt):  # a second Ctrl-C
                log[-1]()
                log.pop()
        raise


def assign(log: UndoLog, owner: object, name: str, value: object) -> None:
    old = getattr(owner, name)
    log.append(lambda: setattr(owner, name, old))
    setattr(owner, name, value)
