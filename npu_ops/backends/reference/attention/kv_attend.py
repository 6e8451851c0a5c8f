"""softmax(query . key * scale) @ value over a paged cache, decoded a chunk at a time."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.kv_cache.codec import decoded
from npu_ops.ops.attention.calls import AttendCall

_KEYS_AT_ONCE, _QUERIES_AT_ONCE = 1024, 256


def _rows(call: AttendCall, positions: Tensor) -> tuple[Tensor, Tensor]:
    pages, page_size = call.keys.shape[:2]
    positions = positions.minimum(call.length - 1).clamp(min=0)  # unused slots may hold NaN
    page = call.block_table[positions // page_size].clamp(0, pages - 1)
    key, value = (
        decoded(cache[page, positions % page_size], mode, call.query.shape[-1])
        for cache, mode in ((call.keys, call.key_mode), (call.values, call.value_mode))
    )
    return key, value.where(call.length > 0, 0)


def _attend(call: AttendCall, query: Tensor, ends: Tensor) -> Tensor:
    """Take [queries, KV heads, group, width], and how many keys each query sees."""
    out = torch.zeros_like(query)
    peak = torch.full_like(query[..., :1], torch.finfo(torch.float32).min)
    total = torch.zeros_like(peak)
    capacity = len(call.block_table) * call.keys.shape[1] if len(call.keys) else 0
    for first in range(0, capacity, _KEYS_AT_ONCE):
        positions = torch.arange(first, min(first + _KEYS_AT_ONCE, capacity), device=query.device)
        key, value = _rows(call, positions)
        logits = torch.einsum("qhgd,khd->qhgk", query, key) * call.scale
        logits = logits.where(positions < ends[:, None, None, None], -torch.inf)
        # The earlier chunks' weights shrink as the largest logit grows.
        earlier_peak, peak = peak, peak.maximum(logits.amax(-1, keepdim=True))
        weights, decay = (logits - peak).exp(), (earlier_peak - peak).exp()
        out = out * decay + torch.einsum("qhgk,khd->qhgd", weights, value)
        total = total * decay + weights.sum(-1, keepdim=True)
    return out / total.where(ends[:, None, None, None] > 0, 1)


@kernel("kv_attend")
def run(call: AttendCall) -> None:
    queries, heads = len(call.query), call.keys.shape[2]
    later_tokens = torch.arange(queries - 1, -1, -1, device=call.device)
    ends = call.length - later_tokens * call.causal
    for first in range(0, queries, _QUERIES_AT_ONCE):
        some = slice(first, first + _QUERIES_AT_ONCE)
        query = call.query[some].float().unflatten(1, (heads, -1))
        call.out[some] = _attend(call, query, ends[some]).flatten(1, 2)
