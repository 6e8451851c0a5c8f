"""sparse_attention: chooses a kernel and its tiles."""

import torch
import triton.language as tl

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.backends.triton.attention import flash, on_hopper, planning
from npu_ops.backends.triton.attention.planning import Tiling, rows_of
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.rows import batch_of
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import bulk_view, ceil_div, padded, small_view, unspecialised
from npu_ops.ops.attention.calls import SPARSE_OPS, SPARSE_OPTIONS, KeySource, SparseCall
from npu_ops.ops.kv_cache.calls import StoredRows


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
    queries = [x for x in (call.query, call.query_rope) if x is not None]
    rows = StoredRows(call.key, call.key_scale, call.key_rope)
    if (
        call.value_is_key
        and call.key.shape[2] == 1
        and _product_dtype(call) != torch.float32
        and on_hopper.suits(queries, call.out, call.lse, call.max_logits, call.sinks)
        and (cache := (on_hopper.v4_cache if rows.rope is None else on_hopper.mla_cache)(rows))
    ):
        source = KeySource(call.batch, rows, call.indices)
        on_hopper.attend(queries, [source], [cache], results, call.scale)
    else:
        _portably(call, results)


def _product_dtype(call: SparseCall) -> torch.dtype:
    operands = call.query_rope, call.key, call.key_rope, call.value
    return planning.product_dtype(call.query, operands)


def _portably(call: SparseCall, results: flash.Results) -> None:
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
    planning.merge_spans(call.out, results, split)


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
