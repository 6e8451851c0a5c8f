"""The vendor's norms and ropes around MLA's projections. Tensors are [batch, tokens, ...]."""

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason
from npu_ops.backends.ascend.chips import HALVES
from npu_ops.backends.torch_npu import vendor

_NORM, _ROPE, _CACHE = "npu_rms_norm", "npu_rotary_mul", "npu_kv_rmsnorm_rope_cache"
_WIDTHS = 512, 64


def missing_reason() -> str | None:
    return first_reason(*map(vendor.missing_reason, (_NORM, _ROPE, _CACHE)))


def takes(latents: Tensor, ropes: Tensor, *operands: Tensor) -> bool:
    """Whether the operators take these two caches, and the other tensors with them."""
    return (
        (latents.shape[-1], ropes.shape[-1]) == _WIDTHS
        and latents.dtype in HALVES
        and latents.is_contiguous()
        and ropes.is_contiguous()
        and all((x.dtype, x.device) == (latents.dtype, latents.device) for x in (ropes, *operands))
        and all(x.numel() for x in operands)
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normalised: Tensor = vendor.call(_NORM, x, weight, eps)[0]
    return normalised


def rope(query: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate neighbouring channels, and leave the even ones first, as `cache_keys` does.

    `cos` and `sin` have one entry a channel. npu_interleave_rope is not documented for A5.
    """
    evens_first = query.unflatten(-1, (-1, 2)).mT.reshape(1, -1, *query.shape[2:])
    angles = (x.reshape(1, -1, 1, x.shape[-1]) for x in (cos, sin))
    rotated: Tensor = vendor.call(_ROPE, evens_first, *angles)
    return rotated.view(query.shape)


def cache_keys(
    compressed: Tensor,
    weight: Tensor,
    eps: float,
    angles: tuple[Tensor, Tensor],
    slots: Tensor,
    latents: Tensor,
    ropes: Tensor,
) -> None:
    """Normalise each latent, rotate its rope, and write both. Every slot must be in the caches."""
    rows, cos, sin = (x.reshape(-1, 1, 1, x.shape[-1]) for x in (compressed, *angles))
    given = rows, weight, cos, sin, slots.to(torch.int64), ropes, latents
    vendor.call(_CACHE, *given, epsilon=eps, cache_mode="PA")
