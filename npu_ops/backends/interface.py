"""What a back end is, as the dispatcher sees it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor


class Call(Protocol):
    """An op's arguments in canonical form, with the outputs that a kernel fills."""

    @property
    def device(self) -> torch.device: ...

    def check_values(self) -> None:
        """Raise ParametersInvalid for a bad length, page id or index."""


class Made:
    """Results that a kernel allocated itself, in the order of the call's outputs and in any shape.

    The op returns these instead, which saves a copy.
    """

    def __init__(self, *results: Tensor) -> None:
        self.results = results


Factors = TypeVar("Factors", Tensor, Tensor | None)


def readable(factors: Factors) -> Factors:
    """Our kernels read floats of 16 bits or more in place."""
    return factors.float() if factors is not None and factors.itemsize == 1 else factors


class KernelMissing(Exception):
    """Found only on running it, with nothing written. From now on, its `refusal` says why."""


class Kernel(NamedTuple):
    # Fills the outputs, or returns them as Made. The cpu back end returns its launch, for replay.
    run: Callable[[Any], object]
    # Why the kernel cannot take a call, or None.
    refusal: Callable[[Any], str | None] | None = None


class Backend(NamedTuple):
    name: str
    # The device type it serves; None for any.
    device_type: str | None
    kernels: Mapping[str, Kernel]
    # Why it cannot run in this process, or None.
    unusable: Callable[[], str | None]
    # What it would run on, for people to read.
    detail: Callable[[], str]
    # Whether its kernels check values themselves, before writing.
    checks_values: bool = False
    # What stands in for its device if it is forced on CPU tensors, or None if nothing can.
    simulator: Callable[[], str | None] = lambda: None
