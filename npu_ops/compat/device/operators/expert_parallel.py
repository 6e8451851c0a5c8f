"""The dispatch and combine that stand around the experts in expert-parallel decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.constraints import Sizes
from npu_ops.compat.device.hccl import group_named
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    HALVES,
    INT32,
    absent,
    chip_name,
    expect,
    expect_optional,
    is_real,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import quantised_rows, unwritten
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.device.operators.exchange import (
    Exchange,
    active_pairs,
    expect_member,
)

_ASSIST = 128  # numbers that the vendor keeps for each received row
_ALGORITHMS = {
    "A2": ("", "fullmesh", "hierarchy"),
    "A3": ("", "fullmesh_v1", "fullmesh_v2", "hierarchy"),
}


def _capacity(
    tokens: int, width: int, choices: int, ranks: int, experts: int, global_bs: int, algorithm: str
) -> int:
    """Check the limits that both operators have, and return the most rows a rank can receive."""
    chip = chip_name()
    checks.check_between("ep_world_size", ranks, 2, 768)
    checks.check_between("moe_expert_num", experts, 1, 1024)
    multiple_of("moe_expert_num", experts, ranks)
    if chip in _ALGORITHMS:
        one_of("comm_alg", algorithm, _ALGORITHMS[chip])
        if algorithm == "hierarchy":
            multiple_of("ep_world_size, for hierarchy", ranks, 16)
    if chip == "A2":
        layered = algorithm != "fullmesh" and ranks >= 16  # "" leaves it to the environment
        one_of("tokens", tokens, Sizes(512 if layered else 256))
        one_of("channels", width, Sizes(10240 if layered else 7168, step=32))
    elif chip == "A3":
        one_of("tokens", tokens, Sizes(512 if algorithm in ("", "fullmesh_v1") else 256))
        checks.check_between("channels", width, 1024, 8192)
    if global_bs and (global_bs % ranks or global_bs < tokens * ranks):
        checks.refuse("global_bs", f"0, or {ranks} times the most tokens on a rank", global_bs)
    return (global_bs or tokens * ranks) * min(experts // ranks, choices)


@operator(
    """npu::npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep,
    int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? scales=None,
    Tensor? x_active_mask=None, Tensor? expert_scales=None, Tensor? elastic_info=None,
    Tensor? performance_info=None, str group_tp="", int tp_world_size=0, int tp_rank_id=0,
    int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0,
    int quant_mode=0, int global_bs=0, int expert_token_nums_type=1, str comm_alg="",
    int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0, int? y_dtype=None,
    int? x_dtype=None, int? scales_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    modes="""16-bit or dynamic int8 rows, with smoothing and either mask. Rows arrive by expert and
    then by rank, and the rest are NaN. `assist_info_for_combine` holds nothing.""",
    missing="Packed int4 rows, and A5's static, fp8 and MX modes.",
    source="op-plugin's page, and vllm-ascend's callers.",
)
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    scales: Tensor | None,
    x_active_mask: Tensor | None,
    expert_scales: Tensor | None,
    group_tp: str,
    tp_world_size: int,
    shared_expert_num: int,  # it counts only with ranks for shared experts
    quant_mode: int,
    global_bs: int,
    expert_token_nums_type: int,
    comm_alg: str,
) -> tuple[Tensor, ...]:
    if x.dtype == torch.int32 or (chip_name() == "A5" and quant_mode in (1, 3, 4)):
        not_emulated(f"quant_mode={quant_mode} on {x.dtype}")
    one_of("quant_mode", quant_mode, (0, 2))
    one_of("tp_world_size", tp_world_size, (0, 1))
    one_of("expert_token_nums_type", expert_token_nums_type, (0, 1))
    tokens, width = expect("x", x, ("BS", "H"), HALVES).shape
    active = active_pairs("expert_ids", expert_ids, x_active_mask, tokens, moe_expert_num)
    ranks, choices = ep_world_size, expert_ids.shape[1]
    size = _capacity(tokens, width, choices, ranks, moe_expert_num, global_bs, comm_alg)
    expect_optional("expert_scales", expert_scales, expert_ids.shape, FLOAT32)
    expect_optional("scales", scales, (moe_expert_num, width), FLOAT32)
    if not quant_mode:
        absent("since quant_mode is 0", scales=scales)

    relayed = expert_scales is not None and chip_name() != "A5"  # room for a relay between servers
    extra = (global_bs or tokens * ranks) * 2 * choices * (ranks // 8) if relayed else 0
    rows = unwritten(x, (size, width), torch.int8 if quant_mode else x.dtype)
    row_scales = unwritten(x, (size,), torch.float32)
    weights = unwritten(x, (0 if expert_scales is None else size,), torch.float32)
    totals = unwritten(x, (moe_expert_num // ranks,), torch.int64)
    ends = unwritten(x, (moe_expert_num + extra,), torch.int32)
    if is_real(x):
        expect_member(group := group_named(group_ep), ep_world_size=ranks, ep_rank_id=ep_rank_id)
        exchange = Exchange(group, expert_ids, active, moe_expert_num)
        sent, filled = x[exchange.tokens], _filler(exchange, global_bs)
        if scales is not None:
            sent = sent * scales[expert_ids.flatten()[exchange.pairs]]
        if quant_mode:
            sent, sent_scales = quantised_rows(sent)
            filled(row_scales, sent_scales)
        filled(rows, sent)
        if expert_scales is not None:
            filled(weights, expert_scales.flatten()[exchange.pairs])
        totals = exchange.counts.sum(0)
        totals = totals if expert_token_nums_type else totals.cumsum(0)
        ends[:moe_expert_num] = exchange.counts.T.flatten().cumsum(0)
    assist, unused = (unwritten(x, (n,), torch.int32) for n in (size * _ASSIST, tp_world_size))
    return rows, row_scales, assist, totals, ends, unused, weights


def _filler(exchange: Exchange, global_bs: int) -> Callable[[Tensor, Tensor], Any]:
    def fill(buffer: Tensor, sent: Tensor) -> None:
        if len(received := exchange.send(sent)) > len(buffer):
            expected = f"room for the {len(received)} rows that the ranks sent"
            checks.refuse("global_bs", expected, global_bs)
        buffer[: len(received)] = received

    return fill


@operator(
    """npu::npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids,
    Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, str group_ep,
    int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None,
    Tensor? x_active_mask=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None,
    Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,
    Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, Tensor? performance_info=None,
    str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0,
    int shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0,
    str comm_alg="", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0)
    -> Tensor""",
    modes="It returns the rows to their tokens, and sums them with the shared expert's result.",
    source="op-plugin's page, and vllm-ascend's callers.",
)
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    tp_send_counts: Tensor | None,
    x_active_mask: Tensor | None,
    expand_scales: Tensor | None,
    shared_expert_x: Tensor | None,
    group_tp: str,
    tp_world_size: int,
    shared_expert_num: int,
    global_bs: int,
    comm_alg: str,
) -> Tensor:
    one_of("tp_world_size", tp_world_size, (0, 1))
    tokens, choices = expect("expert_scales", expert_scales, ("BS", "K"), FLOAT32).shape
    expect("expert_ids", expert_ids, expert_scales.shape, INT32)
    active = active_pairs("expert_ids", expert_ids, x_active_mask, tokens, moe_expert_num)
    ranks, width = ep_world_size, expect("expand_x", expand_x, ("A", "H"), HALVES).shape[1]
    size = _capacity(tokens, width, choices, ranks, moe_expert_num, global_bs, comm_alg)
    for name, tensor, least in (
        ("assist_info_for_combine", assist_info_for_combine, size * _ASSIST),
        ("ep_send_counts", ep_send_counts, moe_expert_num),
    ):
        checks.check_between(f"{name}'s length", len(expect(name, tensor, ("n",), INT32)), least)
    checks.check_between("expand_x's rows", len(expand_x), size)
    if chip_name() == "A2":
        absent("since A2 does not take one", shared_expert_x=shared_expert_x)
    if shared_expert_x is not None:
        shared_expert_x = shared_expert_x.flatten(0, -2)
        expect("shared_expert_x", shared_expert_x, (tokens, width), (expand_x.dtype,))
    if not is_real(expand_x):
        return expand_x.new_empty(tokens, width)

    expect_member(group := group_named(group_ep), ep_world_size=ranks, ep_rank_id=ep_rank_id)
    ends = ep_send_counts[:moe_expert_num].long()
    counts = ends.diff(prepend=ends.new_zeros(1))
    checks.check_entries("ep_send_counts", ends, (counts < 0) | (ends > size), "dispatch's counts")
    exchange = Exchange(group, expert_ids, active, moe_expert_num, counts.view(-1, ranks).T)
    total = exchange.combine(expand_x, expert_scales)
    return (total if shared_expert_x is None else total + shared_expert_x).to(expand_x.dtype)
