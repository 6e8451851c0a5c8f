"""A layer's norms and ropes, and the caching of its latents: on an NPU, the vendor's."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache as once
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops import dispatch
from npu_ops.backends.interface import KernelMissing
from npu_ops.backends.torch_npu import mla
from npu_ops.integrations.transformers import attachments
from npu_ops.integrations.transformers.families import Family
from npu_ops.integrations.transformers.latent_cache import LayerPages


def normalise(pages: LayerPages, norm: Any, x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and _is_rms_norm(norm):
        return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
    normalised = _on_vendor(
        norm, pages, [x], lambda: mla.rms_norm(x, norm.weight, norm.variance_epsilon)
    )
    return norm(x) if normalised is None else normalised


def cache_keys_and_rotate_query(
    module: Any,
    family: Family,
    pages: LayerPages,
    slots: Tensor,
    hidden: Tensor,
    query_rope: Tensor,
    rope: tuple[Tensor, Tensor],
) -> Tensor:
    norm, compressed = module.kv_a_layernorm, module.kv_a_proj_with_mqa(hidden)

    def fused() -> Tensor:
        assert pages.rope is not None
        cos, sin = (x.expand(len(hidden), -1, -1).contiguous() for x in rope)
        caches = pages.latent, pages.rope
        mla.cache_keys(compressed, norm.weight, norm.variance_epsilon, (cos, sin), slots, *caches)
        return mla.rope(query_rope, cos, sin)

    operands = [compressed, query_rope, *rope]
    if family.keys is None and (rotated := _on_vendor(norm, pages, operands, fused)) is not None:
        return rotated
    widths = module.kv_lora_rank, module.qk_rope_head_dim
    latents, key_rope = compressed.split_with_sizes(widths, -1)
    latents = normalise(pages, norm, latents)
    if family.keys is not None:
        latents, key_rope = family.keys(module, latents, key_rope)
    _write(pages.latent, slots, latents)
    if pages.rope is None:
        return query_rope
    if not module.qk_rope_head_dim:
        _write(pages.rope, slots, pages.rope.new_zeros(len(slots), pages.rope.shape[-1]))
        return query_rope
    both = rotate(torch.cat([query_rope, key_rope.unsqueeze(2)], 2), rope)
    query_rope, key_rope = both.split_with_sizes((module.num_heads, 1), 2)
    _write(pages.rope, slots, key_rope)
    return query_rope


def rotate(x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
    """Rotate neighbouring channels of [batch, tokens, heads, R], and put the even ones first."""
    cos, sin = rope
    if x.is_cpu and x.dtype == cos.dtype == torch.float32:
        turns = torch.complex(cos, sin)[:, :, None, : x.shape[-1] // 2]
        return torch.view_as_real(x.contiguous().view(torch.complex64) * turns).mT.flatten(-2)
    cos, sin = (each[:, :, None, : x.shape[-1] // 2] for each in rope)
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1).to(x.dtype)


def _write(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    npu_ops.write_cache(cache, slots, rows.reshape(-1, *cache.shape[2:]).to(cache.dtype))


def _is_rms_norm(norm: Any) -> bool:
    return type(norm).__name__.endswith("RMSNorm") and attachments.is_stock(norm)


def _on_vendor(
    norm: Any, pages: LayerPages, operands: list[Tensor], run: Callable[[], Tensor]
) -> Tensor | None:
    """Return run(), or None if the vendor's operators cannot take the place of this norm."""
    if pages.rope is None or pages.rope.device.type != "npu":
        return None
    if not (
        dispatch.choose("write_cache", "npu", None)[0].name == "torch_npu"
        and _is_rms_norm(norm)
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
