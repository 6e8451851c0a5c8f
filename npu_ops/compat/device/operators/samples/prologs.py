"""Samples for the fused operators that fill MLA's and the indexer's caches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops.compat.device.operators.samples.drawing import Arguments, Draw, Sample, samples

_TOKENS, _HEADS, _RANK = 4, 2, 1536


def _caches(draw: Draw, *shape: int, latent: bool = False, rope: bool = False) -> list[Tensor]:
    """`latent` and `rope` make that cache int8."""
    pairs = (latent, 512), (rope, 64)
    return [(draw.codes if int8 else draw.bf16)(*shape, width) for int8, width in pairs]


@samples("npu::npu_kv_rmsnorm_rope_cache")
def _latent(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = draw.angles(2, 1, 20)
    given: Arguments = {"kv": draw.bf16(2, 1, 20, 576), "gamma": draw.bf16(512), "epsilon": 0.5}
    given |= {"cos": cos, "sin": sin}
    slots, starts = draw.distinct(64, 40).long(), draw.distinct(4, 4).long() * 16
    for mode, index, int8 in (
        ("Norm", draw.distinct(32, 2, 20).long(), False),
        ("PA", slots, False),
        ("PA_NZ", slots, False),
        ("PA_NZ", slots, True),
        ("PA_BLK_BNSD", starts, False),
    ):
        shape = (2, 1, 32) if mode == "Norm" else (4, 16, 1)
        latent, rope = _caches(draw, *shape, latent=int8, rope=int8)
        more = {"cache_mode": mode, "index": index, "ckv_cache": latent, "k_cache": rope}
        if int8:
            more |= {"c_kv_scale": draw.scales(512, near=30)}
            more |= {"k_rope_scale": draw.scales(64, near=30)}
        yield Sample(mode + " int8" * int8, given | more | {"is_output_kv": mode == "PA"})


@samples("npu::npu_mla_prolog_v3", "npu::npu_mla_prolog_v3_functional")
def _prolog(draw: Draw, name: str) -> Iterator[Sample]:
    def caches(latent: bool = False, rope: bool = False) -> Arguments:
        pair = _caches(draw, 2, 16, 1, latent=latent, rope=rope)
        return {"kv_cache": pair[0], "kr_cache": pair[1]}

    def int8(weight: str, rows: int, columns: int) -> Arguments:
        scale = draw.scales(1, columns, near=rows**-0.5 / 70)
        return {f"weight_{weight}": draw.codes(rows, columns), f"dequant_scale_w_{weight}": scale}

    nz = "weight_dq", "weight_uq_qr", "weight_dkv_kr"
    cos, sin = draw.angles(_TOKENS)
    given: Arguments = {
        "token_x": draw.bf16(_TOKENS, 1024),
        "weight_dq": draw.bf16(1024, _RANK, scale=0.03),
        "weight_uq_qr": draw.bf16(_RANK, _HEADS * 192, scale=0.03),
        "weight_uk": draw.bf16(_HEADS, 128, 512, scale=0.1),
        "weight_dkv_kr": draw.bf16(1024, 576, scale=0.03),
        "rmsnorm_gamma_cq": draw.bf16(_RANK),
        "rmsnorm_gamma_ckv": draw.bf16(512),
        "rope_cos": cos,
        "rope_sin": sin,
        "cache_index": draw.distinct(32, _TOKENS).long(),
        "rmsnorm_epsilon_cq": 0.5,
        "query_norm_flag": True,
    }
    yield Sample("bfloat16", given | caches() | {"qc_qr_scale": 1.5, "kc_scale": 0.5}, nz)
    if name.endswith("functional"):
        return
    yield Sample("PA_NZ", given | caches() | {"cache_mode": "PA_NZ", "query_norm_flag": False}, nz)
    latent, rope = _caches(draw, _TOKENS, 1)
    in_order = {"kv_cache": latent, "kr_cache": rope, "cache_mode": "TND", "cache_index": None}
    yield Sample("TND", given | in_order, nz)

    given |= int8("uq_qr", _RANK, _HEADS * 192) | {"weight_quant_mode": 1}
    by_channel: Arguments = {"kv_cache_quant_mode": 2, "smooth_scales_cq": draw.scales(1, _RANK)}
    by_channel |= {"quant_scale_ckv": draw.scales(1, 512, near=20)}
    by_channel |= {"quant_scale_ckr": draw.scales(1, 64, near=20)}
    yield Sample("int8 by channel", given | caches(True, True) | by_channel, nz)

    given |= int8("dq", 1024, _RANK) | int8("dkv_kr", 1024, 576) | {"weight_quant_mode": 2}
    given |= {"token_x": draw.codes(_TOKENS, 1024)}
    given |= {"dequant_scale_x": draw.scales(_TOKENS, 1, near=0.015)}
    by_tensor = {"kv_cache_quant_mode": 1, "query_quant_mode": 1}
    scale = {"quant_scale_ckv": torch.tensor([20.0])}
    yield Sample("int8 by tensor", given | caches(True) | by_tensor | scale, nz)
    packed: Arguments = {"kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
    packed |= {"kv_cache": torch.zeros(2, 16, 1, 656, dtype=torch.int8), "kr_cache": draw.bf16(0)}
    yield Sample("656-byte rows", given | packed | {"k_nope_clip_alpha": torch.tensor([0.8])}, nz)


@samples("_C_ascend::mla_preprocess", "npu::mla_preprocess")
def _preprocess(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = draw.angles(_TOKENS)
    given: Arguments = {"hiddenState": draw.bf16(_TOKENS, 2048), "cos": cos, "sin": sin}
    given |= {"gamma1": draw.bf16(_RANK), "beta1": draw.bf16(_RANK, scale=0.3)}
    given |= {"gamma2": draw.bf16(512), "wuk": draw.bf16(_HEADS, 128, 512, scale=0.1)}
    given |= {"slotmapping": draw.distinct(256, _TOKENS), "quant_mode": "per_tensor_quant_asymm"}
    given |= {"ctkv_scale": torch.tensor([0.04]).bfloat16()}
    given |= {"q_nope_scale": draw.scales(_HEADS, near=15).bfloat16()}
    layers = ("wdqkv", 2048, 576 + _RANK), ("wuq", _RANK, _HEADS * 192)
    for step, (weight, rows, columns) in enumerate(layers):
        given[weight] = draw.codes(1, rows // 32, columns, 32)
        given[f"descale{step}"] = draw.scales(columns, near=1e-5)
        given[f"bias{step}"] = draw.integers(-50000, 50000, columns)
        given[f"quant_scale{step}"] = draw.scales(1, near=0.04).bfloat16()
        given[f"quant_offset{step}"] = torch.tensor([9 - 15 * step], dtype=torch.int8)
    modes = ["krope_ctkv", "nzcache"]
    if name.startswith("npu"):
        given |= {"gamma0": draw.bf16(2048), "beta0": draw.bf16(2048)}
        modes.append("int8_nzcache")
    else:
        given |= {"enable_inner_out": True, "inner_out": draw.bf16(_TOKENS, _RANK)}
    for mode in modes:
        latent, rope = _caches(draw, 2, 128, 1, latent="int8" in mode)
        query, query_rope = _caches(draw, _TOKENS, _HEADS, latent="int8" in mode)
        more = {"kv_cache": latent, "kv_cache_out0": latent, "q_out0": query}
        more |= {"kv_cache_rope": rope, "kv_cache_out1": rope, "q_out1": query_rope}
        yield Sample(mode, given | more | {"cache_mode": mode}, ("wdqkv", "wuq"))


@samples("custom_pypto::npu_lightning_indexer_prolog_pto")
def _indexer_prolog(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = draw.angles(_TOKENS)
    given: Arguments = {
        "token_x": draw.bf16(_TOKENS, 7168),
        "q_norm": draw.codes(_TOKENS, _RANK),
        "q_norm_scale": draw.scales(_TOKENS, 1, near=0.01),
        "wq_b": draw.codes(_RANK, 64 * 128),
        "wq_b_scale": draw.scales(64 * 128, 1, near=1e-3),
        "wk": draw.bf16(7168, 128),
        "weights_proj": draw.bf16(7168, 64),
        "ln_gamma_k": draw.bf16(128),
        "ln_beta_k": draw.bf16(128),
        "cos_idx_rope": cos,
        "sin_idx_rope": sin,
        "hadamard_q": draw.bf16(128, 128, scale=0.1),
        "hadamard_k": draw.bf16(128, 128, scale=0.1),
        "idx_k_cache": draw.codes(2, 128, 1, 128),
        "idx_k_scale_cache": draw.scales(2, 128, 1, 1).half(),
        "idx_k_cache_index": draw.distinct(256, _TOKENS).long(),
        "layernorm_epsilon_k": 1e-6,
    }
    yield Sample("int8", given, ("wq_b", "wk", "weights_proj"))
