"""Strided views of the parts of another library's packed cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.formats import packed

_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


class PackedViews(NamedTuple):
    """The parts of a quantised cache, as views or as separate tensors [pages, page_size, 1, ...].

    Attributes:
        values: The quantised channels, in int8 or float8_e4m3fn; or in uint8 for MXFP4.
        scales: One for each equal group of those channels. A single group needs no axis.
        rope: The row's last channels, which are not quantised; or None.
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
        cache: Bytes [pages, page_size, 1, the format's bytes a row]. 8-bit values are int8 if its
            dtype is, and float8_e4m3fn if it is that or uint8.
        format: For index keys, "deepgemm_index" (132 bytes a row) or "mxfp4_index" (68). For
            DeepSeek-V3.2's latents, "flashmla" or "ascend_mla" (656). For DeepSeek-V4's rows,
            "flashmla_v4" (584) or "ascend_v4" (640).
        rope_dtype: bfloat16 or float16.

    Raises:
        ParametersInvalid: For a bad argument.
    """
    if torch.compiler.is_compiling():
        # A break in the graph: inductor misplaces writes through a view of another dtype.
        outside: Any = torch.compiler.disable(packed_views)
        views: PackedViews = outside(cache, format, rope_dtype=rope_dtype)
        return views
    layout = packed.FORMATS[checks.as_choice("format", format, packed.FORMATS)]
    size = layout.row_bytes
    checks.check_rank(
        "cache", checks.as_tensor("cache", cache), 4, f"[pages, page_size, 1, {size}]"
    )
    pages, page_size = cache.shape[:2]
    checks.check_tensor("cache", cache, (pages, page_size, 1, size), _BYTES, cache.device)
    checks.check_dtype("rope_dtype", rope_dtype, (torch.bfloat16, torch.float16))
    rows = cache[:, :, 0]
    page_stride, row_stride, byte_stride = rows.stride()
    aligned = rows.storage_offset() % 4 == 0
    whole_pages = not layout.scales_last or page_size <= 1 or row_stride == size
    if not (
        aligned and whole_pages and byte_stride == 1 and page_stride % 4 == row_stride % 4 == 0
    ):
        unit = "pages" if layout.scales_last else "rows"
        checks.refuse(
            "cache", f"contiguous {unit} that start on 4 bytes", f"strides {list(cache.stride())}"
        )

    def part(where: range, dtype: torch.dtype) -> Tensor:
        section, start = rows, where.start
        if layout.scales_last:
            page, split = rows.flatten(1), layout.scales.start
            first, width = (0, split) if start < split else (split, size - split)
            section = page.narrow(1, first * page_size, width * page_size)
            section, start = section.view(pages, page_size, width), start - first
        return section.narrow(-1, start, len(where)).view(dtype)[:, :, None]

    code = torch.int8 if cache.dtype == torch.int8 else torch.float8_e4m3fn
    scales = part(layout.scales, layout.scale_dtype)
    return PackedViews(
        part(layout.values, layout.value_dtype or code),
        scales[..., 0] if scales.shape[-1] == 1 else scales,
        part(layout.rope, rope_dtype) if layout.rope else None,
    )
