"""Reorders rows by expert, around an all-to-all exchange."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    HALVES,
    INT32,
    chip_name,
    expect,
    expect_entries,
    expect_optional,
    is_real,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import unwritten
from npu_ops.compat.device.operators.declaration import operator


@operator(
    """npu::npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,
    bool padded_mode=False) -> (Tensor, Tensor)""",
    modes="It copies each token once for each choice, in the experts' order, and returns the map.",
    source="CANN's page and op-plugin's binding.",
)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    one_of("padded_mode", padded_mode, (False,))
    expect("tokens", tokens, ("T", "H"), (*FLOATS, torch.int8))
    shape = (len(tokens),) if indices.ndim == 1 else (len(tokens), "K")
    expect("indices", indices, shape, checks.INDEX_DTYPES)
    order = indices.flatten().argsort(stable=True)
    source = order[: num_out_tokens or None] // indices.shape[1:].numel()
    return tokens[source], order.argsort().int()


@operator(
    """npu::npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices,
    Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None) -> Tensor""",
    modes="""It sums each token's rows by their weights. A row is not read if its weight is 0 or its
    index is past the end, nor on A5 if its index is -1.""",
    source="CANN's page and kernel, and vllm-ascend's callers.",
)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: Sequence[int] | None,  # only the padded mode would read it
) -> Tensor:
    one_of("padded_mode", padded_mode, (False,))
    count, width = expect("permuted_tokens", permuted_tokens, ("M", "H"), FLOATS).shape
    expect_optional("probs", probs, ("T", "K"), FLOATS)
    expect("sorted_indices", sorted_indices, ("T" if probs is None else probs.numel(),), INT32)
    if probs is None:
        probs = permuted_tokens.new_ones(len(sorted_indices), 1)
    checks.check_size("probs", probs.shape[1], 1, 512, "choices")
    places = sorted_indices.view(probs.shape)
    read = (probs != 0) & (places < count)
    least = -1 if chip_name() == "A5" else 0
    expect_entries("sorted_indices", places.where(read, 0).flatten(), least, checks.INT32_MAX)
    read &= places >= 0

    total = permuted_tokens.new_zeros(len(probs), width, dtype=torch.float32)
    for choice in range(probs.shape[1] if count else 0):
        wanted = read[:, choice]
        rows = permuted_tokens[places[:, choice] * wanted].float() * probs[:, choice, None]
        total = total + rows.where(wanted[:, None], 0)
    return total.to(permuted_tokens.dtype)


def expert_major(counts: Tensor, rows: int) -> Tensor:
    """The order that sorts rows by expert, if they come as `counts` [ranks, experts] says."""
    ranks, experts = counts.shape
    owners = torch.arange(experts, device=counts.device).repeat(ranks)
    return owners.repeat_interleave(counts.flatten(), output_size=rows).argsort(stable=True)


@operator(
    """npu::npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *,
    Tensor? per_token_scales=None, int expert_token_num_type=1, int idx_type=0,
    int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)""",
    modes="It reorders rows and their scales from rank by rank to expert by expert.",
    source="op-plugin's page.",
)
def npu_moe_re_routing(
    tokens: Tensor, expert_token_num_per_rank: Tensor, per_token_scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    name, counts = "expert_token_num_per_rank", expert_token_num_per_rank
    rows = len(expect("tokens", tokens, ("A", "H"), (*HALVES, torch.int8)))
    expect(name, counts, ("ranks", "experts"), checks.INDEX_DTYPES)
    expect_optional("per_token_scales", per_token_scales, (rows,), FLOAT32)
    expect_entries(name, counts, 0, rows)
    if is_real(counts):
        one_of(f"{name}'s sum", int(counts.sum()), (rows,))
    order = expert_major(counts, rows)
    if per_token_scales is None:
        per_token_scales = unwritten(tokens, (rows,), torch.float32)
    return tokens[order], per_token_scales[order], order.int(), counts.sum(0, dtype=counts.dtype)
