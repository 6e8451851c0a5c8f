"""Repeats a kernel launch when an op is called again with the same shapes.

Checking, making views and choosing a back end cost more than scoring a few hundred keys, yet depend
only on a call's signature: its shapes, strides, dtypes, options and our environment variables. So
the first call's launch is kept, and later ones give it new addresses. The kernels check values on
every launch. This holds as long as an op's only effect on its outputs is its one launch.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops.backends.cpu import extension
from npu_ops.backends.interface import MISS, UNCACHEABLE

_MOST_SIGNATURES = 256
_WRAPPERS: dict[type, Callable[[list[Tensor]], object]] = {
    Tensor: itemgetter(0),
    tuple: tuple,
    list: list,
    type(None): lambda results: None,
}


class _Recording(NamedTuple):
    run: Callable[[list[int]], None]  # takes the addresses of the arguments and then the results
    device: torch.device
    results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides, dtype
    # From the list of results, what the op returns.
    wrap: Callable[[list[Tensor]], object]


class LaunchCache:
    """One op's recordings. Its first `written` arguments are outputs."""

    on_gpu = False

    def __init__(self, written: int) -> None:
        # A GPU's signature says how its tensors overlap, so there a written one may too.
        self._written = 0 if self.on_gpu else written
        self._recordings: dict[bytes, _Recording] = {}

    def repeat(self, arguments: tuple[Any, ...]) -> Any:
        if getattr(arguments[0], "is_cpu", self.on_gpu) == self.on_gpu and arguments[0] is not None:
            return UNCACHEABLE
        inspected = extension.native.inspect(arguments, self._written, self.on_gpu)
        if inspected is None:
            return UNCACHEABLE
        signature, addresses = inspected
        recording = self._recordings.get(signature)
        if recording is None:
            return MISS

        run, device, result_kinds, wrap = recording
        results = []
        for shape, strides, dtype in result_kinds:
            result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            results.append(result)
            addresses.append(result.data_ptr())
        try:
            run(addresses)
        except extension.native.OutOfRange:
            return MISS  # the full path names the bad value
        return wrap(results)

    def record(self, arguments: tuple[Any, ...], ran: object, returned: Any) -> None:
        """Keep a finished call, if it was one launch on the arguments and results themselves."""
        inspected = extension.native.inspect(arguments, self._written, self.on_gpu)
        if inspected is None:
            return
        signature, addresses = inspected
        results = [returned] if isinstance(returned, Tensor) else returned or []
        addresses += [result.data_ptr() for result in results]
        owners = (*arguments, *results)
        if (run := self.runner(ran, owners, addresses)) is None:
            return

        if len(self._recordings) >= _MOST_SIGNATURES:
            self._recordings.clear()
        self._recordings[signature] = _Recording(
            run,
            next(x.device for x in owners if isinstance(x, Tensor)),
            [(tuple(result.shape), result.stride(), result.dtype) for result in results],
            _WRAPPERS[type(returned)],
        )

    def runner(
        self, ran: object, owners: Sequence[Any], addresses: list[int]
    ) -> Callable[[list[int]], None] | None:
        """Return what repeats the kernel's work, or None if it read a copy of an argument."""
        if not isinstance(ran, extension.native.Launch) or not set(ran.addresses) <= set(addresses):
            return None
        run, pick = ran.run, itemgetter(*map(addresses.index, ran.addresses))
        return lambda at: run(pick(at), torch.get_num_threads())
