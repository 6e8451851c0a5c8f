"""Strided tensors and sizes, as kernels take them."""

from typing import NamedTuple, TypeAlias, overload

import triton
import triton.language as tl
from torch import Tensor

Value: TypeAlias = tl.tensor  # a scalar, block or pointer inside a kernel


def unspecialised(size: int) -> int:
    """Triton compiles again for an integer that is 1 or a multiple of 16. This one never is."""
    return ~(2 * size)


@triton.jit
def restored(size: Value) -> Value:
    """Undo `unspecialised`."""
    return ~size >> 1


class View(NamedTuple):
    base: Value
    strides: tuple[int, ...]
    is_unspecialised: tl.constexpr


@overload
def bulk_view(tensor: Tensor) -> View: ...
@overload
def bulk_view(tensor: None) -> None: ...
def bulk_view(tensor: Tensor | None) -> View | None:
    """For bulk data: the compiler sees the strides' alignment, and so can use wide loads."""
    return None if tensor is None else View(tensor, _four(tensor.stride()), tl.constexpr(False))


@overload
def small_view(tensor: Tensor) -> View: ...
@overload
def small_view(tensor: None) -> None: ...
def small_view(tensor: Tensor | None) -> View | None:
    """For small tensors, whose strides change with the lengths."""
    if tensor is None:
        return None
    return View(tensor, tuple(map(unspecialised, _four(tensor.stride()))), tl.constexpr(True))


def _four(strides: tuple[int, ...]) -> tuple[int, ...]:
    return strides + (0,) * (4 - len(strides))


@triton.jit
def at(view: View, i: Value, j: Value = 0, k: Value = 0, channel: Value = 0) -> Value:
    """The address of an element, with 64-bit offsets."""
    a, b, c, d = view.strides
    if view.is_unspecialised:
        a, b, c, d = ~a >> 1, ~b >> 1, ~c >> 1, ~d >> 1
    row = tl.cast(i, tl.int64) * a + tl.cast(j, tl.int64) * b + tl.cast(k, tl.int64) * c
    return view.base + row + tl.cast(channel, tl.int64) * d


def padded(size: int, least: int = 1) -> int:
    """A block's sides are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
