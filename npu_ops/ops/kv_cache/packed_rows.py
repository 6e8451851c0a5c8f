"""Arguments that are either a cache of floats or the parts of a quantised one, and their checks."""

from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Converter
from npu_ops._core.op import Arguments
from npu_ops._core.outputs import check_no_repeats, overlap
from npu_ops.formats import mxfp4
from npu_ops.formats.keys import FLOAT_DTYPES, MXFP4, QUANTISED_DTYPES
from npu_ops.ops.attention.inputs import check_groups
from npu_ops.ops.kv_cache.calls import StoredRows
from npu_ops.ops.kv_cache.packed_views import PackedViews

SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)
_SUFFIXES = ("", "_scales", "_rope")  # of the parts' names in a schema


def _as_parts(name: str, rows: object) -> tuple[Tensor | None, ...]:
    if isinstance(rows, PackedViews):
        values, scales, rope = rows
        return (
            checks.as_tensor(f"{name}.values", values),
            checks.as_tensor(f"{name}.scales", scales),
            checks.as_optional_tensor(f"{name}.rope", rope),
        )
    if rows is not None and not isinstance(rows, Tensor):
        checks.refuse(name, "a tensor or PackedViews", checks.shown(rows))
    return checks.as_optional_tensor(name, rows), None, None


def in_parts(name: str, written: bool = False) -> Converter:
    """Return the converter for such an argument, which a schema holds as three tensors."""
    parts = tuple(name + suffix for suffix in _SUFFIXES)
    return Converter("Tensor?", _as_parts, expands_to=parts, written=written)


WrittenCache = Annotated[Tensor | PackedViews, in_parts("cache", written=True)]


def check_rows(
    args: Arguments, name: str, device: torch.device, with_mxfp4: bool = False
) -> StoredRows:
    """Check an argument's parts against each other, and give the scales an axis of groups."""
    values, scales, rope = (vars(args)[name + suffix] for suffix in _SUFFIXES)
    checks.check_least_rank(name, checks.as_tensor(name, values), 3, "[..., heads, D]")
    if scales is None:
        if values.itemsize == 1 or rope is not None:
            checks.refuse(name, "floats, or PackedViews for a quantised cache", values.dtype)
        checks.check_kind(name, values, FLOAT_DTYPES, device)
    else:
        dtypes = QUANTISED_DTYPES + (MXFP4.storage_dtype,) * with_mxfp4
        checks.check_kind(f"{name}.values", values, dtypes, device)
        scales = _checked_scales(f"{name}.scales", scales, values)
    if rope is not None:
        shape = *values.shape[:-1], rope.shape[-1] if rope.ndim else 1
        checks.check_tensor(f"{name}.rope", rope, shape, FLOAT_DTYPES, device)
        checks.check_size(f"{name}.rope", rope.shape[-1], 1, checks.MAX_WIDTH, "channels")
    checks.check_size(name, values.shape[-1], 1, checks.MAX_WIDTH, "items in the last axis")
    return StoredRows(values, scales, rope)


def with_groups(name: str, scales: Tensor, values: Tensor) -> Tensor:
    grouped = scales[..., None] if scales.ndim == values.ndim - 1 else scales
    if grouped.shape[:-1] != values.shape[:-1]:
        expected = f"shape {list(values.shape[:-1])}, with or without an axis of groups"
        checks.refuse(name, expected, list(scales.shape))
    return grouped


def _checked_scales(name: str, scales: Tensor, values: Tensor) -> Tensor:
    grouped = with_groups(name, scales, values)
    if values.dtype != MXFP4.storage_dtype:
        checks.check_kind(name, grouped, SCALE_DTYPES, values.device)
        check_groups(name, grouped.shape[-1], values.shape[-1])
        return grouped
    checks.check_kind(name, grouped, [torch.float8_e8m0fnu], values.device)
    if grouped.shape[-1] * mxfp4.GROUP != (width := MXFP4.width_of(values)):
        expected = f"one for each {mxfp4.GROUP} of MXFP4's {width} channels"
        checks.refuse(name, expected, grouped.shape[-1])
    return grouped


def check_written_cache(args: Arguments, device: torch.device, *others: str) -> StoredRows:
    """Check `cache`, and that it shares no memory with the other written arguments."""
    cache = check_rows(args, "cache", device, with_mxfp4=True)
    checks.check_rank("cache", cache.values, 4, "[pages, page_size, heads, D]")
    named = zip(("cache", "cache.scales", "cache.rope"), cache, strict=True)
    written = [(name, x) for name, x in named if x is not None]
    written += [(name, vars(args)[name]) for name in others]
    for place, (name, tensor) in enumerate(written):
        check_no_repeats(name, tensor)
        for earlier_name, earlier in written[:place]:
            if overlap(earlier, tensor):
                checks.refuse(name, "memory of its own", f"part of {earlier_name}")
    return cache
