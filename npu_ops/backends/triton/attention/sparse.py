"""sparse_attention: chooses a kernel and its tiles, and splits a selection to fill the GPU."""

import importlib

import torch
import triton.language as tl
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.backends.triton.attention import flash, planning
from npu_ops.backends.triton.attention.planning import Split, Tiling, rows_of
from npu_ops.backends.triton.dependent_launch import dependent_launch
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.rows import batch_of
from npu_ops.backends.triton.runtime import gpu_of, has_gluon
from npu_ops.backends.triton.views import bulk_view, ceil_div, padded, small_view, unspecialised
from npu_ops.ops.attention.calls import SPARSE_OPS, SPARSE_OPTIONS, SparseCall


def _unsupported_reason(call: SparseCall) -> str | None:
    call = _with_rope_split_off(call)
    return first_reason(
        unsupported("query's channels", call.query.shape[3], Sizes(512)),
        unsupported("value's channels", call.value.shape[3], Sizes(512)),
        None
        if call.query_rope is None
        else unsupported("query_rope's channels", call.query_rope.shape[3], Sizes(128)),
    )


@kernel(*SPARSE_OPS, supports=SPARSE_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: SparseCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    call = _with_rope_split_off(call)
    lse, max_logits, sinks = (small_view(x) for x in (call.lse, call.max_logits, call.sinks))
    width = tl.constexpr(call.value.shape[3])
    results = flash.Results(bulk_view(call.out), lse, max_logits, sinks, width)
    split = _on_hopper(call) if _suits_hopper(call) else _portably(call, results)
    planning.merge_spans(call.out, results, split)


def _product_dtype(call: SparseCall) -> torch.dtype:
    operands = call.query_rope, call.key, call.key_rope, call.value
    return planning.product_dtype(call.query, operands)


def _portably(call: SparseCall, results: flash.Results) -> Split:
    dtype, kv_heads, k = _product_dtype(call), *call.indices.shape[2:]
    tiling = _tiling(call, dtype)
    blocks = kv_heads * ceil_div(call.query.shape[2] // kv_heads, tiling.heads)
    rows = range(call.query.shape[:2].numel())
    split = planning.split_keys(call.out, rows, blocks, k, tiling.keys)
    launch(
        flash.attend,
        split.grid,
        batch_of(call.batch),
        rows_of(call.query),
        rows_of(call.query_rope),
        rows_of(call.key, upcast_fp8(call.key_scale)),
        rows_of(call.key_rope),
        rows_of(call.value, upcast_fp8(call.value_scale)),
        small_view(call.indices),
        results,
        *split.partials,
        call.scale,
        unspecialised(k),
        unspecialised(split.span),
        kv_heads,
        call.query.shape[2] // kv_heads,
        tiling.heads,
        tiling.keys,
        padded(call.value.shape[3], 16),
        call.value_is_key,
        planning.in_triton(dtype),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return split


def _suits_hopper(call: SparseCall) -> bool:
    key, rope, scales = call.key, call.key_rope, call.key_scale
    if not has_gluon(gpu_of(call.device)) or rope is None:
        return False

    def evenly_spaced(x: Tensor) -> bool:
        one_stride = len(x) == 1 or x.stride(0) == x.shape[1] * x.stride(1)
        return one_stride and planning.is_aligned(x)

    return (
        (key.shape[2:], rope.shape[3]) == ((1, 512), 64)
        and key.shape[:2].numel() < 2**31
        and call.value_is_key
        and _product_dtype(call) != torch.float32
        and evenly_spaced(key)
        and evenly_spaced(rope)
        and all(
            x is not None and planning.in_whole_vectors(x) for x in (call.query, call.query_rope)
        )
        and (
            scales is None
            or (scales.shape[3] == 4 and scales.dtype == torch.float32 and evenly_spaced(scales))
        )
        and all(
            x is None or x.is_contiguous()
            for x in (call.out, call.lse, call.max_logits, call.sinks)
        )
    )


def _on_hopper(call: SparseCall) -> Split:
    hopper_mla = importlib.import_module("npu_ops.backends.triton.attention._hopper_mla")
    assert call.query_rope is not None
    (outer, inner, heads, _), k = call.query.shape, call.indices.shape[3]
    rows, multiprocessors = outer * inner, gpu_of(call.device).multiprocessors
    splits = planning.split_last_wave(call.out, range(rows), k)
    cache = (call.key, call.key_rope, call.key_scale)
    slots, used = (scratch((rows, n), torch.int32, call.device) for n in (k, 1))
    launch(
        flash.find_slots,
        (rows,),
        batch_of(call.batch),
        small_view(call.indices),
        slots,
        used,
        unspecialised(k),
        unspecialised(call.key.shape[1]),
        2048,
        **dependent_launch(call.device),
        num_warps=32 if rows <= 2 * multiprocessors else 8,
    )
    for split in splits:
        launch(
            hopper_mla.attend,
            split.grid,
            *((x, x.stride()) for x in (call.query, call.query_rope)),
            *cache,
            slots,
            used,
            call.sinks,
            call.out,
            call.lse,
            call.max_logits,
            *split.partials,
            call.scale,
            inner,
            split.rows.start,
            k,
            split.span,
            heads,
            tuple(0 if x is None else x.stride(1) for x in cache),
            launch_pdl=True,
            num_warps=8,
        )
    return splits[-1]


def _with_rope_split_off(call: SparseCall) -> SparseCall:
    """A key of 512 + 64 channels in one tensor is MLA's latent and rope."""
    width = call.query.shape[3]
    if (
        call.query_rope is not None
        or call.key_scale is not None
        or width <= 64
        or width == padded(width)
    ):
        return call
    (query, query_rope), (key, key_rope) = (
        x.split(padded(width) // 2, 3) for x in (call.query, call.key)
    )
    return (
        call
        if query_rope.shape[3] > 128
        else call._replace(query=query, query_rope=query_rope, key=key, key_rope=key_rope)
    )


def _tiling(call: SparseCall, dtype: torch.dtype) -> Tiling:
    """The largest tiles whose queries, and two tiles of rows, fit in shared memory.

    That takes four stages, since positions and then pages are loaded before the rows.
    """
    query_tile = sum(padded(x.shape[3], 16) for x in (call.query, call.query_rope) if x is not None)
    lanes = padded(call.value.shape[3], 16)
    stored = query_tile + (0 if call.value_is_key else lanes)
    room = (gpu_of(call.device).shared_bytes - (10 << 10)) // dtype.itemsize
    heads = min(
        padded(call.query.shape[2] // call.key.shape[2], 16), 16 if dtype == torch.float32 else 64
    )
    keys = 16 if dtype == torch.float32 else 64
    while heads * query_tile + 2 * keys * stored > room and max(heads, keys) > 16:
        heads, keys = (heads, keys // 2) if keys >= heads else (heads // 2, keys)
    fits = heads * query_tile + 2 * keys * stored <= room
    return Tiling(
        heads, keys, 8 if heads * lanes > 16384 else 4, 4 if fits and dtype != torch.float32 else 1
    )
