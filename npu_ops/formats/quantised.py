"""The 8-bit formats that quantisation writes, and the names that they go by."""

from typing import NamedTuple

import torch

from npu_ops._core import checks

HIFLOAT8 = torch.uint8  # torch has no such dtype; torch_npu stores it in this one


class CodeFormat(NamedTuple):
    name: str
    largest: float
    round_mode: str
    # torch's number for the dtype, if it has one; then torch_npu's, which is 256 + CANN's.
    numbers: tuple[int, ...]


FORMATS = {
    torch.int8: CodeFormat("int8", 127.0, "rint", (1, 258)),
    torch.float8_e4m3fn: CodeFormat("float8_e4m3fn", 448.0, "rint", (24, 292)),
    torch.float8_e5m2: CodeFormat("float8_e5m2", 57344.0, "rint", (23, 291)),
    HIFLOAT8: CodeFormat("hifloat8", 32768.0, "round", (290,)),
}
_BY_NUMBER = {number: dtype for dtype, format in FORMATS.items() for number in format.numbers}
_EXPECTED = ", ".join(
    f"{format.name} ({' or '.join(map(str, format.numbers))})" for format in FORMATS.values()
)


def stored_dtype(number: int) -> torch.dtype:
    """Return the dtype that holds the codes of the vendor's `dst_type` number."""
    if number not in _BY_NUMBER:
        _refuse(number)
    return _BY_NUMBER[number]


def as_number(dst_type: object) -> int:
    """Return the vendor's number for a `dst_type` given as a dtype or a number."""
    if isinstance(dst_type, torch.dtype):
        if dst_type not in FORMATS or dst_type == HIFLOAT8:
            _refuse(dst_type)
        return FORMATS[dst_type].numbers[0]
    number = checks.as_integer("dst_type", dst_type, "a torch dtype or torch_npu's number for one")
    stored_dtype(number)
    return number


def largest_code(dtype: torch.dtype, dst_type_max: float) -> float:
    """Return QMAX."""
    format = FORMATS[dtype]
    if dst_type_max == 0:
        return format.largest
    if dtype != HIFLOAT8:
        checks.refuse("dst_type_max", f"0, since dst_type is {format.name}", dst_type_max)
    if not 1 <= dst_type_max <= format.largest:
        checks.refuse("dst_type_max", f"0, or 1 to {format.largest:g}", dst_type_max)
    return dst_type_max


def _refuse(dst_type: object) -> None:
    is_int4 = str(dst_type) in ("torch.quint4x2", "torch.int4", "16", "285")
    got = f"{dst_type}, which is int4 and is not supported" if is_int4 else dst_type
    checks.refuse("dst_type", f"one of {_EXPECTED}", got)
