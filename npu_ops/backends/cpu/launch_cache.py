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
_CPU = torch.device("cpu")
_WRAPPERS: dict[type, Callable[[list[Tensor]], object]] = {
    Tensor: itemgetter(0),
    tuple: tuple,
    list: list,
    type(None): lambda results: None,
}


class _Recording(NamedTuple):
    run: Callable[[Sequence[int], int], None]
    # From the addresses of the arguments and then the results, those that the launch takes.
    pick: Callable[[list[int]], Sequence[int]]
    results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides, dtype
    # From the list of results, what the op returns.
    wrap: Callable[[list[Tensor]], object]


class LaunchCache:
    """One op's recordings. Its first `written` arguments are outputs."""

    def __init__(self, written: int) -> None:
        self._written = written
        self._recordings: dict[bytes, _Recording] = {}

    def repeat(self, arguments: tuple[Any, ...]) -> Any:
        if not getattr(arguments[0], "is_cpu", True):
            return UNCACHEABLE
        inspected = extension.native.inspect(arguments, self._written)
        if inspected is None:
            return UNCACHEABLE
        signature, addresses = inspected
        recording = self._recordings.get(signature)
        if recording is None:
            return MISS

        run, pick, result_kinds, wrap = recording
        results = []
        for shape, strides, dtype in result_kinds:
            result = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
            results.append(result)
            addresses.append(result.data_ptr())
        try:
            run(pick(addresses), torch.get_num_threads())
        except extension.native.OutOfRange:
            return MISS  # the full path names the bad value
        return wrap(results)

    def record(self, arguments: tuple[Any, ...], ran: object, returned: Any) -> None:
        """Keep a finished call, if it was one launch on the arguments and results themselves."""
        if not isinstance(ran, extension.native.Launch):
            return
        inspected = extension.native.inspect(arguments, self._written)
        if inspected is None:
            return
        signature, addresses = inspected
        results = [returned] if isinstance(returned, Tensor) else returned or []
        addresses += [result.data_ptr() for result in results]
        used = ran.addresses
        if not set(used) <= set(addresses):
            return  # it read a copy, which a replay would not make

        if len(self._recordings) >= _MOST_SIGNATURES:
            self._recordings.clear()
        self._recordings[signature] = _Recording(
            ran.run,
            itemgetter(*map(addresses.index, used)),
            [(tuple(result.shape), result.stride(), result.dtype) for result in results],
            _WRAPPERS[type(returned)],
        )
