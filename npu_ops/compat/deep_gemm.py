"""DeepGEMM's indexer functions, with its arguments and results, on any device."""

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.compat._errors import renaming
from npu_ops.formats import mxfp4

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

_FP8, _FP4 = (torch.float8_e4m3fn,), (torch.int8, torch.uint8)
_SCALE_BYTES = 4
_LOGITS_DTYPES = (torch.float32, torch.bfloat16)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Score each query against its own range of one list of keys.

    Args:
        q: float8_e4m3fn [S, H, D].
        kv: The keys, float8_e4m3fn [T, D], and their scales [T].
        weights: [S, H].
        cu_seq_len_k_start, cu_seq_len_k_end: [S]: each query's range of keys.
        clean_logits: Has no effect, since scores outside a range are always -inf.
        max_seqlen_k: If above 0, each row has this many columns, and starts at its range's start.

    Returns:
        float32 [S, T], or [S, max_seqlen_k].
    """
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    return _logits(q, None, kv, weights, *ranges, clean_logits, max_seqlen_k)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Do what `fp8_mqa_logits` does, for fp8 or for MXFP4.

    Args:
        q: The fp8 queries and None; or MXFP4 as int8 [S, H, D / 2], with int32 scales [S, H]. Each
            int32 holds a row's e8m0 scales, from its lowest byte on, so D is at most 128.
        kv: The keys and their scales, in the same format.
        logits_dtype: float32, or bfloat16 to round the scores to that.
    """
    checks.check_dtype("logits_dtype", logits_dtype, _LOGITS_DTYPES)
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    scores = _logits(*_pair("q", q), kv, weights, *ranges, clean_logits, max_seqlen_k)
    return scores.to(logits_dtype)


def _pair(name: str, given: object) -> tuple[Tensor, Tensor | None]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        checks.refuse(name, "a pair of tensors (values, scales)", checks.shown(given))
    values = checks.as_tensor(f"{name}[0]", given[0])
    return values, checks.as_optional_tensor(f"{name}[1]", given[1])


def _in_mxfp4(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """View DeepGEMM's FP4 as the indexer takes it."""
    exponents = scales.as_strided((*scales.shape, 1), (*scales.stride(), 1))
    groups = 2 * values.shape[-1] // mxfp4.GROUP
    return values.view(torch.uint8), exponents.view(torch.float8_e8m0fnu)[..., :groups]


def _queries(q: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    checks.check_kind("q", q, _FP8 if scales is None else _FP4, q.device)
    if scales is None:
        return q, None
    checks.check_tensor("q[1]", scales, q.shape[:-1], [torch.int32], q.device)
    if (width := 2 * q.shape[-1]) % mxfp4.GROUP or not 0 < width <= _SCALE_BYTES * mxfp4.GROUP:
        checks.refuse("q", "32, 64, 96 or 128 channels of MXFP4, two in each byte", width)
    return _in_mxfp4(q, scales)


def _logits(
    q: Tensor,
    q_scales: Tensor | None,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool,
    max_seqlen_k: int,
) -> Tensor:
    (key, key_scale), is_fp4 = (_pair("kv", kv)[0], kv[1]), q_scales is not None
    checks.check_rank("q", checks.as_tensor("q", q), 3, "[S, H, D]")
    checks.check_rank("kv[0]", key, 2, "[T, D]")
    checks.as_flag("clean_logits", clean_logits)
    (tokens, heads, width), keys = q.shape, len(key)
    columns = checks.as_size("max_seqlen_k", max_seqlen_k)
    q, q_scales = _queries(q, q_scales)
    for name, tensor, shape, dtypes in (
        ("kv[0]", key, (keys, width), _FP4 if is_fp4 else _FP8),
        ("kv[1]", key_scale, (keys,), (torch.int32,) if is_fp4 else checks.WIDE_FLOAT_DTYPES),
        ("weights", weights, (tokens, heads), checks.WIDE_FLOAT_DTYPES),
        ("cu_seq_len_k_start", cu_seq_len_k_start, (tokens,), checks.INDEX_DTYPES),
        ("cu_seq_len_k_end", cu_seq_len_k_end, (tokens,), checks.INDEX_DTYPES),
    ):
        checks.check_tensor(name, checks.as_tensor(name, tensor), shape, dtypes, q.device)
    if is_fp4:
        key, key_scale = _in_mxfp4(key, key_scale)
    with renaming({"query": "q", "key_ranges": "(cu_seq_len_k_start, cu_seq_len_k_end)"}):
        scores = npu_ops.lightning_indexer_scores(
            q[None],
            key[None, :, None],
            weights[None],
            query_scale=None if q_scales is None else q_scales[None],
            key_scale=key_scale[None, :, None],
            causal=False,
            key_ranges=torch.stack([cu_seq_len_k_start, cu_seq_len_k_end], -1)[None],
            rounding="fast",
        )[0, :, 0]
    if columns == 0:
        return scores
    if keys == 0:
        return scores.new_full((tokens, columns), -torch.inf)
    positions = cu_seq_len_k_start[:, None] + torch.arange(columns, device=q.device)
    return scores.gather(1, positions.clamp(0, keys - 1)).masked_fill_(
        positions >= keys, -torch.inf
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Return int32 zeros [num_sms + 1, 2]. Our kernels need no schedule, and never read it."""
    device = checks.as_tensor("context_lens", context_lens).device
    checks.as_size("block_kv", block_kv, 1)
    rows = checks.as_size("num_sms", num_sms, 0, 1 << 16) + 1
    return torch.zeros(rows, 2, dtype=torch.int32, device=device)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Score each request's N new tokens against its pages of keys.

    Args:
        q: float8_e4m3fn [B, N, H, D].
        kv_cache: Bytes [pages, page_size, 1, D + 4]. A page holds all its float8_e4m3fn values, and
            then their float32 scales.
        weights: [B * N, H].
        context_lens: [B, N]: the keys that each token sees. Or [B]: those that the last one does.
        block_table: [B, pages].
        schedule_meta, indices: Hints for DeepGEMM's scheduler, which we do not need.
        max_context_len: The number of columns.
        clean_logits: Has no effect, since scores past a length are always -inf.

    Returns:
        float32 [B * N, max_context_len].
    """
    paging = context_lens, block_table, max_context_len
    return _paged_logits(q, None, kv_cache, weights, *paging, clean_logits)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """Do what `fp8_paged_mqa_logits` does, for fp8 or for MXFP4.

    Args:
        q, logits_dtype: As for `fp8_fp4_mqa_logits`, with [B, N] in place of S.
        kv_cache: For MXFP4, bytes [pages, page_size, 1, D / 2 + 4]. A page holds all its values,
            and then their int32 scales.
    """
    checks.check_dtype("logits_dtype", logits_dtype, _LOGITS_DTYPES)
    (query, scales), paging = _pair("q", q), (context_lens, block_table, max_context_len)
    return _paged_logits(query, scales, kv_cache, weights, *paging, clean_logits).to(logits_dtype)


def _paged_logits(
    q: Tensor,
    q_scales: Tensor | None,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: int,
    clean_logits: bool,
) -> Tensor:
    checks.check_rank("q", checks.as_tensor("q", q), 4, "[B, N, H, D]")
    q, q_scales = _queries(q, q_scales)
    checks.as_flag("clean_logits", clean_logits)
    (requests, tokens, heads, _), columns = (
        q.shape,
        checks.as_size("max_context_len", max_context_len),
    )
    key, scales = _page_parts(checks.as_tensor("kv_cache", kv_cache), q)
    checks.check_tensor(
        "weights",
        checks.as_tensor("weights", weights),
        (requests * tokens, heads),
        checks.WIDE_FLOAT_DTYPES,
        q.device,
    )
    per_token = checks.as_tensor("context_lens", context_lens).ndim != 1
    shape = (requests, tokens) if per_token else (requests,)
    checks.check_tensor("context_lens", context_lens, shape, checks.INDEX_DTYPES, q.device)
    checks.check_rank("block_table", checks.as_tensor("block_table", block_table), 2, "[B, pages]")
    ranges, lengths = None, context_lens
    if per_token and tokens == 1:
        lengths = context_lens[:, 0]
    elif per_token:
        ranges = torch.nn.functional.pad(context_lens[..., None], (1, 0))
        lengths = context_lens.amax(1) if tokens else context_lens.sum(1)
    with renaming({"query": "q", "key_lens": "context_lens", "key_ranges": "context_lens"}):
        scores = npu_ops.lightning_indexer_scores(
            q,
            key,
            weights.unflatten(0, (requests, tokens)),
            query_scale=q_scales,
            key_scale=scales,
            key_lens=lengths,
            block_table=block_table[:, : -(-columns // key.shape[1])],
            causal=not per_token,
            key_ranges=ranges,
            rounding="fast",
        ).flatten(0, 2)
    spare = columns - scores.shape[1]
    return (
        torch.nn.functional.pad(scores, (0, spare), value=-torch.inf)
        if spare > 0
        else scores[:, :columns]
    )


def _page_parts(cache: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_rank("kv_cache", cache, 4, "[pages, page_size, 1, D + 4]")
    (pages, page_size), width = cache.shape[:2], q.shape[3]
    shape = pages, page_size, 1, width + _SCALE_BYTES
    checks.check_tensor("kv_cache", cache, shape, (torch.uint8, torch.int8, *_FP8), q.device)
    checks.check_size("kv_cache", page_size, 1, checks.MAX_KEYS, "keys a page")
    aligned = cache.storage_offset() % 4 == cache.stride(0) % 4 == width % 4 == 0
    if not aligned or (pages and not cache[0].is_contiguous()):
        checks.refuse(
            "kv_cache", "contiguous pages that start on 4 bytes", f"strides {list(cache.stride())}"
        )
    values, scales = cache.flatten(1).split([page_size * width, page_size * _SCALE_BYTES], 1)
    values = values.unflatten(1, (page_size, 1, width))
    if q.dtype in _FP4:
        return _in_mxfp4(values, scales.view(torch.int32)[..., None])
    return values.view(*_FP8), scales.view(torch.float32)[..., None]
