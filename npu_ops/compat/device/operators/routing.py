"""Sorts tokens by expert before the experts run, and sums their results afterwards."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_ops._core import checks
from npu_ops.compat.device.operators import groups
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    FP8,
    INT32,
    chip_name,
    expect,
    expect_entries,
    expect_optional,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    only_rows,
    quantised_rows,
    saturated,
    unwritten,
)
from npu_ops.compat.device.operators.declaration import A2_A3, operator

_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1
_MODES = """Dropless and padded routing, both maps and every kind of count, unquantised or to
static or dynamic int8. Rows that belong to no active expert are NaN."""


@operator(
    """npu::npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,
    Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,
    int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,
    int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    modes=_MODES,
    missing="A5's fp8, hifloat8, fp4 and int4 modes.",
    source="op-plugin's page.",
)
@operator(
    """_C_ascend::npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None,
    Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,
    int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,
    int quant_mode=0, int[2] active_expert_range=[], int row_idx_type=0)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    chips=A2_A3,
    modes="It is vllm-ascend's build of `npu_moe_init_routing_v2`.",
    source="vllm-ascend's binding and caller.",
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: Sequence[int],
    row_idx_type: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if chip_name() == "A5" and (quant_mode > _DYNAMIC or x.dtype in FP8):
        not_emulated(f"quant_mode={quant_mode} on {x.dtype}")
    one_of("quant_mode", quant_mode, (_UNQUANTISED, _STATIC, _DYNAMIC))
    one_of("drop_pad_mode", drop_pad_mode, (0, 1))
    one_of("row_idx_type", row_idx_type, (0,) if drop_pad_mode else (0, 1))
    one_of("expert_tokens_num_type", expert_tokens_num_type, (0, 1, 2))
    checks.check_between("expert_num", expert_num, 1, 10240)
    first, last = active_expert_range or (0, expert_num)
    if not 0 <= first < last <= expert_num or (drop_pad_mode and last - first != expert_num):
        expected = f"{'all' if drop_pad_mode else 'a part'} of [0, {expert_num}]"
        checks.refuse("active_expert_range", expected, [first, last])
    tokens, width = expect("x", x, ("T", "H"), (*FLOATS, torch.int8)).shape
    choices = expect("expert_idx", expert_idx, (tokens, "K"), INT32).shape[1]
    active = last - first
    if quant_mode == _UNQUANTISED:
        expect_optional("scale", scale, (tokens,), FLOAT32)
    elif quant_mode == _STATIC:
        expect("scale", scale, (1,), FLOAT32)
        expect("offset", offset, (1,), FLOAT32)
    elif scale is not None and tokens:
        one_of("scale's rows", len(expect("scale", scale, ("E", width), FLOAT32)), (1, active))

    # Pairs of a token and a choice that no active expert takes sort last, as expert `active`.
    experts = expert_idx.flatten().long() - first
    experts = experts.where(experts >= 0, checks.INT32_MAX)
    order, experts = experts.argsort(stable=True), experts.clamp(max=active)
    counts = experts.new_zeros(active + 1).index_add(0, experts, torch.ones_like(experts))
    places, taken = order.argsort(), experts < active
    if drop_pad_mode:
        checks.check_between("expert_capacity", expert_capacity, 1, tokens)
        turn = places - (counts.cumsum(0) - counts)[experts]
        taken &= turn < expert_capacity
        places, size = experts * expert_capacity + turn, active * expert_capacity
        pairs = torch.arange(len(order), device=x.device)
        source = order.new_full((size + 1,), -1).scatter(0, places.where(taken, size), pairs)[:-1]
        written = source >= 0
    else:
        source = order[:active_num] if active_num > 0 else order
        written = taken[source]

    rows, scales = x[source // choices], unwritten(x, source.shape, torch.float32)
    if quant_mode == _DYNAMIC:
        if scale is not None and tokens:
            rows = rows * scale[experts[source].clamp(max=len(scale) - 1)]
        rows, scales = quantised_rows(rows.float())
    elif scale is not None and offset is not None and quant_mode == _STATIC:
        rows = saturated(rows * scale + offset)
    elif scale is not None:
        scales = scale[source // choices]
    if drop_pad_mode:
        rows = rows.masked_fill(~written[:, None], 0).view(active, expert_capacity, width)
        scales = scales.masked_fill(~written & ~scales.isnan(), 0)
    else:
        rows, scales = only_rows(written, rows), only_rows(written, scales)
    mapping = order if row_idx_type else places.where(taken, -1)
    totals = _totals(counts[:-1], expert_tokens_num_type, first, expert_num)
    if not expert_tokens_num_flag:
        totals = unwritten(x, totals.shape, torch.int64)
    return rows, mapping.int(), totals, scales


def _totals(counts: Tensor, kind: int, first: int, experts: int) -> Tensor:
    if kind != groups.PAIRS:
        return counts.cumsum(0) if kind == groups.ENDS else counts.clone()
    used_first = (counts == 0).int().argsort(stable=True)
    pairs = torch.stack([used_first + first, counts[used_first]], 1)
    return pad(pairs * (pairs[:, 1:] > 0), (0, 0, 0, experts - len(counts)))


@operator(
    """npu::npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2,
    Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row,
    int? drop_pad_mode=0, int? k=1) -> Tensor""",
    modes="All four modes, with skip connections and a bias for each expert.",
    source="op-plugin's page.",
)
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
) -> Tensor:
    mode, rows, places = drop_pad_mode or 0, expanded_permuted_rows, expanded_src_to_dst_row
    one_of("drop_pad_mode", mode, (0, 1, 2, 3))
    expect("expanded_permuted_rows", rows, ("E", "C", "H") if mode % 2 else ("M", "H"), FLOATS)
    rows, width = rows.flatten(0, -2), rows.shape[-1]
    expect("expanded_src_to_dst_row", places, ("T * K",), INT32)
    expect_optional("scales", scales, ("T", "K"), FLOATS)
    tokens, choices = (len(places), 1) if scales is None else scales.shape
    expect("expanded_src_to_dst_row", places, (tokens * choices,), INT32)
    expect_entries("expanded_src_to_dst_row", places, -1, len(rows) - 1)
    expect_optional("bias", bias, ("E", width), (rows.dtype,))

    places = places.view(tokens, choices) if mode >= 2 else places.view(choices, tokens).T
    terms = rows[places].float().masked_fill(places[..., None] < 0, 0)
    if bias is not None:
        experts = expect("export_for_source_row", export_for_source_row, places.shape, INT32)
        expect_entries("export_for_source_row", experts, 0, len(bias) - 1)
        terms = terms + bias[experts]
    total = (terms if scales is None else terms * scales[..., None]).sum(1)
    for name, skip in (("skip1", skip1), ("skip2", skip2)):
        if skip is not None:
            total = total + expect(name, skip, (tokens, width), (rows.dtype,))
    return total.to(rows.dtype).contiguous()
