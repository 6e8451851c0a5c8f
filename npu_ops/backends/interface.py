"""What a back end is, as the dispatcher sees it, and how it declares its kernels."""

import functools
import importlib
import importlib.util
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

FAMILIES = ("indexer", "attention", "quantisation", "kv_cache", "compression", "metadata")
# What a launch cache answers for arguments that it has not seen, and for those it cannot keep.
MISS, UNCACHEABLE = object(), object()
Factors = TypeVar("Factors", Tensor, Tensor | None)
Run = TypeVar("Run", bound=Callable[[Any], object])


class Call(Protocol):
    """An op's arguments in canonical form, with the outputs that a kernel fills."""

    @property
    def device(self) -> torch.device: ...

    def check_values(self) -> None:
        """Raise ParametersInvalid for a bad length, page id or index."""


class AllocatedOutputs:
    """Results that a kernel allocated itself, in the order of the call's outputs and in any shape.

    The op returns these instead, which saves a copy.
    """

    def __init__(self, *results: Tensor) -> None:
        self.results = results


class LaunchCache(Protocol):
    """Repeats one op's launches, for arguments like those of an earlier call."""

    def repeat(self, arguments: tuple[Any, ...]) -> Any:
        """Return what the op would, or else MISS or UNCACHEABLE with nothing written."""

    def record(self, arguments: tuple[Any, ...], ran: object, returned: Any) -> None:
        """Keep a finished call, given what the kernel and the op returned."""


class KernelMissing(Exception):
    """Found only on running it, with nothing written. From now on, the kernel says why."""


class Kernel(NamedTuple):
    run: Callable[[Any], object]
    supports: Collection[str]
    unsupported_reason: Callable[[Any], str | None] | None
    is_fallback: Callable[[Any], bool] | None = None


_KERNELS: dict[str, dict[str, Kernel]] = defaultdict(dict)


def kernel(
    *ops: str,
    supports: Collection[str] = (),
    unsupported_reason: Callable[[Any], str | None] | None = None,
    is_fallback: Callable[[Any], bool] | None = None,
) -> Callable[[Run], Run]:
    """Declare a function as the kernel of these ops, in the back end whose package holds it.

    It fills the call's outputs, or returns AllocatedOutputs or something for its launch cache.

    Args:
        supports: The options that it implements, each a name or "name=value". A call that gives
            any other option a value that is not its default goes to the next back end.
        unsupported_reason: Says why it cannot take a call, or returns None.
        is_fallback: Says whether it would be slow at a call that it can take. It then gets the
            call only if no other back end for the device has better. Given None, it answers for
            an ordinary call.
    """

    def declare(run: Run) -> Run:
        declared = Kernel(run, frozenset(supports), unsupported_reason, is_fallback)
        _KERNELS[run.__module__.split(".")[2]].update(dict.fromkeys(ops, declared))
        return run

    return declare


@functools.cache
def _load_kernels(backend: str) -> dict[str, Kernel]:
    for name in (f"{__package__}.{backend}.{family}" for family in FAMILIES):
        if importlib.util.find_spec(name):
            for each in pkgutil.iter_modules(
                vars(importlib.import_module(name)).get("__path__", ())
            ):
                if not each.name.startswith("_"):
                    importlib.import_module(f"{name}.{each.name}")
    return _KERNELS[backend]


class Backend(NamedTuple):
    name: str
    # The device type it serves; None for any.
    device_type: str | None
    # Why it cannot run in this process, or None.
    unusable: Callable[[], str | None]
    # What it would run on, for people to read.
    detail: Callable[[], str]
    # Whether its kernels check values themselves, before writing.
    checks_values: bool = False
    # What stands in for its device if it is forced on CPU tensors, or None if nothing can.
    simulator: Callable[[], str | None] = lambda: None
    # What its kernels run in, on a device. What it yields, if anything, goes to the launch cache.
    context: Callable[[torch.device], AbstractContextManager[Any]] | None = lambda _: (
        torch.no_grad()
    )
    # Makes an op's cache, given how many of its first arguments it writes to.
    launch_cache: Callable[[int], LaunchCache] | None = None
    # Why it runs only when it is forced, or None.
    only_if_forced: Callable[[], str | None] = lambda: None

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """By op. The first use imports the modules that are named after the op families."""
        return _load_kernels(self.name)

    def may_have_kernel(self, op: str) -> bool:
        try:
            return op in self.kernels
        except ImportError:
            if self.unusable() is None:
                raise
            return True  # a library is missing, which is then the reason to pass it over

    def run(self, op: str, call: Call) -> object:
        if self.context is None:
            return self.kernels[op].run(call)
        with self.context(call.device) as recording:
            ran = self.kernels[op].run(call)
        return ran if recording is None else recording


def upcast_fp8(factors: Factors) -> Factors:
    """Our kernels read floats of 16 bits or more in place."""
    return factors.float() if factors is not None and factors.itemsize == 1 else factors
