"""cann-recipes-infer's fusion of everything that comes before the int8 indexer."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from npu_ops.compat.device.operators import pages
from npu_ops.compat.device.operators.arguments import (
    BFLOAT16,
    FLOAT32,
    INT8,
    INT64,
    expect,
    expect_nz,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    dequantised,
    interleaved_rope,
    product,
    quantised_rows,
)
from npu_ops.compat.device.operators.declaration import operator

_WIDTH, _ROPE = 128, 64


@operator(
    """custom_pypto::npu_lightning_indexer_prolog_pto(Tensor token_x, Tensor q_norm,
    Tensor q_norm_scale, Tensor wq_b, Tensor wq_b_scale, Tensor wk, Tensor weights_proj,
    Tensor ln_gamma_k, Tensor ln_beta_k, Tensor cos_idx_rope, Tensor sin_idx_rope,
    Tensor hadamard_q, Tensor hadamard_k, Tensor idx_k_cache, Tensor idx_k_scale_cache,
    Tensor idx_k_cache_index, float layernorm_epsilon_k, *, str? layout_query='TND',
    str? layout_key='PA_BSND') -> (Tensor, Tensor, Tensor)""",
    chips=("A3",),
    modes="""It writes the int8 keys and their scales, and returns the int8 queries, their scales
    and the heads' weights. It rotates as `npu_interleave_rope` does.""",
    source="cann-recipes-infer's page, binding, kernel and example.",
)
def npu_lightning_indexer_prolog_pto(
    token_x: Tensor,
    q_norm: Tensor,
    q_norm_scale: Tensor,
    wq_b: Tensor,
    wq_b_scale: Tensor,
    wk: Tensor,
    weights_proj: Tensor,
    ln_gamma_k: Tensor,
    ln_beta_k: Tensor,
    cos_idx_rope: Tensor,
    sin_idx_rope: Tensor,
    hadamard_q: Tensor,
    hadamard_k: Tensor,
    idx_k_cache: Tensor,
    idx_k_scale_cache: Tensor,
    idx_k_cache_index: Tensor,
    layernorm_epsilon_k: float,
    layout_query: str | None,
    layout_key: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("layout_query", layout_query, ("TND", None))
    one_of("layout_key", layout_key, ("PA_BSND", None))
    tokens, hidden = expect("token_x", token_x, ("T", "H"), BFLOAT16).shape
    rank = expect("q_norm", q_norm, (tokens, "Q"), INT8).shape[1]
    heads = expect("weights_proj", weights_proj, (hidden, "N"), BFLOAT16).shape[1]
    expect("wq_b", wq_b, (rank, heads * _WIDTH), INT8)
    expect("q_norm_scale", q_norm_scale.flatten(), (tokens,), FLOAT32)
    expect("wq_b_scale", wq_b_scale.flatten(), (heads * _WIDTH,), FLOAT32)
    for name, tensor, shape in (
        ("wk", wk, (hidden, _WIDTH)),
        ("ln_gamma_k", ln_gamma_k, (_WIDTH,)),
        ("ln_beta_k", ln_beta_k, (_WIDTH,)),
        ("cos_idx_rope", cos_idx_rope, (tokens, _ROPE)),
        ("sin_idx_rope", sin_idx_rope, (tokens, _ROPE)),
        ("hadamard_q", hadamard_q, (_WIDTH, _WIDTH)),
        ("hadamard_k", hadamard_k, (_WIDTH, _WIDTH)),
    ):
        expect(name, tensor, shape, BFLOAT16)
    for name, weight in (("wq_b", wq_b), ("wk", wk), ("weights_proj", weights_proj)):
        expect_nz(name, weight)
    expect("idx_k_cache", idx_k_cache, ("pages", "page", 1, _WIDTH), INT8)
    expect("idx_k_scale_cache", idx_k_scale_cache, (*idx_k_cache.shape[:3], 1), (torch.float16,))
    slots = expect("idx_k_cache_index", idx_k_cache_index, (tokens,), INT64)
    pages.expect_slots("idx_k_cache_index", slots, idx_k_cache)

    def encoded(x: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
        x = x.bfloat16().view(tokens, -1, _WIDTH)
        rotated = interleaved_rope(x[..., :_ROPE], cos_idx_rope[:, None], sin_idx_rope[:, None])
        mixed = product(torch.cat([rotated.bfloat16(), x[..., _ROPE:]], -1), hadamard)
        codes, scales = quantised_rows(mixed.bfloat16())
        return codes, scales[..., None].half()

    affine = ln_gamma_k.float(), ln_beta_k.float(), layernorm_epsilon_k
    key, key_scale = encoded(layer_norm(product(token_x, wk), (_WIDTH,), *affine), hadamard_k)
    pages.write(idx_k_cache, slots, key)
    pages.write(idx_k_scale_cache, slots, key_scale)
    query = dequantised(product(q_norm, wq_b), wq_b_scale.flatten(), q_norm_scale.flatten())
    weights = product(token_x, weights_proj) * (heads * _WIDTH) ** -0.5
    return *encoded(query, hadamard_q), weights.half()
