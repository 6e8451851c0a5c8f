"""The fused RMSNorm, rotation and cache write of MLA's keys."""

from typing import Any

import torch
from torch import Tensor

from npu_ops.compat.device.operators import pages
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    HALVES,
    INT8,
    INT64,
    expect,
    expect_entries,
    expect_optional,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    interleaved_rope,
    rms_norm,
    saturated,
    unwritten,
)
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.device.operators.rotary import expect_angles

_LATENT, _ROPE = 512, 64


def _fake(kv: Tensor, k_cache: Tensor, ckv_cache: Tensor, **_: Any) -> tuple[Tensor, ...]:
    rows = (kv.new_empty(*kv.shape[:3], width) for width in (_ROPE, _LATENT))
    return torch.empty_like(k_cache), torch.empty_like(ckv_cache), *rows


@operator(
    """npu::npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index,
    Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None,
    Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5,
    str cache_mode='Norm', bool is_output_kv=False) -> (Tensor, Tensor, Tensor, Tensor)""",
    modes="""Every cache mode, with 16-bit or int8 caches. An index of -1 is skipped. The first two
    results are the caches themselves, although the schema does not say so.""",
    source="op-plugin's page, binding and tests. vllm-ascend pads the index with -1.",
    fake=_fake,
)
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    k_rope_scale: Tensor | None,
    c_kv_scale: Tensor | None,
    epsilon: float,
    cache_mode: str,
    is_output_kv: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    one_of("cache_mode", cache_mode, ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"))
    expect("kv", kv, ("B", 1, "S", _LATENT + _ROPE), HALVES)
    expect("gamma", gamma, (_LATENT,), (kv.dtype,))
    expect_angles(kv, cos, sin)
    expect_optional("k_rope_scale", k_rope_scale, (_ROPE,), FLOAT32)
    expect_optional("c_kv_scale", c_kv_scale, (_LATENT,), FLOAT32)
    paged = cache_mode != "Norm"
    leading = ("pages", "page", 1) if paged else (len(kv), 1, "length")
    expect("k_cache", k_cache, (*leading, _ROPE), (kv.dtype,) if k_rope_scale is None else INT8)
    dtypes = (kv.dtype,) if c_kv_scale is None else INT8
    expect("ckv_cache", ckv_cache, (*k_cache.shape[:3], _LATENT), dtypes)

    targets = [k_cache, ckv_cache] if paged else [x.transpose(1, 2) for x in (k_cache, ckv_cache)]
    slots = _slots(index, cache_mode, len(kv), kv.shape[2], targets[0])
    if cache_mode.endswith("NZ"):
        targets = [pages.untiled("k_cache", k_cache), pages.untiled("ckv_cache", ckv_cache)]
    rotated = interleaved_rope(kv[..., _LATENT:], cos, sin)
    latent = rms_norm(kv[..., :_LATENT], gamma, epsilon)[0]
    results = []
    scales = k_rope_scale, c_kv_scale
    for target, rows, scale in zip(targets, (rotated, latent), scales, strict=True):
        pages.write(target, slots, rows if scale is None else saturated(rows * scale))
        wanted = is_output_kv and paged
        results.append(rows.to(kv.dtype) if wanted else unwritten(kv, rows.shape, kv.dtype))
    return k_cache, ckv_cache, results[0], results[1]


def _slots(index: Tensor, mode: str, batch: int, length: int, cache: Tensor) -> Tensor:
    page = cache.shape[1]
    if mode == "Norm":
        expect_entries("index", expect("index", index, (batch, length), INT64), -1, page - 1)
        return (index + torch.arange(batch)[:, None] * page).where(index >= 0, -1)
    if "BLK" not in mode:
        pages.expect_slots("index", expect("index", index, (batch * length,), INT64), cache)
        return index
    expect("index", index, (batch * -(-length // page),), INT64)
    position = torch.arange(length)
    starts = index.view(batch, -1)[:, position // page]
    slots = (starts + position % page).where(starts != -1, -1)
    pages.expect_slots("index, with each token's offset", slots, cache)
    return slots
