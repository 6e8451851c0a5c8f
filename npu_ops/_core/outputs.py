"""An op's output tensors: new ones or the caller's, kept apart from what the op reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.torch_private import is_alias
from npu_ops.backends.interface import AllocatedOutputs


class Outputs:
    """`given` holds the caller's tensors, by their names in the schema."""

    def __init__(self, given: dict[str, Tensor | None], inputs: Sequence[Any]) -> None:
        self.given, self._inputs = given, inputs
        self._pairs: list[tuple[Tensor, Tensor | None]] = []

    def allocate(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        label: str | None = None,
        any_strides: bool = False,
        strides: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Return the op's next result, for a kernel to fill: the caller's tensor if it suits.

        `label` names it in errors. `strides` are those of a new tensor.
        """
        like, result = self._inputs[0], None
        if (out := self.given.get(name)) is not None:
            check_output(label or name, out, shape, dtype, like)
            shared = any(isinstance(x, Tensor) and is_alias(out, x) for x in self._inputs)
            shared = shared or any(x is not None and _may_overlap(out, x) for _, x in self._pairs)
            result = out if not shared and (any_strides or out.is_contiguous()) else None
        if result is None and strides is not None:
            result = like.new_empty_strided(shape, strides, dtype=dtype)
        elif result is None:
            result = like.new_empty(shape, dtype=dtype)
        self._pairs.append((result, out))
        return result

    def finish(self, ran: object) -> list[Tensor]:
        """Return the results, given what the kernel returned."""
        if not isinstance(ran, AllocatedOutputs):
            return [x if out is None else copy_to_out(x, out) for x, out in self._pairs]
        pairs = zip(ran.results, self._pairs, strict=True)
        return [copy_to_out(x.reshape(like.shape).contiguous(), out) for x, (like, out) in pairs]


def check_output(
    name: str, out: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
) -> None:
    checks.check_tensor(name, out, shape, (dtype,), like.device)
    if out is not None and not out.is_contiguous():
        check_no_repeats(name, out)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share memory. Of a strided one, only the first element counts."""
    if not is_alias(first, second) or not first.numel() or not second.numel():
        return False
    spans = [
        (x.storage_offset() * x.itemsize, x.numel() * x.itemsize if x.is_contiguous() else 1)
        for x in (first, second)
    ]
    (start, size), (other_start, other_size) = spans
    return bool(start < other_start + other_size and other_start < start + size)


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    exact = first.is_contiguous() and second.is_contiguous()
    return overlap(first, second) if exact else is_alias(first, second)


def clone_if_aliased(written: Iterable[Tensor | None], *inputs: Tensor) -> list[Tensor]:
    """Return the inputs, with a copy of any that an op in place might overwrite as it reads."""
    targets = [each for each in written if each is not None]
    return [x.clone() if any(is_alias(x, each) for each in targets) else x for x in inputs]


def copy_to_out(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None or out is result:
        return result
    out.detach().copy_(result)
    return out


def check_no_repeats(name: str, out: Tensor) -> None:
    reach = 1 if out.numel() else 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            got = f"shape {list(out.shape)} with strides {list(out.stride())}"
            checks.refuse(name, "a tensor whose elements do not overlap", got)
        reach += stride * (size - 1)
