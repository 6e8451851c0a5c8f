"""Streams and events. Every op has finished when it returns, so they order nothing."""

from typing import Any

import torch

from npu_ops.compat.device import capture
from npu_ops.compat.device.modules.torch_npu.npu import utils

_current, _set_current = torch.accelerator.current_stream, torch.accelerator.set_stream
_TorchEvent = torch.Event  # vllm-ascend replaces that name with ours


class Stream(torch.Stream):
    def __new__(cls, device: utils.Device = None, priority: int = 0, **identity: int) -> "Stream":
        card = () if identity else (torch.device("npu", utils.index_of(device)),)
        made: Any = super().__new__
        stream: Stream = made(cls, *card, **identity)
        return stream

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @property
    def npu_stream(self) -> int:
        """A number that names the stream. On a card it is an address."""
        return self.stream_id


class Event(torch.Event):
    _timer: torch.Event

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess:
            raise NotImplementedError("the virtual NPU does not emulate interprocess events")
        made: Any = super().__new__
        event: Event = made(cls, "npu", enable_timing=enable_timing)
        # torch times only its own class of event.
        event._timer = _TorchEvent("npu", enable_timing=enable_timing)
        return event

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        self._timer.record(stream)

    def elapsed_time(self, end_event: Any) -> float:
        """The host's milliseconds between the two records. A card's time is not modelled."""
        return self._timer.elapsed_time(end_event._timer)


class ExternalEvent:
    """An event that a graph waits for, and that something outside the graph records."""

    def __init__(self) -> None:
        self._is_set = False

    def record(self, stream: Stream | None = None) -> None:
        self._set(True)

    def reset(self, stream: Stream | None = None) -> None:
        self._set(False)

    def wait(self, stream: Stream | None = None) -> None:
        if (capturing := capture.current()) is not None:
            capturing.add(lambda: self._is_set)

    def _set(self, value: bool) -> None:
        def step() -> bool:
            self._is_set = value
            return True

        if (capturing := capture.current()) is not None:
            capturing.add(step)
        else:
            step()
            capture.resume()


def _numbered(number: int, device: utils.Device) -> Stream:
    kind = _current().device_type
    return Stream(stream_id=number, device_index=utils.index_of(device), device_type=kind)


def current_stream(device: utils.Device = None) -> Stream:
    return _numbered(_current(utils.index_of(device)).stream_id, device)


def default_stream(device: utils.Device = None) -> Stream:
    return _numbered(0, device)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        _set_current(stream)


class StreamContext:
    """A context manager that makes a stream current, and its card too. None changes nothing."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._before: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before += current_stream(), current_stream(self.stream.device)
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            set_stream(self._before.pop())
            set_stream(self._before.pop())


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
