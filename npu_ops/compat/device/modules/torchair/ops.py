"""Events that order the streams of a compiled graph. Here every op has finished when it returns."""

from torch import Tensor

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu.npu.streams import Event


def npu_create_tagged_event(tag: str) -> Event:
    return Event()


def npu_tagged_event_record(event: Event) -> None:
    event.record()


def npu_tagged_event_wait(event: Event) -> None:
    event.wait()


def npu_record_tagged_stream(input: Tensor, tagged_stream: str) -> None:
    """Memory is never reused early, so there is nothing to record."""


__getattr__ = missing.attribute_finder(__name__)
