"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import operator
import reprlib
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from npu_ops.errors import ParametersInvalid

INDEX_DTYPES = (torch.int32, torch.int64)
WIDE_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT_DTYPES = (
    *WIDE_FLOAT_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
)
STORED_DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    *INDEX_DTYPES,
    *WIDE_FLOAT_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)

INT32_MAX = (1 << 31) - 1
MAX_KEYS = 1 << 28
MAX_TOP_K = 1 << 20
MAX_HEADS = 1 << 16
MAX_RATIO = 1 << 16  # tokens for each compressed key
MAX_WIDTH = 1 << 16  # an int8 dot product of twice this would overflow int32

# A tensor, or Python integers of the same shape.
Integers = Tensor | Sequence[Any] | int
T = TypeVar("T")


def refuse(name: str, expected: str, got: object) -> NoReturn:
    raise ParametersInvalid(f"{name}: expected {expected}, got {got}")


def shown(value: object) -> str:
    return f"{type(value).__name__} {reprlib.repr(value)}"


# Python types. The public functions check these, before torch's schema would with a RuntimeError.


def as_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        refuse(name, "a tensor", shown(value))
    if value.is_nested:
        refuse(name, "a dense tensor", "a nested one")
    return value


def as_optional_tensor(name: str, value: object) -> Tensor | None:
    return None if value is None else as_tensor(name, value)


def as_integers(name: str, value: Integers, like: object = None) -> Tensor:
    """Return `value` as a tensor. Python integers go to the device of `like`, if it has one."""
    if isinstance(value, Tensor) or value is None:
        return as_tensor(name, value)
    try:
        tensor = torch.tensor(value, device=like.device if isinstance(like, Tensor) else None)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        refuse(name, "a tensor or a rectangular list of 64-bit integers", shown(value))
    return tensor if tensor.numel() else tensor.long()  # torch reads an empty list as floats


def shaped_if_empty(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Python's `[]` cannot give the sizes of its later axes, so it takes those of `shape`."""
    if tensor.numel() == 0 and tensor.ndim < len(shape) and tensor.shape == shape[: tensor.ndim]:
        return tensor.view(shape)
    return tensor


def as_integer(name: str, value: Any, expected: str = "an integer") -> int:
    if isinstance(value, bool):
        refuse(name, expected, shown(value))
    if isinstance(value, int | torch.SymInt):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        refuse(name, expected, shown(value))


def as_count(name: str, value: object) -> int:
    """Return the number of positions to select."""
    count = as_integer(name, value)
    check_size(name, count, 0, MAX_TOP_K, "positions")
    return count


def as_size(name: str, value: object, least: int = 0, most: int = INT32_MAX) -> int:
    if type(value) is int and least <= value <= most:
        return value  # spares two calls, on a path that takes microseconds in all
    size = as_integer(name, value)
    check_between(name, size, least, most)
    return size


def as_optional_size(name: str, value: object, least: int = 0) -> int | None:
    return None if value is None else as_size(name, value, least)


def as_instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        refuse(name, f"a {kind.__name__}", shown(value))
    return value


def as_real(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, bool) or not isinstance(value, int | Real):
        refuse(name, "a number", shown(value))
    try:
        return float(value)
    except OverflowError:
        refuse(name, "a number that fits a float", shown(value))


def as_finite(name: str, value: object) -> float:
    if not -math.inf < (number := as_real(name, value)) < math.inf:
        refuse(name, "a finite number", number)
    return number


def as_flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, Tensor) or hasattr(value, "__len__") or value not in (0, 1):
        refuse(name, "True or False", shown(value))
    return bool(value)


def as_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the choice that `value` names, in any letter case."""
    if isinstance(value, str):
        if value in choices:
            return value
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
    refuse(name, "one of " + ", ".join(choices), reprlib.repr(value))


# Shapes, dtypes and devices. The registered ops and their fake kernels check these.


def check_size(name: str, size: int, least: int, most: int, unit: str) -> None:
    if size < least or size > most:
        refuse(name, f"{least} to {most} {unit}", size)


def check_between(name: str, size: int | None, least: int = 0, most: int = INT32_MAX) -> None:
    """Check a size, if it was given. One that a graph learns only as it runs is checked then."""
    if isinstance(size, int) and not least <= size <= most:
        refuse(name, f"{least} to {most}", size)


def check_above(name: str, value: float, floor: float) -> None:
    if not floor < value < math.inf:
        refuse(name, f"a finite number above {floor}", value)


def check_not_negative(name: str, value: float) -> None:
    if not 0 <= as_real(name, value) < math.inf:
        refuse(name, "a finite number of 0 or more", value)


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in dtypes:
        refuse(name, "dtype " + " or ".join(map(str, dtypes)), repr(dtype))
    return dtype


def check_kind(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.layout != torch.strided:
        refuse(name, "a dense tensor", tensor.layout)
    if tensor.device != device:
        refuse(name, f"device {device}, like the other tensors", tensor.device)


def check_rank(name: str, tensor: Tensor, rank: int, axes: str) -> None:
    if tensor.ndim != rank:
        refuse(name, f"{rank} dimensions {axes}", f"shape {list(tensor.shape)}")


def check_least_rank(name: str, tensor: Tensor, rank: int, axes: str) -> None:
    if tensor.ndim < rank:
        refuse(name, f"{rank} or more dimensions {axes}", f"shape {list(tensor.shape)}")


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    """Check a tensor, if it was given."""
    if tensor is not None:
        if tensor.shape != shape:
            refuse(name, f"shape {list(shape)}", list(tensor.shape))
        check_kind(name, tensor, dtypes, device)


# Values. These read the tensor, so on a device they synchronise.


def check_entries(name: str, tensor: Tensor, bad: Tensor, expected: str) -> None:
    """Refuse the first entry of `tensor` that `bad` marks."""
    if bad.any():
        index = bad.nonzero()[0].tolist()
        refuse(f"{name}{index or ''}", expected, tensor[tuple(index)].item())


def check_lengths(name: str, lengths: Tensor, most: int) -> None:
    wide = lengths.long()
    check_entries(name, lengths, (wide < 0) | (wide > most), f"a length from 0 to {most}")
