"""Records a graph and replays it. The C++ holds the runs of ops; this holds what lies between."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from npu_ops.compat.device import native, watchers


@dataclass
class Ops:
    """A run of ops. An update may replace it in a graph that is already captured."""

    recording: Any


# A callable returns whether the graph may go on, and is called again until it may.
Step = Ops | Callable[[], bool]
_thread = threading.local()


def current() -> "Capture | None":
    return getattr(_thread, "capture", None)


class Capture(watchers.Watcher):
    """Until `finish`, this thread's ops are recorded and have no effect."""

    def __init__(self) -> None:
        if current() is not None:
            raise RuntimeError("a graph is already being captured on this thread")
        self._steps: list[Step] = []
        native.controls.begin_capture()
        _thread.capture = self
        watchers.add(self)

    def cut(self) -> Ops:
        """End the present run of ops, and return it."""
        ops = Ops(native.controls.take_recording())
        self._steps.append(ops)
        return ops

    def add(self, step: Step) -> None:
        self.cut()
        self._steps.append(step)

    def finish(self) -> list[Step]:
        self.cut()
        watchers.remove(self)
        _thread.capture = None
        native.controls.end_capture()
        return self._steps

    def on_synchronisation(self, op: str, reason: str) -> None:
        if current() is self:
            raise RuntimeError(f"{op}: a graph cannot capture a host synchronisation ({reason})")


class _Waiting(watchers.Watcher):
    """A replay that waits for an ExternalEvent. Work that a card would queue behind it raises."""

    def __init__(self, progress: Iterator[bool]) -> None:
        self.progress = progress

    def on_launch(self, op: str, arguments: Mapping[str, Any]) -> None:
        if current() is None:
            self.on_synchronisation(op, "")

    def on_synchronisation(self, op: str, reason: str) -> None:
        raise NotImplementedError(
            f"{op}: the virtual NPU cannot queue work behind a graph that waits for an "
            "ExternalEvent; record the event first"
        )


def replay(steps: list[Step]) -> None:
    _advance(_progress(steps))


def resume() -> None:
    """Let each waiting replay go as far as it now can."""
    for waiting in [each for each in watchers.active if isinstance(each, _Waiting)]:
        watchers.remove(waiting)
        _advance(waiting.progress)


def _advance(progress: Iterator[bool]) -> None:
    if next(progress, False):
        watchers.add(_Waiting(progress))


def _progress(steps: list[Step]) -> Iterator[bool]:
    for step in steps:
        if isinstance(step, Ops):
            step.recording.replay()
        else:
            while not step():
                yield True
