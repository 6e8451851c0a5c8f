"""Small additions to PyPTO's language."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pypto

Tensor = Any  # pypto.Tensor
Scalar = Any  # an int, or a pypto.SymbolicScalar that is known only when the kernel runs
_scopes = itertools.count(1)


def window(tensor: Tensor, shape: list[int], offsets: list[Scalar]) -> Tensor:
    """A view that lies wholly inside `tensor`. Saying so lets its results stay on the chip."""
    return pypto.view(tensor, shape, offsets, valid_shape=shape)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else pypto.concat(list(parts), axis)


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    """Round to the nearest, with ties to even."""
    if tensor.dtype == dtype:
        return tensor
    if dtype == pypto.DT_FP32:
        return pypto.cast(tensor, dtype)
    return pypto.cast(tensor, dtype, pypto.CastMode.CAST_RINT)


def clamped(value: Scalar, most: Scalar) -> Scalar:
    return pypto.min(pypto.max(value, 0), most)


@contextmanager
def one_task() -> Iterator[None]:
    """Make the connected operations inside one task, which the compiler joins to no other."""
    pypto.set_pass_options(sg_set_scope=next(_scopes))
    yield
    pypto.set_pass_options(sg_set_scope=-1)


def each(name: str, *bounds: Scalar) -> Iterator[Scalar]:
    """A loop that is traced once and run on the device. Its steps may run on different cores."""
    yield from pypto.loop(*bounds, name=name, idx_name=name)


def stage(name: str) -> Iterator[Scalar]:
    """A loop of one step: operations that stand between loops must be in one."""
    return each(name, 1)


def steps(name: str, count: Scalar, sizes: Iterable[int]) -> Iterator[tuple[Scalar, int]]:
    """Cover range(count) with (first, size), taking the largest sizes first and ending with 1.

    pypto.loop_unroll does the same, but multiplies the kernel's workspace by the largest size.
    """
    start = 0
    for size in sorted({*sizes, 1}, reverse=True):
        stop = count - (count - start) % size
        for first in each(f"{name}_by_{size}", start, stop, size):
            yield first, size
        start = stop
