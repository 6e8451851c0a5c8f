"""MLA's prolog: from hidden states to absorbed queries and the cache's new rows."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_ops._core.constraints import Sizes
from npu_ops.compat.device.operators import pages
from npu_ops.compat.device.operators.arguments import (
    BFLOAT16,
    FLOAT32,
    INT8,
    INT64,
    absent,
    chip_name,
    expect,
    expect_contiguous,
    expect_nz,
    expect_optional,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    clipped_rows,
    dequantised,
    head_product,
    interleaved_rope,
    product,
    quantised_rows,
    rms_norm,
    saturated,
)
from npu_ops.compat.device.operators.declaration import operator

_LATENT, _ROPE, _PACKED = 512, 64, 656
_FLOAT, _INT8_UP, _INT8_ALL = 0, 1, 2  # weight_quant_mode
_PER_TENSOR, _PER_CHANNEL, _PER_TILE = 1, 2, 3  # kv_cache_quant_mode
_CACHE_QUANT_MODES = {_FLOAT: (0,), _INT8_UP: (0, 2, 3), _INT8_ALL: (0, 1, 3)}
_ARGUMENTS = """Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk,
Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin,
Tensor rope_cos, Tensor{} kv_cache, Tensor{} kr_cache, *, Tensor? cache_index=None,
Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None,
Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None,
Tensor? smooth_scales_cq=None, Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None,
float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND",
bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0,
int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128,
float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? weight_dq_dtype=None,
int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None"""


@operator(
    f"npu::npu_mla_prolog_v3({_ARGUMENTS.format('(a!)', '(b!)')}) -> ({', '.join(['Tensor'] * 5)})",
    modes="""bfloat16 and both int8 weight modes, with a cache that is bfloat16, int8 by tensor or
    by channel, or 656-byte rows. Cache modes are PA_BSND, PA_NZ, BSND and TND.""",
    missing="The PA_BLK cache modes, and A5's fp8, MX and hifloat8 modes.",
    source="op-plugin's page, binding and tests, and CANN's tests for `k_nope_clip_alpha`.",
)
def npu_mla_prolog_v3(**given: Any) -> tuple[Tensor, ...]:
    args = SimpleNamespace(**given)
    _check_modes(args)
    _check_inputs(args)
    slots, kv_cache, kr_cache = _destination(args)
    leading, x = args.token_x.shape[:-1], args.token_x.flatten(0, -2)
    cos, sin = args.rope_cos.flatten(0, -2), args.rope_sin.flatten(0, -2)
    nothing = x.new_empty(0, dtype=torch.float32)

    down = _project(x, args.dequant_scale_x, args.weight_dq, args.dequant_scale_w_dq)
    norm = rms_norm(down, args.rmsnorm_gamma_cq, args.rmsnorm_epsilon_cq)[0] * args.qc_qr_scale
    if args.weight_quant_mode == _FLOAT:
        norm, norm_scale = norm.bfloat16(), nothing
    else:
        smooth = args.smooth_scales_cq
        norm, norm_scale = quantised_rows(norm if smooth is None else norm * smooth)
        norm_scale = norm_scale[:, None]
    up = _project(norm, norm_scale, args.weight_uq_qr, args.dequant_scale_w_uq_qr)
    up = up.unflatten(1, (len(args.weight_uk), -1))
    query = head_product(up[..., :-_ROPE].bfloat16(), args.weight_uk).bfloat16()
    query_rope = interleaved_rope(up[..., -_ROPE:], cos[:, None], sin[:, None])
    query_scale = nothing.clone()
    if args.kv_cache_quant_mode == _PER_TENSOR:
        query, query_scale = quantised_rows(query)
        query_scale = query_scale[..., None]
        # Attention then applies the codes' scales to the rotary product too.
        query_rope = query_rope.bfloat16().float() * args.quant_scale_ckv / query_scale

    kv = _project(x, args.dequant_scale_x, args.weight_dkv_kr, args.dequant_scale_w_dkv_kr)
    latent = rms_norm(kv[:, :_LATENT], args.rmsnorm_gamma_ckv, args.rmsnorm_epsilon_ckv)[0]
    latent, key_rope = latent * args.kc_scale, interleaved_rope(kv[:, _LATENT:], cos, sin)
    if kr_cache is None:
        codes, scales = clipped_rows(latent.unflatten(1, (4, -1)), args.k_nope_clip_alpha, 1e-8)
        parts = codes.flatten(1), key_rope.bfloat16(), scales
        pages.write(kv_cache, slots, torch.cat([each.view(torch.int8) for each in parts], 1))
    else:
        for cache, rows, scale in (
            (kv_cache, latent, args.quant_scale_ckv),
            (kr_cache, key_rope, args.quant_scale_ckr),
        ):
            pages.write(cache, slots, rows if scale is None else saturated(rows * scale))

    queries = query.unflatten(0, leading), query_rope.bfloat16().unflatten(0, leading), query_scale
    if args.query_norm_flag:
        return *queries, norm.unflatten(0, leading), norm_scale
    return *queries, norm.new_empty(0), nothing


@operator(
    f"""npu::npu_mla_prolog_v3_functional({_ARGUMENTS.format("", "")})
    -> ({", ".join(["Tensor"] * 7)})""",
    modes="It is `npu_mla_prolog_v3` on copies of the caches, which it returns last.",
    missing="The same as for `npu_mla_prolog_v3`.",
    source="op-plugin's binding.",
)
def npu_mla_prolog_v3_functional(**given: Any) -> tuple[Tensor, ...]:
    copies = {name: given[name].clone() for name in ("kv_cache", "kr_cache")}
    return *npu_mla_prolog_v3(**given | copies), *copies.values()


def _project(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    y = product(x, weight)
    return y.bfloat16() if scale is None else dequantised(y, scale, x_scale[:, 0])


def _check_modes(args: SimpleNamespace) -> None:
    if args.weight_quant_mode in (3, 4, 5) and chip_name() == "A5":
        not_emulated(f"weight_quant_mode={args.weight_quant_mode}")
    if args.cache_mode in ("PA_BLK_BSND", "PA_BLK_NZ"):
        not_emulated(f"cache_mode={args.cache_mode!r}")
    one_of("weight_quant_mode", args.weight_quant_mode, _CACHE_QUANT_MODES)
    mode = args.kv_cache_quant_mode
    one_of("kv_cache_quant_mode", mode, _CACHE_QUANT_MODES[args.weight_quant_mode])
    one_of("query_quant_mode", args.query_quant_mode, (int(mode == _PER_TENSOR),))
    for name in ("ckvkr_repo_mode", "quant_scale_repo_mode"):
        one_of(name, getattr(args, name), (int(mode == _PER_TILE),))
    for name in ("token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr", "kv_cache"):
        one_of(f"{name}_dtype", getattr(args, f"{name}_dtype"), (None,))
    unpaged = "BSND" if args.token_x.ndim == 3 else "TND"
    one_of("cache_mode", args.cache_mode, ("PA_BSND", "PA_NZ", unpaged))
    if mode == _PER_TILE:
        one_of("tile_size", args.tile_size, (128,))
        if args.cache_mode == "PA_NZ":
            not_emulated("cache_mode='PA_NZ' with 656-byte rows")


def _check_inputs(args: SimpleNamespace) -> None:
    x, weights, mode = args.token_x, args.weight_quant_mode, args.kv_cache_quant_mode
    down = INT8 if weights == _INT8_ALL else BFLOAT16
    hidden = expect("token_x", x, ("B", "S", "He") if x.ndim == 3 else ("T", "He"), down).shape[-1]
    one_of("token_x's channels", hidden, Sizes(8192, step=1024, also=(7680,)))
    rank = expect("weight_dq", args.weight_dq, (hidden, "Hcq"), down).shape[1]
    one_of("weight_dq's columns", rank, (1536, 2048))
    heads, width, _ = expect("weight_uk", args.weight_uk, ("N", "D", _LATENT), BFLOAT16).shape
    one_of("weight_uk's heads", heads, [1 << i for i in range(8)])
    one_of("weight_uk's rows", width, (128, 192))
    columns, up = heads * (width + _ROPE), BFLOAT16 if weights == _FLOAT else INT8
    expect("weight_uq_qr", args.weight_uq_qr, (rank, columns), up)
    expect("weight_dkv_kr", args.weight_dkv_kr, (hidden, _LATENT + _ROPE), down)
    for name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        expect_nz(name, getattr(args, name))
    expect("rmsnorm_gamma_cq", args.rmsnorm_gamma_cq, (rank,), BFLOAT16)
    expect("rmsnorm_gamma_ckv", args.rmsnorm_gamma_ckv, (_LATENT,), BFLOAT16)
    for name in ("rope_sin", "rope_cos"):
        expect(name, getattr(args, name), (*x.shape[:-1], _ROPE), BFLOAT16)

    expect_optional("smooth_scales_cq", args.smooth_scales_cq, (1, rank), FLOAT32)
    for name, needed, shape in (
        ("dequant_scale_x", weights == _INT8_ALL, (x.flatten(0, -2).shape[0], 1)),
        ("dequant_scale_w_dq", weights == _INT8_ALL, (1, rank)),
        ("dequant_scale_w_dkv_kr", weights == _INT8_ALL, (1, _LATENT + _ROPE)),
        ("dequant_scale_w_uq_qr", weights != _FLOAT, (1, columns)),
        ("quant_scale_ckv", mode in (1, 2), (1,) if mode == _PER_TENSOR else (1, _LATENT)),
        ("quant_scale_ckr", mode == _PER_CHANNEL, (1, _ROPE)),
        ("k_nope_clip_alpha", mode == _PER_TILE, (1,)),
    ):
        if needed:
            expect(name, getattr(args, name), shape, FLOAT32)
        else:
            absent("in these quantisation modes", **{name: getattr(args, name)})


def _destination(args: SimpleNamespace) -> tuple[Tensor, Tensor, Tensor | None]:
    """The slots, and each cache as [pages, page, ...]. Packed rows need no second cache."""
    mode, leading = args.kv_cache_quant_mode, args.token_x.shape[:-1]
    paged, packed = args.cache_mode.startswith("PA"), mode == _PER_TILE
    shape = (*(("pages", "page") if paged else leading), 1, _PACKED if packed else _LATENT)
    caches = {"kv_cache": expect("kv_cache", args.kv_cache, shape, INT8 if mode else BFLOAT16)}
    if not packed:
        shape, dtypes = (*args.kv_cache.shape[:-1], _ROPE), INT8 if mode == 2 else BFLOAT16
        caches["kr_cache"] = expect("kr_cache", args.kr_cache, shape, dtypes)
    expect_contiguous(**caches)
    if paged:
        one_of("kv_cache's block size", args.kv_cache.shape[1], Sizes(1024, step=16))
        slots = expect("cache_index", args.cache_index, leading, INT64)
        pages.expect_slots("cache_index", slots, args.kv_cache)
    else:
        slots = torch.arange(args.token_x.flatten(0, -2).shape[0])
        caches = {name: x.flatten(0, -3)[None] for name, x in caches.items()}
    if args.cache_mode == "PA_NZ":
        caches = {name: pages.untiled(name, x) for name, x in caches.items()}
    return slots, caches["kv_cache"], caches.get("kr_cache")
