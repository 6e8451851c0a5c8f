"""A5's writers of DeepSeek-V4's quantised caches: 640-byte rows, and fp8 index keys."""

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.backends.ascend import v4
from npu_ops.compat.device.operators import pages
from npu_ops.compat.device.operators.arguments import (
    BFLOAT16,
    FLOAT32,
    FP8,
    HALVES,
    INT32,
    expect,
    expect_contiguous,
    expect_contiguous_pages,
    is_real,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.torch_npu import _chip

_A5 = ("A5",)
_GROUP = 128  # index channels that share a scale
_E4M3 = torch.float8_e4m3fn


@operator(
    """_C_ascend::kv_compress_epilog(Tensor(a!) kv_compress_cache, Tensor x, Tensor slot_mapping,
    int quant_group_size, int quant_mode, bool round_scale_flag, int layout) -> ()""",
    chips=_A5,
    modes="""It writes 640-byte rows, with e4m3 codes and an e8m0 scale for each 64 channels. A slot
    of -1 is skipped.""",
    missing="e5m2 codes, and other groups, scales and layouts.",
    source="vllm-ascend's binding, kernel and caller.",
)
@operator(
    """custom::kv_compress_epilog(Tensor(a!) kv_compress_cache, Tensor x, Tensor slot_mapping, *,
    int quant_group_size=64, int quant_mode=2, bool round_scale_flag=True, float scale=1.0)
    -> ()""",
    chips=_A5,
    modes="It is the `_C_ascend` operator.",
    missing="e5m2 codes, and other groups and scales.",
    source="cann-recipes-infer's binding and page.",
)
def kv_compress_epilog(
    kv_compress_cache: Tensor,
    x: Tensor,
    slot_mapping: Tensor,
    quant_group_size: int,
    quant_mode: int,
    round_scale_flag: bool,
    layout: int = 1,
) -> None:
    cache = kv_compress_cache
    one_of("kv_compress_cache", cache.dtype, FP8)
    for name, got, emulated in (
        ("kv_compress_cache", cache.dtype, _E4M3),
        ("quant_group_size", quant_group_size, v4.TILE),
        ("quant_mode", quant_mode, 2),
        ("round_scale_flag", round_scale_flag, True),
        ("layout", layout, 1),
    ):
        if got != emulated:
            not_emulated(f"{name}={got}")
    checks.check_size("kv_compress_cache", cache.ndim, 2, 4, "dimensions")
    expect("kv_compress_cache", cache, ("slots", *[1] * (cache.ndim - 2), v4.PACKED_BYTES), FP8)
    expect_contiguous_pages(kv_compress_cache=cache)
    expect("x", x, ("T", v4.WIDTH), BFLOAT16)
    expect("slot_mapping", slot_mapping, (len(x),), checks.INDEX_DTYPES)
    rows = cache.view(torch.uint8).view(len(cache), 1, 1, v4.PACKED_BYTES)
    pages.expect_slots("slot_mapping", slot_mapping, rows)
    if is_real(x):
        # The kernel clears each row's padding too.
        new = rows.new_zeros(len(x), *rows.shape[1:])
        views = npu_ops.packed_views(new, "ascend_v4")
        npu_ops.write_packed_cache(views, torch.arange(len(x)), x[:, None], backend=_chip.backend())
        pages.write(rows, slot_mapping, new)


@operator(
    """_C_ascend::indexer_compress_epilog_v2(Tensor(a!) indexer_compress_cache, Tensor x,
    Tensor slot_mapping, int layout=2) -> ()""",
    chips=_A5,
    modes="""It writes e4m3 keys, and after each page's keys their float32 scales. A slot of -1 is
    skipped.""",
    source="vllm-ascend's binding, tiling, kernel and caller.",
)
def indexer_compress_epilog_v2(
    indexer_compress_cache: Tensor, x: Tensor, slot_mapping: Tensor, layout: int
) -> None:
    one_of("layout", layout, (2,))
    groups = _expect_keys(x, slot_mapping)
    shape = "pages", "page", 1, groups * (_GROUP + 4)
    cache = expect("indexer_compress_cache", indexer_compress_cache, shape, (torch.uint8,))
    expect_contiguous_pages(indexer_compress_cache=cache)
    count, size = cache.shape[:2]
    codes, scales = cache.view(count, -1).split([size * groups * _GROUP, size * groups * 4], 1)
    codes = codes.view(_E4M3).unflatten(1, (size, 1, -1))
    _write_keys(codes, scales.view(torch.float32).unflatten(1, (size, 1, -1)), x, slot_mapping)


@operator(
    """custom::indexer_compress_epilog(Tensor(a!) indexer_compress_cache,
    Tensor(b!) indexer_compress_scale, Tensor x, Tensor slot_mapping, *, int quant_mode=1,
    bool round_scale=True, float scale=1.0) -> ()""",
    chips=_A5,
    modes="It writes fp8 keys, and a float32 scale for each 128 channels. A slot of -1 is skipped.",
    source="cann-recipes-infer's binding and page.",
)
def indexer_compress_epilog(
    indexer_compress_cache: Tensor,
    indexer_compress_scale: Tensor,
    x: Tensor,
    slot_mapping: Tensor,
    round_scale: bool,  # it counts only for e8m0 scales
) -> None:
    groups = _expect_keys(x, slot_mapping)
    cache, scales = indexer_compress_cache, indexer_compress_scale
    checks.check_least_rank("indexer_compress_cache", cache, 2, "[..., D]")
    expect("indexer_compress_cache", cache, (*cache.shape[:-1], x.shape[-1]), FP8)
    expect("indexer_compress_scale", scales, (*cache.shape[:-1], groups), FLOAT32)
    expect_contiguous(indexer_compress_cache=cache, indexer_compress_scale=scales)
    _write_keys(cache.view(-1, 1, 1, x.shape[-1]), scales.view(-1, 1, 1, groups), x, slot_mapping)


def _expect_keys(x: Tensor, slot_mapping: Tensor) -> int:
    """Return the number of scales that each key gets."""
    checks.check_least_rank("x", x, 2, "[..., D]")
    one_of("x", x.dtype, HALVES)
    multiple_of("x's channels", x.shape[-1], _GROUP)
    expect("slot_mapping", slot_mapping, (x.shape[:-1].numel(),), INT32)
    return x.shape[-1] // _GROUP


def _write_keys(codes: Tensor, scales: Tensor, x: Tensor, slots: Tensor) -> None:
    pages.expect_slots("slot_mapping", slots, codes)
    new_codes, new_scales = npu_ops.npu_dynamic_quant(
        x.reshape(-1, _GROUP), dst_type=codes.dtype, backend=_chip.backend()
    )
    pages.write(codes, slots, new_codes)
    pages.write(scales, slots, new_scales)
