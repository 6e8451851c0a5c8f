"""Repeats an op's GPU launches when it is called again with the same shapes.

Triton's own launcher works out each kernel's specialisation on every call, which takes far longer
than a small decode does. An adapter starts its kernels with `launch`, and takes its working memory
from `scratch`. A call that did nothing else can then be repeated with new addresses alone.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import settings
from npu_ops.backends.cpu import launch_cache

_ALIGNMENT = 512  # that of torch's own allocations


class Recording:
    """What one call launched and allocated."""

    def __init__(self) -> None:
        self.launches: list[tuple[Any, tuple[int, ...], tuple[Any, ...]]] = []
        self.scratch: list[Tensor] = []


current: ContextVar[Recording] = ContextVar("recording")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    compiled = kernel[grid](*arguments, **options)
    arguments += tuple(options[name] for name in kernel.arg_names[len(arguments) :])
    current.get().launches.append((compiled, (*grid, 1, 1)[:3], arguments))


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    current.get().scratch.append(torch.empty(shape, dtype=dtype, device=device))
    return current.get().scratch[-1]


class LaunchCache(launch_cache.LaunchCache):
    on_gpu = True

    def runner(
        self, ran: object, owners: Sequence[Any], addresses: list[int]
    ) -> Callable[[list[int]], None] | None:
        if not isinstance(ran, Recording) or not ran.launches or settings.flag("NPU_OPS_CHECK"):
            return None
        pairs = enumerate(zip(owners, addresses, strict=True))
        places = [(f"at[{i}]", x, 0) for i, (x, address) in pairs if address]
        size = 0
        for each in ran.scratch:
            places.append(("work", each, size))
            size += -(-each.nbytes // _ALIGNMENT) * _ALIGNMENT
        names: dict[str, Any] = {"new": tuple.__new__}

        def named(value: Any) -> str:
            names[f"_{len(names)}"] = value
            return f"_{len(names) - 1}"

        def expression(value: Any) -> str:
            if isinstance(value, tuple):
                items = f"({''.join(expression(each) + ',' for each in value)})"
                return (
                    f"new({named(type(value))}, {items})"
                    if "at[" in items or "work" in items
                    else named(value)
                )
            if not isinstance(value, Tensor):
                return named(value)
            [(base, owner, offset), *_] = [x for x in places if _starts_within(value, x[1])]
            return f"{base} + {offset + value.data_ptr() - owner.data_ptr()}"

        try:
            calls = [
                f"{named(x[grid])}({', '.join(map(expression, given))})"
                for x, grid, given in ran.launches
            ]
        except ValueError:
            return None  # a kernel read a copy, which a repeat would not make
        launch_all, device = (
            eval(f"lambda at, work: ({', '.join(calls)})", names),
            places[0][1].device,
        )

        def run(at: list[int]) -> None:
            work = torch.empty(size, dtype=torch.uint8, device=device) if size else None
            if torch.cuda.current_device() == device.index:
                launch_all(at, 0 if work is None else work.data_ptr())
            else:
                with torch.cuda.device(device):
                    launch_all(at, 0 if work is None else work.data_ptr())

        return run


def _starts_within(view: Tensor, owner: Tensor) -> bool:
    last = sum(
        (size - 1) * stride for size, stride in zip(owner.shape, owner.stride(), strict=True)
    )
    return 0 <= view.data_ptr() - owner.data_ptr() < (last + 1) * owner.itemsize
