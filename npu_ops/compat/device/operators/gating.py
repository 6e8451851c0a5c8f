"""The router that chooses each token's experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    FLOATS,
    chip_name,
    expect,
    expect_entries,
    expect_optional,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import unwritten
from npu_ops.compat.device.operators.declaration import A2_A3, A3_A5, operator

_SOFTMAX, _SIGMOID, _ROOT_OF_SOFTPLUS = 0, 1, 2
_SCORES: dict[int, Callable[[Tensor], Tensor]] = {
    _SOFTMAX: lambda x: x.softmax(-1),
    _SIGMOID: torch.sigmoid,
    _ROOT_OF_SOFTPLUS: lambda x: torch.nn.functional.softplus(x).sqrt(),
}
_HASHED = """(Tensor x, int k, {} Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None,
int k_group=1, int group_count=1, float routed_scaling_factor=1.0, float eps=1e-20,
int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False)
-> (Tensor y, Tensor expert_idx, Tensor out)"""


@operator(
    """npu::npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None,
    Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0,
    int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20)
    -> (Tensor, Tensor, Tensor)""",
    modes="""Softmax and sigmoid scores, with groups ranked by their best expert or their best two.
    The lower expert wins a tie.""",
    missing="A5's other scores.",
    source="op-plugin's page.",
)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    renorms: tuple[int, ...] = (0,),
) -> tuple[Tensor, Tensor, Tensor]:
    if norm_type == _ROOT_OF_SOFTPLUS and chip_name() == "A5":
        not_emulated("norm_type=2")
    one_of("norm_type", norm_type, (_SOFTMAX, _SIGMOID))
    # SGLang and vllm-ascend pass 1 with sigmoid scores, which are normalised in any case.
    one_of("renorm", renorm, (0, 1) if norm_type == _SIGMOID else renorms)
    scores, chosen = _choose(x, k, bias, k_group, group_count, group_select_mode, norm_type)
    eps_of_sum = eps if norm_type == _SIGMOID or renorm else None
    return _results(x, scores, chosen, eps_of_sum, routed_scaling_factor, out_flag)


def _choose(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
) -> tuple[Tensor, Tensor]:
    """Return every expert's score, and the best experts of the best groups."""
    one_of("group_select_mode", group_select_mode, (0, 1))
    experts = expect("x", x, ("T", "E"), FLOATS).shape[1]
    checks.check_size("x", experts, 1, 2048, "experts")
    expect_optional("bias", bias, (experts,), (x.dtype,))
    if group_count < 1 or experts % group_count:
        checks.refuse("group_count", f"a divisor of the {experts} experts", group_count)
    size, ranked = experts // group_count, 1 + group_select_mode
    checks.check_size("group_count", size, ranked, 2048, "experts in a group")
    checks.check_between("k_group", k_group, 1, group_count)
    checks.check_between("k", k, 1, k_group * size)

    scores = _SCORES[norm_type](x.float())
    biased = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    kept = _best(biased.topk(ranked).values.sum(-1), k_group)
    dropped = x.new_ones(biased.shape[:2], dtype=torch.bool).scatter(1, kept, False)
    return scores, _best(biased.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)


def _results(
    x: Tensor, scores: Tensor, chosen: Tensor, eps: float | None, factor: float, out_flag: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights are divided by their sum if there is an `eps` to add to that."""
    weights = scores.gather(1, chosen)
    if eps is not None:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    every = scores.contiguous() if out_flag else unwritten(x, x.shape, torch.float32)
    return (weights * factor).to(x.dtype), chosen.int().contiguous(), every


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


@operator(
    """_C_ascend::moe_gating_top_k(Tensor x, int k, int k_group, int group_count,
    int group_select_mode, int renorm, int norm_type, bool out_flag, float routed_scaling_factor,
    float eps, Tensor? bias_opt=None) -> (Tensor y, Tensor expert_idx, Tensor out)""",
    chips=A2_A3,
    modes="It is `npu_moe_gating_top_k`, and `renorm=1` makes softmax weights sum to 1 too.",
    source="vllm-ascend's binding, tiling and kernel.",
)
def moe_gating_top_k(bias_opt: Tensor | None, **given: Any) -> tuple[Tensor, Tensor, Tensor]:
    return npu_moe_gating_top_k(bias=bias_opt, renorms=(0, 1), **given)


@operator(
    f"_C_ascend::moe_gating_top_k_hash{_HASHED.format('')}",
    modes="""It is `npu_moe_gating_top_k`, with DeepSeek-V4's additions. `norm_type=2` scores by the
    root of the softplus, and `tid2eid` gives each token's experts by its id.""",
    source="vllm-ascend's binding, tiling, kernel and caller.",
)
@operator(
    f"custom::npu_moe_gating_top_k{_HASHED.format('*,')}",
    chips=A3_A5,
    modes="It is `_C_ascend::moe_gating_top_k_hash`.",
    source="cann-recipes-infer's binding and page.",
)
def moe_gating_top_k_hash(
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    routed_scaling_factor: float,
    eps: float,
    renorm: int,
    out_flag: bool,
    **given: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    x, norm_type = given["x"], given["norm_type"]
    one_of("renorm", renorm, (0,))
    one_of("norm_type", norm_type, _SCORES)
    checks.check_above("eps", eps, 0)
    checks.check_above("routed_scaling_factor", routed_scaling_factor, 0)
    if norm_type == _ROOT_OF_SOFTPLUS:
        one_of("group_count, with norm_type=2", given["group_count"], (1,))
    scores, chosen = _choose(**given)
    if input_ids is not None or tid2eid is not None:
        ids = expect("input_ids", input_ids, (len(x),), checks.INDEX_DTYPES)
        table = expect("tid2eid", tid2eid, ("vocabulary", given["k"]), checks.INDEX_DTYPES)
        expect_entries("input_ids", ids, 0, len(table) - 1)
        chosen = table[ids].long()
        expect_entries("tid2eid[input_ids]", chosen, 0, x.shape[1] - 1)
    eps_of_sum = None if norm_type == _SOFTMAX else eps
    return _results(x, scores, chosen, eps_of_sum, routed_scaling_factor, out_flag)
