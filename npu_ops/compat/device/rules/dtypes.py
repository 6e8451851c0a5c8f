"""The groups of dtypes that CANN's lists are made of, and their names."""

from collections.abc import Sequence

import torch

Dtypes = frozenset[torch.dtype]

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32})
BFLOAT16, FLOAT64 = frozenset({torch.bfloat16}), frozenset({torch.float64})
INT8, UINT8 = frozenset({torch.int8}), frozenset({torch.uint8})
INT16, UINT16 = frozenset({torch.int16}), frozenset({torch.uint16})
INT32, UINT32 = frozenset({torch.int32}), frozenset({torch.uint32})
INT64, UINT64 = frozenset({torch.int64}), frozenset({torch.uint64})
BOOL = frozenset({torch.bool})
COMPLEX32, COMPLEX64 = frozenset({torch.complex32}), frozenset({torch.complex64})
E8M0 = frozenset({torch.float8_e8m0fnu})

INTEGERS = INT8 | INT16 | INT32 | INT64 | UINT8
WIDE_UNSIGNED = UINT16 | UINT32 | UINT64
COMPLEX = COMPLEX64 | {torch.complex128}
FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
NUMBERS = FLOATS | FLOAT64 | INTEGERS
REAL = NUMBERS | BOOL

EIGHT_BIT_FLOATS = FP8 | E8M0 | {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
# Others are never refused. torch_npu turns a cast to float64 into one to float32, so a tensor that
# is float64 here may not be so on a card; and it passes packed dtypes under other names.
JUDGED = (REAL - FLOAT64) | WIDE_UNSIGNED | COMPLEX | COMPLEX32 | EIGHT_BIT_FLOATS

GROUPS = {
    "floats": FLOATS,
    "integers": INTEGERS,
    "wide unsigned": WIDE_UNSIGNED,
    "complex": COMPLEX,
    "fp8": FP8,
}


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spell(dtypes: Dtypes) -> str:
    return join(_names(dtypes), "or")


def summarise(dtypes: Dtypes) -> str:
    """As `spell`, with each whole group under its name."""
    whole = {title: group for title, group in GROUPS.items() if group <= dtypes}
    return join([*whole, *_names(dtypes.difference(*whole.values()))], "or")


def join(words: Sequence[str], last: str) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} {last} {words[-1]}"


def _names(dtypes: Dtypes) -> list[str]:
    def order(dtype: torch.dtype) -> tuple[bool, bool, int, str]:
        return dtype.is_complex, not dtype.is_floating_point, dtype.itemsize, str(dtype)

    return [name(dtype) for dtype in sorted(dtypes, key=order)]
