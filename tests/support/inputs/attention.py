"""Sparse attention's inputs as plain per-request data, their oracle, and ways of storing them."""

from dataclasses import dataclass

import numpy as np
import torch

import npu_ops

from support.inputs.indexer import dense, paged, shuffled_table

FP8 = torch.float8_e4m3fn
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass
class Request:
    """Each tensor is [tokens, heads, ...]. A value of None is the key."""

    query: torch.Tensor
    key: torch.Tensor
    indices: torch.Tensor
    value: torch.Tensor | None = None
    query_rope: torch.Tensor | None = None
    key_rope: torch.Tensor | None = None
    key_scale: torch.Tensor | None = None
    value_scale: torch.Tensor | None = None


def random_request(
    keys,
    queries,
    *,
    heads=4,
    kv_heads=1,
    width=32,
    rope=0,
    value_width=None,
    k=12,
    dtype=torch.float32,
    cache_dtype=None,
    groups=1,
):
    """Indices repeat, hold -1 anywhere, and name keys that causality hides."""
    cache_dtype = cache_dtype or dtype

    def side(width):
        if cache_dtype.itemsize > 1:
            return torch.randn(keys, kv_heads, width).to(cache_dtype), None
        codes = (torch.randn(keys, kv_heads, width) * 40).clamp(-128, 127).to(cache_dtype)
        return codes, (torch.rand(keys, kv_heads, groups) + 0.5) / 40

    indices = torch.randint(-1, keys, (queries, kv_heads, k))
    indices[torch.rand(indices.shape) < 0.15] = -1
    key, key_scale = side(width)
    request = Request(torch.randn(queries, heads, width).to(dtype), key, indices)
    request.key_scale = key_scale
    if value_width:
        request.value, request.value_scale = side(value_width)
    if rope:
        request.query_rope = torch.randn(queries, heads, rope).to(dtype)
        request.key_rope = torch.randn(keys, kv_heads, rope).to(dtype)
    return request


def mla_request(keys, queries, **options):
    return random_request(
        keys, queries, **{"width": 512, "rope": 64, "groups": 4, "dtype": torch.bfloat16} | options
    )


def stored(requests, layout="BSND", page_size=None, spare=0, index_dtype=torch.int32):
    """Keyword arguments for the op. Unused slots hold NaN or wild integers."""
    arguments = {"layout": layout}
    arguments["query_lens"] = torch.tensor([len(r.query) for r in requests], dtype=index_dtype)
    arguments["key_lens"] = torch.tensor([len(r.key) for r in requests], dtype=index_dtype)
    if page_size:
        table, page_count = shuffled_table(requests, page_size, spare, index_dtype)
        arguments["block_table"] = table
    for name, first in vars(requests[0]).items():
        if first is None:
            continue
        parts = [getattr(each, name) for each in requests]
        if name == "indices":
            parts = [part.to(index_dtype) for part in parts]
        if page_size and name.startswith(("key", "value")):
            arguments[name] = paged(parts, table, page_count, page_size)
        else:
            arguments[name] = dense(parts, layout, spare)
    return {"value": arguments["key"]} | arguments


def packed(arguments, format):
    """The same paged MLA codes in 656-byte rows, laid out byte by byte from the format."""
    values, scales, rope = (
        arguments[name].contiguous().view(torch.uint8) for name in ("key", "key_scale", "key_rope")
    )
    parts = [values, scales, rope] if format == "flashmla" else [values, rope, scales]
    cache = torch.cat(parts, -1).view(arguments["key"].dtype)
    views = npu_ops.packed_views(cache, format, rope_dtype=arguments["key_rope"].dtype)
    return arguments | {
        "key": views.values,
        "value": views.values,
        "key_scale": views.scales,
        "key_rope": views.rope,
    }


def _decoded(rows, scales=None):
    rows = rows.double().numpy()
    if scales is None:
        return rows
    return rows * np.repeat(scales.double().numpy(), rows.shape[-1] // scales.shape[-1], -1)


def oracle(request, scale, causal=True, sinks=None):
    """Return (out, lse) in float64, one query head at a time."""
    query, key = _decoded(request.query), _decoded(request.key, request.key_scale)
    value = key if request.value is None else _decoded(request.value, request.value_scale)
    if request.key_rope is not None:
        query = np.concatenate([query, _decoded(request.query_rope)], -1)
        key = np.concatenate([key, _decoded(request.key_rope)], -1)
    (queries, heads, _), (keys, kv_heads, _) = query.shape, key.shape
    out, lse = np.zeros((queries, heads, value.shape[2])), np.full((queries, heads), -np.inf)
    for token, head in np.ndindex(queries, heads):
        shared = head // (heads // kv_heads)
        last = keys - queries + token if causal else keys - 1
        chosen = [p for p in request.indices[token, shared].tolist() if 0 <= p <= last]
        if chosen:
            logits = key[chosen, shared] @ query[token, head] * scale
            total = lse[token, head] = np.logaddexp.reduce(logits)
            total = total if sinks is None else np.logaddexp(total, float(sinks[head]))
            out[token, head] = np.exp(logits - total) @ value[chosen, shared]
    return torch.from_numpy(out), torch.from_numpy(lse)


def assert_attends_as_oracle(
    requests,
    arguments,
    scale,
    *,
    causal=True,
    sinks=None,
    return_lse=True,
    op=npu_ops.sparse_attention,
    **options,
):
    layout, tolerance = arguments["layout"], TOLERANCE[requests[0].query.dtype]
    results = op(
        **arguments, scale=scale, causal=causal, sinks=sinks, return_lse=return_lse, **options
    )
    results = results if return_lse else [results]
    expected = zip(*(oracle(each, scale, causal, sinks) for each in requests), strict=True)
    kinds = [(requests[0].query.dtype, 0), (torch.float32, -torch.inf)]
    for result, parts, (dtype, padding) in zip(results, expected, kinds, strict=False):
        assert result.dtype == dtype
        rows = (result.transpose(1, 2) if layout == "BNSD" else result).cpu().double()
        wanted = torch.full_like(rows, padding)
        if layout == "TND":
            wanted[: sum(map(len, parts))] = torch.cat(parts)
        else:
            for slots, part in zip(wanted, parts, strict=True):
                slots[: len(part)] = part
        torch.testing.assert_close(rows, wanted, rtol=tolerance, atol=tolerance)
