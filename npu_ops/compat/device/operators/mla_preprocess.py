"""MLA's prolog for static W8A8, as vllm-ascend and sgl-kernel-npu build it."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators import pages
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    HALVES,
    INT8,
    INT32,
    INT64,
    expect,
    expect_contiguous,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    dequantised,
    head_product,
    product,
    rms_norm,
    rope,
    saturated,
)
from npu_ops.compat.device.operators.declaration import A2_A3, operator

_EPSILON = 1e-6  # the kernel's own, whatever the model's is
_NZ_PAGE = 128
_PLAIN, _NZ, _INT8_NZ = "krope_ctkv", "nzcache", "int8_nzcache"
_MODES = """Static W8A8 (`per_tensor_quant_asymm`), from weights that the caller has cut into tiles.
A slot of -1 is skipped."""


@operator(
    """_C_ascend::mla_preprocess(Tensor hiddenState, Tensor wdqkv, Tensor? descale0, Tensor gamma1,
    Tensor? beta1, Tensor wuq, Tensor? descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk,
    Tensor kv_cache, Tensor kv_cache_rope, Tensor slotmapping, Tensor? quant_scale0,
    Tensor? quant_offset0, Tensor? bias0, Tensor? quant_scale1, Tensor? quant_offset1,
    Tensor? bias1, Tensor? ctkv_scale, Tensor? q_nope_scale, str? cache_mode, str? quant_mode,
    bool? enable_inner_out, Tensor! q_out0, Tensor! kv_cache_out0, Tensor! q_out1,
    Tensor! kv_cache_out1, Tensor! inner_out)
    -> (Tensor q_out0, Tensor kv_cache_out0, Tensor q_out1, Tensor kv_cache_out1, Tensor inner_out)
    """,
    chips=A2_A3,
    modes=f"{_MODES} The cache is plain or NZ, and `inner_out` gets the query's latent.",
    missing="The `no_quant` mode.",
    source="vllm-ascend's binding, kernel and callers, and sgl-kernel-npu's page and tests.",
)
def vllm_mla_preprocess(**given: Any) -> tuple[Tensor, ...]:
    args = SimpleNamespace(**given)
    x = args.hiddenState
    if args.quant_mode == "no_quant":
        not_emulated("quant_mode='no_quant'")
    if args.enable_inner_out:
        one_of("hiddenState, with enable_inner_out", x.dtype, (torch.bfloat16,))
        expect("inner_out", args.inner_out, (len(x), len(args.gamma1)), (x.dtype,))
    latent = _preprocess(args, (_PLAIN, _NZ))
    if args.enable_inner_out:
        args.inner_out.copy_(latent)
    return args.q_out0, args.kv_cache_out0, args.q_out1, args.kv_cache_out1, args.inner_out


@operator(
    """npu::mla_preprocess(Tensor hiddenState, Tensor gamma0, Tensor beta0, Tensor wdqkv,
    Tensor descale0, Tensor gamma1, Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2,
    Tensor cos, Tensor sin, Tensor wuk, Tensor kv_cache, Tensor kv_cache_rope, Tensor slotmapping,
    Tensor quant_scale0, Tensor quant_offset0, Tensor bias0, Tensor quant_scale1,
    Tensor quant_offset1, Tensor bias1, *, Tensor? ctkv_scale=None, Tensor? q_nope_scale=None,
    str? cache_mode=None, str? quant_mode=None, Tensor(a!) q_out0, Tensor(b!) kv_cache_out0,
    Tensor(c!) q_out1, Tensor(d!) kv_cache_out1)
    -> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))""",
    chips=A2_A3,
    modes=f"{_MODES} The cache is plain, NZ or int8 NZ. Like the kernel, it ignores `gamma0` and "
    "`beta0`.",
    source="sgl-kernel-npu's page, kernel and tests.",
)
def sglang_mla_preprocess(**given: Any) -> tuple[Tensor, ...]:
    args = SimpleNamespace(**given)
    _preprocess(args, (_PLAIN, _NZ, _INT8_NZ))
    return args.q_out0, args.kv_cache_out0, args.q_out1, args.kv_cache_out1


@torch.no_grad()
def _preprocess(args: SimpleNamespace, cache_modes: tuple[str, ...]) -> Tensor:
    """Write the queries and the caches, and return the query's latent."""
    x, mode = args.hiddenState, args.cache_mode or _PLAIN
    tokens, dtypes = len(expect("hiddenState", x, ("T", "H"), HALVES)), (x.dtype,)
    checks.check_size("hiddenState", tokens, 1, 1024, "tokens")
    # In any other mode the kernel runs no code at all.
    one_of("quant_mode", args.quant_mode, ("per_tensor_quant_asymm",))
    one_of("cache_mode", mode, cache_modes if x.dtype == torch.bfloat16 else (_PLAIN,))
    heads, width, rank = expect("wuk", args.wuk, ("N", "D", "L"), dtypes).shape
    rotary = expect("cos", args.cos, (tokens, "R"), dtypes).shape[1]
    expect("sin", args.sin, args.cos.shape, dtypes)
    query_rank = len(expect("gamma1", args.gamma1, ("Q",), dtypes))
    expect("beta1", args.beta1, (query_rank,), dtypes)
    expect("gamma2", args.gamma2, (rank,), dtypes)
    codes = INT8 if mode == _INT8_NZ else dtypes
    expect("q_out0", args.q_out0, (tokens, heads, rank), codes)
    expect("q_out1", args.q_out1, (tokens, heads, rotary), dtypes)
    if mode == _INT8_NZ:
        expect("ctkv_scale", args.ctkv_scale, (1,), dtypes)
        expect("q_nope_scale", args.q_nope_scale, (heads,), dtypes)
    # The kernel is given bare pointers.
    expect_contiguous(hiddenState=x, cos=args.cos, sin=args.sin, wuk=args.wuk)
    slots = expect("slotmapping", args.slotmapping, (tokens,), INT32)
    caches = (
        _by_slot("kv_cache_out0", args.kv_cache_out0, rank, codes, mode),
        _by_slot("kv_cache_out1", args.kv_cache_out1, rotary, dtypes, mode),
    )
    for cache in caches:
        pages.expect_slots("slotmapping", slots, cache)

    down = _linear(args, 0, x, "wdqkv", rank + rotary + query_rank)
    key, key_rope, latent = torch.split(down, [rank, rotary, query_rank], 1)
    latent = rms_norm(latent, args.gamma1, _EPSILON)[0].add(args.beta1)
    up = _linear(args, 1, latent, "wuq", heads * (width + rotary)).view(tokens, heads, -1)
    query, key = head_product(up[..., :width], args.wuk), rms_norm(key, args.gamma2, _EPSILON)[0]
    if mode == _INT8_NZ:
        query = saturated(query.to(x.dtype) * args.q_nope_scale.float()[:, None])
        key = saturated(key / args.ctkv_scale)
    args.q_out0.copy_(query)
    # The caller has put the weights' even rotary rows before the odd ones.
    args.q_out1.copy_(rope(up[..., width:], args.cos[:, None], args.sin[:, None]))
    pages.write(caches[0], slots, key)
    pages.write(caches[1], slots, rope(key_rope, args.cos, args.sin))
    return latent


def _linear(args: SimpleNamespace, step: int, x: Tensor, name: str, columns: int) -> Tensor:
    dtype = args.hiddenState.dtype
    multiple_of(f"{name}'s input channels", x.shape[1], 32)
    tiles = expect(name, getattr(args, name), (1, x.shape[1] // 32, columns, 32), INT8)
    scale, offset, bias, descale = (
        expect(f"{word}{step}", getattr(args, f"{word}{step}"), shape, dtypes)
        for word, shape, dtypes in (
            ("quant_scale", (1,), (dtype,)),
            ("quant_offset", (1,), INT8),
            ("bias", (columns,), INT32),
            ("descale", (columns,), INT64 if dtype == torch.float16 else FLOAT32),
        )
    )
    codes = saturated((x.float() / scale + offset).half())  # int8 is reached through float16
    sums = product(codes, tiles[0].transpose(1, 2).flatten(0, 1))
    return dequantised(sums, descale, bias=bias).to(dtype)


def _by_slot(name: str, cache: Tensor, width: int, dtypes: Any, mode: str) -> Tensor:
    """The kernel reads no shape, and callers give NZ caches either of two."""
    one_of(name, cache.dtype, dtypes)
    expect_contiguous(**{name: cache})
    if mode == _PLAIN:
        return expect(name, cache, ("pages", "page", 1, width), dtypes)
    one_of(f"{name}'s items in a page", cache.shape[1:].numel(), (_NZ_PAGE * width,))
    return pages.untiled(name, cache.view(-1, _NZ_PAGE, 1, width))
