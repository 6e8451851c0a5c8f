"""The checks that the emulated operators make of their arguments."""

from collections.abc import Collection, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.ascend.chips import CHIPS, Chip
from npu_ops.compat.device.storage_format import Format, format_of
from npu_ops.compat.torch_npu import _chip

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT32, BFLOAT16 = (torch.float32,), (torch.bfloat16,)
INT8, INT32, INT64 = (torch.int8,), (torch.int32,), (torch.int64,)
# A dtype reaches a schema's `int` as torch's own number, or as 256 + CANN's.
_NUMBERS = {
    torch.uint8: (0, 260),
    torch.int8: (1, 258),
    torch.int32: (3, 259),
    torch.float16: (5, 257),
    torch.float32: (6, 256),
    torch.qint8: (12,),
    torch.quint8: (13,),
    torch.qint32: (14,),
    torch.bfloat16: (15, 283),
    torch.quint4x2: (16,),
    torch.float8_e5m2: (23, 291),
    torch.float8_e4m3fn: (24, 292),
}


def not_emulated(mode: str) -> NoReturn:
    raise NotImplementedError(f"{mode} is not emulated")


def chip_name() -> str | None:
    return None if _chip.current is None else _chip.current.name


def chip() -> Chip:
    """The chip whose limits apply, which is an A3 if none is named."""
    return _chip.current or CHIPS["A3"]


def is_real(tensor: Tensor) -> bool:
    """Whether it has values. A fake tensor's storage is on the meta device."""
    return tensor.untyped_storage().device.type != "meta"


def one_of(name: str, value: object, choices: Sizes | Collection[object]) -> None:
    if isinstance(choices, Sizes) and not isinstance(value, int):
        return  # a size that a graph learns only as it runs
    _chip.enforce(unsupported(name, value, choices))


def multiple_of(name: str, size: int, step: int) -> None:
    if size % step:
        checks.refuse(name, f"a multiple of {step}", size)


def absent(reason: str, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            checks.refuse(name, f"None, {reason}", "a tensor")


def expect(
    name: str, tensor: Tensor | None, shape: Sequence[int | str], dtypes: Collection[torch.dtype]
) -> Tensor:
    """Check a tensor that must be given. A word in `shape` stands for any size."""
    tensor = checks.as_tensor(name, tensor)
    if tensor.ndim != len(shape) or any(
        not isinstance(size, str) and size != got
        for size, got in zip(shape, tensor.shape, strict=True)
    ):
        checks.refuse(name, f"shape [{', '.join(map(str, shape))}]", list(tensor.shape))
    one_of(name, tensor.dtype, dtypes)
    return tensor


def expect_optional(
    name: str, tensor: Tensor | None, shape: Sequence[int | str], dtypes: Collection[torch.dtype]
) -> None:
    if tensor is not None:
        expect(name, tensor, shape, dtypes)


def expect_entries(name: str, tensor: Tensor, least: int, most: int) -> None:
    """A card does not check indices: it reads or writes out of bounds."""
    if is_real(tensor):
        checks.check_entries(name, tensor, (tensor < least) | (tensor > most), f"{least} to {most}")


def expect_contiguous(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            checks.refuse(name, "a contiguous tensor", f"strides {list(tensor.stride())}")


def expect_contiguous_pages(**caches: Tensor) -> None:
    """The kernel is given the stride between pages, and no other."""
    for name, cache in caches.items():
        if cache.ndim and not cache[:1].is_contiguous():
            checks.refuse(name, "contiguous pages", f"strides {list(cache.stride())}")


def expect_int8(name: str, tensor: Tensor) -> None:
    if tensor.dtype == torch.int32:
        not_emulated(f"{name} of packed int4")
    if tensor.dtype in (*FP8, torch.uint8) and chip_name() in ("A5", None):
        not_emulated(f"{name} of fp8, hifloat8 or fp4")
    one_of(name, tensor.dtype, INT8)


def expect_nz(name: str, weight: Tensor) -> None:
    if is_real(weight) and (tag := format_of(weight)) not in (None, Format.FRACTAL_NZ):
        checks.refuse(name, f"the NZ format, from npu_format_cast({name}, 29)", f"format {tag}")


def as_dtype(name: str, number: torch.dtype | int) -> torch.dtype:
    if isinstance(number, torch.dtype):
        return number
    for dtype, numbers in _NUMBERS.items():
        if number in numbers:
            return dtype
    if number > 256 and chip_name() in ("A5", None):
        not_emulated(f"{name}={number}")
    checks.refuse(name, "the number of a dtype that the chip has", number)
