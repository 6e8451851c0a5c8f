"""vllm-ascend's collectives that dispatch tokens, run the experts and combine their results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.hccl import group_named
from npu_ops.compat.device.operators import groups
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    expect,
    expect_int8,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import dequantised, product, quantised_rows, swiglu
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.device.operators.exchange import (
    Exchange,
    active_pairs,
    expect_member,
)

Tensors = Sequence[Tensor]
Layer = list[tuple[Tensor, Tensor | None]]  # each expert's weight, and its scales if it is int8


def _layers(x: Tensor, scale_dtypes: Sequence[torch.dtype], **given: Tensors) -> list[Layer]:
    """Check the first weights, their scales, the second weights and theirs, given in that order."""
    items = list(given.items())
    depth, experts = expect("x", x, ("BS", "H"), HALVES).shape[1], 0
    layers: list[Layer] = []
    for (name, stack), (scale_name, scales) in (items[:2], items[2:]):
        checks.check_size(name, len(stack), 1, 1024, "tensors")
        quantised = stack[0].dtype != x.dtype
        if quantised:
            expect_int8(name, stack[0])
        experts = experts or len(groups.by_expert(stack, 2))
        columns = x.shape[1] if layers else stack[0].shape[-1]
        multiple_of(f"{name}'s columns", columns, 2)
        weights = groups.expect_each(name, stack, experts, (depth, columns), (stack[0].dtype,))
        factors: Sequence[Tensor | None] = [None] * experts
        if quantised:
            if len(scales) == 1 and scales[0].shape == (experts * columns,):
                scales = [scales[0].view(experts, columns)]
            factors = groups.expect_each(scale_name, scales, experts, (columns,), scale_dtypes)
        layers.append(list(zip(weights, factors, strict=True)))
        depth = columns // 2
    return layers


def _run(exchange: Exchange, x: Tensor, layers: list[Layer], probs: Tensor, limit: float) -> Tensor:
    def linear(rows: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return product(rows.to(x.dtype), weight)
        codes, row_scales = quantised_rows(rows)
        return dequantised(product(codes, weight), scale, row_scales)

    received = exchange.send(x[exchange.tokens]).split(exchange.counts.sum(0).tolist())
    results = [
        linear(swiglu(linear(rows, *first), limit), *second).to(x.dtype)
        for rows, first, second in zip(received, *layers, strict=True)
    ]
    return exchange.combine(torch.cat(results), probs).to(x.dtype)


@operator(
    """_C_ascend::dispatch_ffn_combine(Tensor x, Tensor[] weight1, Tensor[] weight2,
    Tensor expert_idx, Tensor[] scale1, Tensor[] scale2, Tensor[] bias1, Tensor[] bias2,
    Tensor probs, str group, int max_output_size, Tensor! out, Tensor! expert_token_nums,
    Tensor? x_active_mask=None, float swiglu_limit=1000000.0)
    -> (Tensor out, Tensor expert_token_nums)""",
    chips=("A3",),
    modes="""W8A8 and 16-bit experts. Like the binding, it reads the mask and the limit only for
    W8A8, and the biases never.""",
    missing="int4 weights, and the dropping of rows past `max_output_size`.",
    source="vllm-ascend's binding, kernel and caller.",
    fake=False,
)
@torch.no_grad()
def dispatch_ffn_combine(
    x: Tensor,
    weight1: Tensors,
    weight2: Tensors,
    expert_idx: Tensor,
    scale1: Tensors,
    scale2: Tensors,
    bias1: Tensors,
    bias2: Tensors,
    probs: Tensor,
    group: str,
    max_output_size: int,
    out: Tensor,
    expert_token_nums: Tensor,
    x_active_mask: Tensor | None,
    swiglu_limit: float,
) -> tuple[Tensor, Tensor]:
    layers = _layers(x, INT64, weight1=weight1, scale1=scale1, weight2=weight2, scale2=scale2)
    if weight1[0].dtype != torch.int8:
        x_active_mask, swiglu_limit = None, 0.0
    ranks = group_named(group)
    experts = len(layers[0]) * ranks.size()
    active = active_pairs("expert_idx", expert_idx, x_active_mask, len(x), experts)
    expect("probs", probs, expert_idx.shape, FLOAT32)
    expect("out", out, x.shape, (x.dtype,))
    expect("expert_token_nums", expert_token_nums.flatten(), (len(layers[0]),), INT32)

    exchange = Exchange(ranks, expert_idx, active, experts)
    total = _run(exchange, x, layers, probs, swiglu_limit)  # first, since the others wait for it
    if (rows := int(exchange.counts.sum())) > max_output_size:
        not_emulated(f"max_output_size={max_output_size}, with {rows} rows received,")
    counts = exchange.counts.sum(0).view(expert_token_nums.shape)
    return out.copy_(total), expert_token_nums.copy_(counts)


@operator(
    """_C_ascend::dispatch_gmm_combine_decode(Tensor x, Tensor expert_ids,
    Tensor[] gmm1_permuted_weight, Tensor[] gmm1_permuted_weight_scale, Tensor[] gmm2_weight,
    Tensor[] gmm2_weight_scale, Tensor expert_scales, Tensor? expert_smooth_scales=None,
    Tensor? x_active_mask=None, str group_ep='', int ep_rank_size=0, int ep_rank_id=0,
    int moe_expert_num=0, int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0,
    int global_bs=0) -> (Tensor output, Tensor expert_token_nums)""",
    chips=("A3",),
    modes="W8A8 and 16-bit experts, stacked or listed, with a mask.",
    source="vllm-ascend's binding and tiling, and its test against the separate operators.",
    fake=False,
)
def dispatch_gmm_combine_decode(
    x: Tensor,
    expert_ids: Tensor,
    gmm1_permuted_weight: Tensors,
    gmm1_permuted_weight_scale: Tensors,
    gmm2_weight: Tensors,
    gmm2_weight_scale: Tensors,
    expert_scales: Tensor,
    x_active_mask: Tensor | None,
    group_ep: str,
    ep_rank_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    global_bs: int,  # it only sizes the kernel's buffers
) -> tuple[Tensor, Tensor]:
    layers = _layers(
        x,
        FLOATS,
        gmm1_permuted_weight=gmm1_permuted_weight,
        gmm1_permuted_weight_scale=gmm1_permuted_weight_scale,
        gmm2_weight=gmm2_weight,
        gmm2_weight_scale=gmm2_weight_scale,
    )
    checks.check_size("x", len(x), 1, 256, "tokens")
    checks.check_size("x", x.shape[1], 512, 7168, "channels")
    checks.check_size("gmm1_permuted_weight", layers[0][0][0].shape[1], 1024, 6144, "columns")
    one_of("moe_expert_num", moe_expert_num, (len(layers[0]) * ep_rank_size,))
    active = active_pairs("expert_ids", expert_ids, x_active_mask, len(x), moe_expert_num)
    expect("expert_scales", expert_scales, expert_ids.shape, FLOAT32)
    expect_member(group := group_named(group_ep), ep_rank_size=ep_rank_size, ep_rank_id=ep_rank_id)
    exchange = Exchange(group, expert_ids, active, moe_expert_num)
    return _run(exchange, x, layers, expert_scales, 0.0), exchange.counts.sum(0)
