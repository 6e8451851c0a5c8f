"""A layer's norms and ropes, and the caching of its latents: on an NPU, the vendor's."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache as once
from typing import Any

from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb_interleave

import npu_ops
from npu_ops import dispatch
from npu_ops.backends.interface import KernelMissing
from npu_ops.backends.torch_npu import mla
from npu_ops.integrations.transformers import attachments
from npu_ops.integrations.transformers.latent_cache import LayerPages


def compressed_query(module: Any, pages: LayerPages, hidden: Tensor) -> Tensor:
    norm, x = module.q_a_layernorm, module.q_a_proj(hidden)
    normalised = _on_vendor(
        norm, pages, [x], lambda: mla.rms_norm(x, norm.weight, norm.variance_epsilon)
    )
    return norm(x) if normalised is None else normalised


def cache_keys_and_rotate_query(
    module: Any,
    pages: LayerPages,
    slots: Tensor,
    hidden: Tensor,
    query_rope: Tensor,
    rope: tuple[Tensor, Tensor],
) -> Tensor:
    norm, rank = module.kv_a_layernorm, module.kv_lora_rank
    compressed = module.kv_a_proj_with_mqa(hidden)

    def fused() -> Tensor:
        cos, sin = (x.expand(len(hidden), -1, -1).contiguous() for x in rope)
        caches = pages.latent, pages.rope
        mla.cache_keys(compressed, norm.weight, norm.variance_epsilon, (cos, sin), slots, *caches)
        return mla.rope(query_rope, cos, sin)

    if (rotated := _on_vendor(norm, pages, [compressed, query_rope, *rope], fused)) is not None:
        return rotated
    latents = norm(compressed[..., :rank])[:, :, None]
    query_rope, key_rope = apply_rotary_pos_emb_interleave(
        query_rope, compressed[:, :, None, rank:], *rope, unsqueeze_dim=2
    )
    for cache, rows in ((pages.latent, latents), (pages.rope, key_rope)):
        npu_ops.write_cache(cache, slots, rows.flatten(0, 1).to(cache.dtype))
    return query_rope


def _on_vendor(
    norm: Any, pages: LayerPages, operands: list[Tensor], run: Callable[[], Tensor]
) -> Tensor | None:
    """Return run(), or None if the vendor's operators cannot take the place of this norm."""
    if pages.latent.device.type != "npu":
        return None
    if not (
        dispatch.choose("write_cache", "npu", None)[0].name == "torch_npu"
        and attachments.is_stock(norm)
        and type(norm).__name__.endswith("RMSNorm")
        and mla.takes(pages.latent, pages.rope, norm.weight, *operands)
    ):
        return None
    if mla.missing_reason() is None:
        with suppress(KernelMissing):
            return run()
    _warn(mla.missing_reason())
    return None


@once
def _warn(reason: str | None) -> None:
    warnings.warn(f"a patched model's norms and ropes run in torch ({reason})", stacklevel=1)
