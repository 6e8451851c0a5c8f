"""Samples for the operators of a mixture of experts."""

from collections.abc import Iterator

import torch

from npu_ops.compat.device.operators.samples.drawing import (
    Arguments,
    Draw,
    Sample,
    as_bits,
    samples,
)

_COUNTS = (3, 0, 4, 2)  # of nine rows


@samples("npu::npu_moe_gating_top_k", "_C_ascend::moe_gating_top_k")
def _gating(draw: Draw, name: str) -> Iterator[Sample]:
    own = name.startswith("_C_ascend")
    given: Arguments = {"x": draw.normal(6, 256), "k": 8, "k_group": 3, "group_count": 8}
    given |= {"group_select_mode": 1, "renorm": 0, "norm_type": 1, "out_flag": False}
    given |= {"routed_scaling_factor": 2.5, "eps": 1e-20}
    yield Sample("sigmoid", given | {"bias_opt" if own else "bias": draw.normal(256) * 0.2})
    softmax = given | {"norm_type": 0, "group_select_mode": 0, "out_flag": True}
    yield Sample("softmax", softmax)
    if own:
        yield Sample("renormalised", softmax | {"renorm": 1})


@samples("npu::npu_moe_init_routing_v2", "_C_ascend::npu_moe_init_routing_custom")
def _routing(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"x": draw.bf16(6, 64), "expert_idx": draw.distinct(8, 6, 3)}
    given |= {"expert_num": 8, "active_expert_range": [0, 8], "active_num": 18, "quant_mode": -1}
    given |= {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    yield Sample("counts", given | {"scale": draw.scales(6)})
    yield Sample("ends", given | {"expert_tokens_num_type": 0, "row_idx_type": 1})
    yield Sample("dynamic", given | {"quant_mode": 1, "scale": draw.scales(8, 64)})
    static = {"quant_mode": 0, "scale": torch.tensor([30.0]), "offset": torch.tensor([5.0])}
    yield Sample("static", given | static)
    yield Sample("padded", given | {"drop_pad_mode": 1, "expert_capacity": 2})


@samples("npu::npu_moe_finalize_routing")
def _finalise(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"expanded_permuted_rows": draw.bf16(18, 64), "scales": draw.bf16(6, 3)}
    given |= {"skip1": draw.bf16(6, 64), "skip2": draw.bf16(6, 64), "bias": draw.bf16(8, 64)}
    given["expanded_src_to_dst_row"] = draw.distinct(18, 18)
    given["export_for_source_row"] = draw.distinct(8, 6, 3)
    yield Sample("by choice", given)
    plain = dict.fromkeys(("skip1", "skip2", "bias", "export_for_source_row"))
    yield Sample("by token", given | plain | {"drop_pad_mode": 2})
    padded = {"expanded_permuted_rows": draw.bf16(8, 2, 64), "drop_pad_mode": 3}
    places = (draw.distinct(18, 18) - 2).clamp(min=-1)
    yield Sample("padded", given | plain | padded | {"expanded_src_to_dst_row": places})


@samples("npu::npu_moe_token_permute")
def _permute(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"tokens": draw.bf16(6, 64), "indices": draw.distinct(8, 6, 3)}
    yield Sample("three choices", given)
    yield Sample("cut short", given | {"indices": draw.integers(0, 3, 6), "num_out_tokens": 4})


@samples("npu::npu_moe_token_unpermute")
def _unpermute(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"permuted_tokens": draw.bf16(18, 64), "sorted_indices": draw.distinct(18, 18)}
    yield Sample("weighted", given | {"probs": draw.bf16(6, 3)})
    yield Sample("reordered", given)


@samples("npu::npu_moe_re_routing")
def _reroute(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"tokens": draw.codes(12, 64), "per_token_scales": draw.scales(12)}
    counts = torch.tensor([[1, 3, 2], [2, 1, 3]])
    yield Sample("int8", given | {"expert_token_num_per_rank": counts})


@samples("npu::npu_grouped_matmul", "npu::npu_grouped_matmul.List")
def _grouped(draw: Draw, name: str) -> Iterator[Sample]:
    counts = torch.tensor(_COUNTS)
    floats: Arguments = {"x": [draw.bf16(9, 64)], "weight": [draw.bf16(4, 64, 32)]}
    if name.endswith("List"):
        listed = {"weight": [*floats["weight"][0][:3]], "group_list": [3, 7, 9], "split_item": 3}
        yield Sample("ends", floats | listed | {"group_type": 0})
        return
    given: Arguments = {"split_item": 2, "group_type": 0, "group_list": counts.cumsum(0)}
    yield Sample("bfloat16", given | floats | {"bias": [draw.normal(4, 32) * 5]})
    given |= {"group_list": counts, "group_list_type": 1}
    yield Sample("listed", given | floats | {"weight": [*floats["weight"][0]]})
    given["weight"] = [draw.codes(4, 64, 32)]
    halves = {f"antiquant_{each}": [draw.bf16(4, 32, scale=9)] for each in ("scale", "offset")}
    yield Sample("int8 weights", given | halves | {"x": floats["x"]})
    given["x"], scale = [draw.codes(9, 64)], draw.scales(4, 32, near=1e-3)
    dynamic = {"scale": [scale.bfloat16()], "per_token_scale": [draw.scales(9)]}
    yield Sample("dynamic", given | dynamic | {"output_dtype": torch.bfloat16}, ("weight",))
    yield Sample("int32", given | {"output_dtype": torch.int32}, ("weight",))
    static = {"scale": [as_bits(scale)], "bias": [draw.integers(-9999, 9999, 4, 32)]}
    yield Sample("to int8", given | static)
    apart = {"x": [draw.bf16(2, 3, 64), draw.bf16(1, 5, 16)], "group_type": -1}
    yield Sample("ungrouped", apart | {"weight": [draw.bf16(64, 32), draw.bf16(16, 48)]})


@samples("npu::npu_swiglu")
def _swiglu(draw: Draw, name: str) -> Iterator[Sample]:
    yield Sample("last axis", {"input": draw.bf16(6, 128)})
    yield Sample("first axis", {"input": draw.normal(6, 128), "dim": 0})


@samples("npu::npu_dequant_swiglu_quant", "_C_ascend::npu_dequant_swiglu_quant")
def _swiglu_between_codes(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"x": draw.integers(-3000, 3000, 9, 128), "quant_mode": 1}
    given |= {"weight_scale": draw.scales(128, near=1e-3), "activation_scale": draw.scales(9)}
    yield Sample("defaults", given | {"bias": draw.integers(-900, 900, 128)})
    given |= {"weight_scale": draw.scales(4, 128, near=1e-3), "activate_left": True}
    given["group_index"] = torch.tensor(_COUNTS)
    yield Sample("groups", given | {"quant_scale": draw.scales(4, 64)})
    clamped = {"clamp_limit": 1.5, "glu_alpha": 1.7, "glu_bias": 0.5}
    yield Sample("mode 1", given | clamped | {"swiglu_mode": 1})
    yield Sample("mode 1 with defaults", given | {"swiglu_mode": 1})
    static = {"quant_scale": draw.scales(4, 64, near=0.05), "quant_offset": draw.normal(4, 64) * 9}
    yield Sample("static", given | static | {"quant_mode": 0})


@samples("custom::npu_swiglu_clip_quant")
def _swiglu_and_clip(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x": draw.bf16(9, 128), "group_index": torch.tensor(_COUNTS)}
    yield Sample("groups", given | {"group_alpha": draw.scales(4, near=0.5)})


@samples(
    "npu::npu_grouped_matmul_swiglu_quant_v2",
    "_C_ascend::grouped_matmul_swiglu_quant_v2",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
)
def _grouped_swiglu(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"weight": draw.codes(4, 128, 256)}
    given["weight_scale"] = draw.scales(4, 256, near=3e-5)
    if not name.endswith("nz"):
        given = {each: [*x] if name.endswith("list") else [x] for each, x in given.items()}
    given |= {"x": draw.codes(9, 128), "x_scale": draw.scales(9)}
    given["group_list"] = torch.tensor(_COUNTS).cumsum(0)
    yield Sample("ends", given, ("weight",))
    if name.endswith("v2"):
        counts = {"group_list": torch.tensor(_COUNTS), "group_list_type": 1}
        yield Sample("counts", given | counts, ("weight",))
    if name.startswith("_C_ascend"):
        yield Sample("clamped", given | {"swiglu_limit": 1.5}, ("weight",))
