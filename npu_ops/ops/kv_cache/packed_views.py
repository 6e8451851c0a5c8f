"""Strided views of the parts of another library's packed cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.formats import packed

_ROW_BYTES = {"deepgemm_index": 132} | dict.fromkeys(packed.MLA_OFFSETS, packed.ROW_BYTES)
_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


class PackedViews(NamedTuple):
    """Strided views of one cache. Each starts [pages, page_size, 1].

    Attributes:
        values: The codes: 128 channels for an index cache, 512 for MLA.
        scales: float32: no further axis for an index cache, 4 groups for MLA.
        rope: 64 channels for MLA; None for an index cache.
    """

    values: Tensor
    scales: Tensor
    rope: Tensor | None


def packed_views(
    cache: Tensor, format: str, *, rope_dtype: torch.dtype = torch.bfloat16
) -> PackedViews:
    """Name the parts of another library's packed cache, for our ops to read and write in place.

    Call it once, outside `torch.compile`: it breaks a graph.

    Args:
        cache: Bytes [pages, page_size, 1, 132 or 656]. The codes are int8 if its dtype is, and
            float8_e4m3fn if it is that or uint8.
        format: "deepgemm_index" (a page holds all its codes, then all its scales), "flashmla" (a
            row is codes, scales, rope) or "ascend_mla" (codes, rope, scales).
        rope_dtype: bfloat16 or float16.

    Raises:
        ParametersInvalid: For a bad argument.
    """
    if torch.compiler.is_compiling():
        # A break in the graph: inductor misplaces writes through a view of another dtype.
        outside: Any = torch.compiler.disable(packed_views)
        views: PackedViews = outside(cache, format, rope_dtype=rope_dtype)
        return views
    format = checks.as_choice("format", format, _ROW_BYTES)
    size = _ROW_BYTES[format]
    checks.check_rank(
        "cache", checks.as_tensor("cache", cache), 4, f"[pages, page_size, 1, {size}]"
    )
    pages, page_size = cache.shape[:2]
    checks.check_tensor("cache", cache, (pages, page_size, 1, size), _BYTES, cache.device)
    checks.check_dtype("rope_dtype", rope_dtype, (torch.bfloat16, torch.float16))
    rows = cache[:, :, 0]
    page_stride, row_stride, byte_stride = rows.stride()
    aligned = rows.storage_offset() % 4 == 0
    whole_pages = format != "deepgemm_index" or page_size <= 1 or row_stride == size
    if not (
        aligned and whole_pages and byte_stride == 1 and page_stride % 4 == row_stride % 4 == 0
    ):
        unit = "pages" if format == "deepgemm_index" else "rows"
        checks.refuse(
            "cache", f"contiguous {unit} that start on 4 bytes", f"strides {list(cache.stride())}"
        )

    code = torch.int8 if cache.dtype == torch.int8 else torch.float8_e4m3fn
    if format == "deepgemm_index":
        page, split = rows.flatten(1), 128 * page_size
        values = _part(page, 0, split, code).unflatten(1, (page_size, 1, 128))
        return PackedViews(
            values, _part(page, split, 4 * page_size, torch.float32)[..., None], None
        )
    scales, rope = packed.MLA_OFFSETS[format]
    parts = (
        (0, packed.LATENT_BYTES, code),
        (scales, packed.SCALE_BYTES, torch.float32),
        (rope, packed.ROPE_BYTES, rope_dtype),
    )
    return PackedViews(*(_part(rows, *part)[:, :, None] for part in parts))


def _part(bytes_: Tensor, start: int, size: int, dtype: torch.dtype) -> Tensor:
    return bytes_.narrow(-1, start, size).view(dtype)
