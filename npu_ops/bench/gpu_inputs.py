"""DeepSeek-V3.2's inputs at full size on a GPU, in forms that we and the libraries both read."""

from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.bench.attention import LATENT, ROPE, SCALE

PAGE_SIZE, K = 64, 2048


def shuffled_table(requests: int, keys: int, device: str | None = None) -> Tensor:
    pages = torch.randperm(requests * keys // PAGE_SIZE, dtype=torch.int32, device=device)
    return pages.view(requests, -1)


def indexer_inputs(
    requests: int, tokens: int, keys: int, dtype: torch.dtype, heads: int = 64, ragged: bool = False
) -> tuple[dict[str, Any], Tensor | None]:
    """Return the op's keywords, and the packed cache. A prefill and bfloat16 keys have none."""

    def values(*shape: int) -> Tensor:
        normal = torch.randn(*shape, 128, dtype=torch.bfloat16, device="cuda")
        return normal.mul_(30).clamp_(-127, 127).to(dtype)

    lengths = torch.linspace(keys // 16 if ragged else keys, keys, requests, device="cuda").int()
    given: dict[str, Any] = {"query": values(requests, tokens, heads), "key_lens": lengths}
    given["weights"], cache = torch.randn(requests, tokens, heads, device="cuda"), None
    rows = (
        (requests, keys, 1) if tokens >= PAGE_SIZE else (requests * keys // PAGE_SIZE, PAGE_SIZE, 1)
    )
    key, scales = values(*rows), torch.rand(rows, device="cuda") + 0.5
    if tokens < PAGE_SIZE:
        given["block_table"] = shuffled_table(requests, keys, "cuda")
        if dtype.itemsize == 1:
            cache = key.new_empty(*rows, 132, dtype=dtype if dtype == torch.int8 else torch.uint8)
            views = npu_ops.packed_views(cache, "deepgemm_index")
            key, scales = views.values.copy_(key), views.scales.copy_(scales)
    return given | {"key": key, "key_scale": scales if dtype.itemsize == 1 else None}, cache


def attention_inputs(
    requests: int, tokens: int, heads: int, keys: int, packed: bool
) -> tuple[dict[str, Any], Tensor, Tensor, Tensor]:
    """Return the op's keywords; and for a baseline the query, the cache and the selected slots."""
    query, cache = (
        torch.randn(*shape, LATENT + ROPE, dtype=torch.bfloat16, device="cuda")
        for shape in ((requests, tokens, heads), (requests * keys // PAGE_SIZE, PAGE_SIZE, 1))
    )
    views: Any = cache[..., :LATENT], None, cache[..., LATENT:]
    if packed:
        rows, cache = cache.flatten(0, 1), cache.new_empty(*cache.shape[:3], 656, dtype=torch.uint8)
        views, slots = (
            npu_ops.packed_views(cache, "flashmla"),
            torch.arange(len(rows), device="cuda"),
        )
        npu_ops.write_quantised_cache(views.values, views.scales, slots, rows[..., :LATENT])
        npu_ops.write_cache(views.rope, slots, rows[..., LATENT:])
    indices = torch.rand(requests, tokens, 1, keys, device="cuda").topk(K).indices.int()
    table = shuffled_table(requests, keys, "cuda")
    given = {"query": query[..., :LATENT], "query_rope": query[..., LATENT:], "scale": SCALE}
    given |= {"key": views[0], "value": views[0], "key_scale": views[1], "key_rope": views[2]}
    given |= {"indices": indices, "block_table": table, "causal": False}
    given["key_lens"] = table.new_full((requests,), keys)
    return given, query, cache, npu_ops.positions_to_slots(indices, table, PAGE_SIZE)[:, :, 0].int()
