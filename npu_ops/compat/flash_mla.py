"""FlashMLA's sparse attention functions, with its arguments and results, on any device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import npu_ops
from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops.compat._errors import renaming
from npu_ops.ops.attention.statistics import sparse_attention_statistics
from npu_ops.ops.kv_cache.packed_views import PackedViews

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_LATENT, _WITH_ROPE = 512, 576
_FORMATS = {_WITH_ROPE: "flashmla", _LATENT: "flashmla_v4"}  # by the query's channels
_NAMES = {"query": "q", "query_rope": "q", "sinks": "attn_sink"}


class FlashMLASchedMeta:
    """Stands for FlashMLA's schedule. Our kernels need none, so it holds nothing."""


class _Source(NamedTuple):
    parts: PackedViews
    slots: Tensor  # [1, B * S, 1, k]: all queries are those of one request
    capacity: int


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return what to pass as `tile_scheduler_metadata` and `num_splits`, for any arguments."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend to the selected slots of one or two caches. Only this sparse form is offered.

    Args:
        q: [B, S, H, 576] for DeepSeek-V3.2, or [B, S, H, 512] for DeepSeek-V4.
        k_cache: Bytes [pages, page_size, 1, 656] in the "flashmla" format of `packed_views`, or for
            DeepSeek-V4 [pages, page_size, 1, 584] in "flashmla_v4".
        block_table, cache_seqlens, tile_scheduler_metadata, num_splits: Not used.
        head_dim_v: 512.
        softmax_scale: By default, one over the square root of the query's channels.
        causal, is_fp8_kvcache: False and True.
        indices: [B, S, k]: slots, each page * page_size + offset. One outside the cache is skipped.
        attn_sink: [H]: a logit that joins the softmax, and is left out of the lse.
        extra_k_cache, extra_indices_in_kvcache: A second cache in the same format, and its slots.
            Its rows join the same softmax. Its page size and its k may differ from the first's.
        topk_length, extra_topk_length: [B]: how many of each row's first slots count.

    Returns:
        The output [B, S, H, 512], and the natural lse as float32 [B, H, S]. A row with no key is 0,
        with an lse of +inf.
    """
    if indices is None:
        checks.refuse("indices", "a tensor, since only sparse attention is offered", None)
    for name, value, only in (
        ("head_dim_v", checks.as_integer("head_dim_v", head_dim_v), _LATENT),
        ("causal", checks.as_flag("causal", causal), False),
        ("is_fp8_kvcache", checks.as_flag("is_fp8_kvcache", is_fp8_kvcache), True),
    ):
        if value != only:
            checks.refuse(name, str(only), value)
    checks.check_rank("q", checks.as_tensor("q", q), 4, "[B, S, H, 576 or 512]")
    if q.shape[3] not in _FORMATS:
        checks.refuse("q", "576 or 512 channels", q.shape[3])
    sources = [_source(q, k_cache, indices, topk_length)]
    extras = {"indices": "extra_indices_in_kvcache", "topk_length": "extra_topk_length"}
    if extra_k_cache is not None:
        with renaming(extras | {"k_cache": "extra_k_cache"}):
            sources.append(_source(q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    elif extra_indices_in_kvcache is not None or extra_topk_length is not None:
        name = extras["topk_length" if extra_indices_in_kvcache is None else "indices"]
        checks.refuse(name, "None, since extra_k_cache is None", "a tensor")
    sources = [each for each in sources if each.capacity] or sources[:1]

    query = q.flatten(0, 1)[None]
    scale = q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale
    with renaming(_NAMES | {"scale": "softmax_scale"}):
        if len(sources) == 1 and q.shape[3] == _WITH_ROPE:
            out, lse = _attend_to_latents(query, sources[0], scale, attn_sink)
        else:
            out, lse = _attend_to_whole_rows(query, sources, scale, attn_sink)
    return out.view(*q.shape[:3], _LATENT), _as_their_lse(lse).view(q.shape[:3]).transpose(1, 2)


def _source(q: Tensor, cache: Tensor, indices: object, lengths: Tensor | None) -> _Source:
    bytes_ = torch.uint8, torch.int8, torch.float8_e4m3fn
    checks.check_kind("k_cache", checks.as_tensor("k_cache", cache), bytes_, q.device)
    with renaming({"cache": "k_cache"}):
        parts = npu_ops.packed_views(cache.view(torch.uint8), _FORMATS[q.shape[3]])
    capacity = cache.shape[:2].numel()
    slots = _selection(checks.as_tensor("indices", indices), q.shape[:2], lengths, capacity, q)
    return _Source(parts, slots.flatten(0, 1)[None, :, None], capacity)


def _attend_to_latents(
    query: Tensor, source: _Source, scale: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    parts, table, lengths = source.parts, None, None
    if parts.values.stride(0) == parts.values.shape[1] * parts.values.stride(1):  # no table needed
        parts = PackedViews(*(x.flatten(0, 1)[None] for x in parts if x is not None))
    else:
        table = torch.arange(len(parts.values), device=query.device)[None]
        lengths = table.new_full((1,), source.capacity)
    return npu_ops.sparse_attention(
        query[..., :_LATENT],
        parts.values,
        parts.values,
        source.slots,
        scale,
        query_rope=query[..., _LATENT:],
        key_rope=parts.rope,
        key_scale=parts.scales,
        key_lens=lengths,
        block_table=table,
        causal=False,
        sinks=sinks,
        return_lse=True,
    )


def _attend_to_whole_rows(
    query: Tensor, sources: list[_Source], scale: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The caches share one length, so the smaller one's table repeats its last page, unread."""
    length = max(each.capacity for each in sources)

    def paged(source: _Source) -> tuple[PackedViews, Tensor, Tensor]:
        (pages, page_size), slots = source.parts.values.shape[:2], source.slots
        table = torch.arange(-(-length // max(1, page_size)), device=query.device)[None]
        if source.capacity < length:
            table, slots = table.clamp_(max=pages - 1), slots.where(slots < source.capacity, -1)
        return source.parts, table, slots

    (window, window_table, window_slots), *others = map(paged, sources)
    compressed, table, slots = others[0] if others else (None, None, None)
    out, lse = npu_ops.compressed_attention(
        query,
        window,
        scale,
        compressed=compressed,
        indices=slots,
        window_indices=window_slots,
        window_table=window_table,
        block_table=table,
        key_lens=window_table.new_full((1,), length),
        causal=False,
        sinks=sinks,
        return_lse=True,
    )
    return out[..., :_LATENT].contiguous(), lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the selected rows of one list of keys, whose first `d_v` channels are the values.

    Args:
        q: [S, H, D].
        kv: [T, 1, D].
        indices: [S, 1, k]: rows of `kv`. One that is negative, or T or more, is skipped.
        sm_scale: The softmax scale.
        attn_sink: [H]: a logit that joins the softmax, and is left out of the other two results.
        topk_length: [S]: how many of each row's first `indices` count.

    Returns:
        The output [S, H, d_v], and as float32 [S, H] the largest scaled logit and the natural lse.
        For a row with no key they are 0, -inf and +inf.
    """
    checks.check_rank("q", checks.as_tensor("q", q), 3, "[S, H, D]")
    checks.check_rank("kv", checks.as_tensor("kv", kv), 3, "[T, 1, D]")
    checks.check_tensor("kv", kv, (len(kv), 1, q.shape[2]), checks.WIDE_FLOAT_DTYPES, q.device)
    d_v = checks.as_size("d_v", d_v, 1, q.shape[2])
    rows = _selection(indices, (len(q), 1), topk_length, len(kv), q)
    query, key = q[None, ..., :d_v], kv[None, ..., :d_v]
    query_rope, key_rope = (
        (q[None, ..., d_v:], kv[None, ..., d_v:]) if d_v < q.shape[2] else (None, None)
    )
    with renaming(_NAMES | {"key": "kv", "scale": "sm_scale"}):
        out, max_logits, lse = sparse_attention_statistics(
            query, key, key, rows[None], sm_scale, query_rope, key_rope, attn_sink
        )
    return out[0], max_logits[0], _as_their_lse(lse[0])


def _selection(
    indices: Tensor, rows: tuple[int, ...], lengths: Tensor | None, keys: int, q: Tensor
) -> Tensor:
    checks.check_rank(
        "indices", checks.as_tensor("indices", indices), 3, f"[{rows[0]}, {rows[1]}, k]"
    )
    checks.check_tensor(
        "indices", indices, (*rows, indices.shape[2]), checks.INDEX_DTYPES, q.device
    )
    if checks.as_optional_tensor("topk_length", lengths) is not None and lengths is not None:
        checks.check_tensor("topk_length", lengths, rows[:1], checks.INDEX_DTYPES, q.device)
        indices = indices.where(
            torch.arange(indices.shape[2], device=q.device) < lengths[:, None, None], -1
        )
    if dispatch.checks_values_on(q.device.type):  # otherwise the kernels skip these themselves
        indices = indices.where((indices >= 0) & (indices < keys), -1)
    return indices


def _as_their_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(math.nan, math.inf, math.inf)
