"""The formats that keys and values are stored in. csrc/formats/key_formats.h has the same table."""

from typing import NamedTuple

import torch

from npu_ops.formats import mxfp4


class KeyFormat(NamedTuple):
    """How one head's key or value is stored.

    Attributes:
        storage_dtype: Of the tensor that holds it. An item may hold several values.
        bits: Of one value.
        scale_group: How many values share a scale. None leaves that to the scales' shape.
        scale_dtype: None allows any float dtype.
        inline_scales: How many numbers each group keeps in the row itself. With 0, any scales are
            in a tensor of their own.
    """

    name: str
    storage_dtype: torch.dtype
    bits: int
    scale_group: int | None = None
    scale_dtype: torch.dtype | None = None
    inline_scales: int = 0

    def scale_axes(self, width: int) -> tuple[int, ...]:
        """The axes that a tensor of scales has in place of a row's `width` values."""
        return () if self.scale_group is None else (-(-width // self.scale_group),)

    def width_of(self, rows: torch.Tensor) -> int:
        """The values in each row of a tensor that holds no scales."""
        return rows.shape[-1] * (8 * self.storage_dtype.itemsize // self.bits)

    def row_items(self, width: int) -> int:
        """The items of `storage_dtype` that hold `width` values, padded to whole groups."""
        if self.bits == 8 * self.storage_dtype.itemsize and not self.inline_scales:
            return width
        [groups] = self.scale_axes(width) or [1]
        values = groups * self.scale_group if self.scale_group else width
        scale_bytes = self.inline_scales * (self.scale_dtype or torch.float32).itemsize
        return (-(-values * self.bits // 8) + groups * scale_bytes) // self.storage_dtype.itemsize


TQ_BLOCK = 32
MXFP4 = KeyFormat("mxfp4", torch.uint8, 4, mxfp4.GROUP, torch.float8_e8m0fnu)
KEY_FORMATS = {
    each.name: each
    for each in (
        KeyFormat("float32", torch.float32, 32),
        KeyFormat("float16", torch.float16, 16),
        KeyFormat("bfloat16", torch.bfloat16, 16),
        KeyFormat("int8_affine", torch.uint8, 8, None, torch.float32, inline_scales=2),
        KeyFormat("tq3", torch.uint8, 3, TQ_BLOCK, torch.float16, inline_scales=1),
        KeyFormat("tq4", torch.uint8, 4, TQ_BLOCK, torch.float16, inline_scales=1),
        KeyFormat("int8", torch.int8, 8),
        KeyFormat("float8_e4m3fn", torch.float8_e4m3fn, 8),
        MXFP4,
    )
}
# The formats that hold one value in each item, so that a tensor's dtype alone identifies them.
BY_DTYPE = {x.storage_dtype: x for x in KEY_FORMATS.values() if x.storage_dtype != torch.uint8}
FLOAT_DTYPES = tuple(dtype for dtype, each in BY_DTYPE.items() if each.bits > 8)
QUANTISED_DTYPES = tuple(dtype for dtype in BY_DTYPE if dtype not in FLOAT_DTYPES)
STORED_DTYPES = tuple(BY_DTYPE)

MODES = ("none", "int8", "tq3", "tq4")  # of KVCache


def of_mode(mode: str, dtype: torch.dtype) -> KeyFormat:
    """Return the format of a cache in `mode` whose values are of `dtype`."""
    if mode == "none":
        return BY_DTYPE[dtype]
    return KEY_FORMATS["int8_affine" if mode == "int8" else mode]
