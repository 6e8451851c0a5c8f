"""Reads the metadata of a call's tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_ops.compat.device.rules.dtypes import JUDGED, REAL
from npu_ops.compat.device.rules.rule import Arguments


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors(item)


def on_card(arguments: Arguments, names: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    """Leaves out empty inputs, for which torch_npu often returns before it calls CANN."""
    for name in names:
        for tensor in tensors(arguments[name]):
            if not tensor.is_cpu and (tensor.numel() or name == "out"):
                yield name, tensor


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def promoted(arguments: Arguments, names: tuple[str, ...]) -> torch.dtype | None:
    """The dtype that CANN computes in, if that is certain.

    Unlike torch, CANN lets a card's tensor with no dimensions widen the result. One on the host
    is a scalar, and matters only if it is of a higher kind.
    """
    operands = [tensor for name in names for tensor in tensors(arguments[name])]
    if not all(tensor.numel() for tensor in operands):
        return None
    dtypes = {tensor.dtype for tensor in operands if not tensor.is_cpu}
    if not dtypes or not dtypes <= JUDGED or (len(dtypes) > 1 and not dtypes <= REAL):
        return None
    result = dtypes.pop()
    for dtype in dtypes:
        result = torch.promote_types(result, dtype)
    kinds = (_kind(arguments[name]) for name in names if arguments[name] is not None)
    return result if max(kinds) <= _kind(result) else None


def _kind(value: torch.dtype | Tensor | complex) -> int:
    """Ranks booleans, integers, floats and complex numbers."""
    if isinstance(value, Tensor):
        value = value.dtype
    if isinstance(value, torch.dtype):
        return 3 if value.is_complex else 2 if value.is_floating_point else int(value != torch.bool)
    return (bool, int, float, complex).index(type(value))
