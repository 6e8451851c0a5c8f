"""Samples for the operators that DeepSeek-V4 adds."""

from collections.abc import Iterator

import torch

import npu_ops
from npu_ops.backends.ascend import v4
from npu_ops.compat.device.operators.declaration import OPERATORS
from npu_ops.compat.device.operators.samples.drawing import (
    Arguments,
    Draw,
    Plan,
    Sample,
    int32,
    samples,
)

_PAGE, _E4M3 = 128, torch.float8_e4m3fn


def _both(name: str) -> tuple[str, ...]:
    return tuple(f"{each}::{v4.name_in(each, name)}" for each in (v4.VLLM, v4.RECIPES))


def _paired_angles(draw: Draw, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = draw.normal(*shape, 32).repeat_interleave(2, -1) * 3
    return angles.cos(), angles.sin()


def _planned(label: str, name: str, given: Arguments, planning: Arguments) -> Sample:
    plan = Plan(f"{name}_metadata", planning)
    metadata = OPERATORS[plan.operator].function(**planning)
    return Sample(label, given | {"metadata": metadata}, plan=plan)


@samples("_C_ascend::npu_hc_pre_v2", *_both("npu_hc_pre"))
def _streams_in(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"x": draw.bf16(5, 4, 4096), "hc_fn": draw.normal(24, 4 * 4096) / 128}
    given |= {"hc_scale": draw.scales(3), "hc_base": draw.normal(24), "hc_mult": 4}
    yield Sample("tokens", given | {"hc_sinkhorn_iters": 20, "norm_eps": 0.5, "hc_eps": 1e-2})


@samples(*_both("npu_hc_post"))
def _streams_out(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x": draw.bf16(1, 5, 4096), "residual": draw.bf16(1, 5, 4, 4096)}
    yield Sample("a batch", given | {"post": draw.scales(1, 5, 4), "comb": draw.normal(1, 5, 4, 4)})


@samples("_C_ascend::moe_gating_top_k_hash", "custom::npu_moe_gating_top_k")
def _hashed_router(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x": draw.normal(5, 256), "k": 6, "norm_type": 2, "routed_scaling_factor": 1.5}
    table = {"input_ids": draw.integers(0, 40, 5).long(), "tid2eid": draw.distinct(256, 40, 6)}
    yield Sample("by id", given | table)
    yield Sample("by score", given | {"bias": draw.normal(256), "out_flag": True})


@samples(*_both("npu_rms_norm_dynamic_quant"))
def _norm_and_quantise(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x": draw.bf16(5, 1024), "gamma": draw.bf16(1024), "epsilon": 0.5}
    yield Sample("plain", given)
    yield Sample("smoothed", given | {"smooth_scale": draw.bf16(1024), "beta": draw.bf16(1024)})


@samples(*_both("inplace_partial_rotary_mul"))
def _partial_rotary(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = _paired_angles(draw, 5, 1, 1)
    given = {"x": draw.bf16(5, 1, 4, 512), "r1": cos, "r2": sin, "rotary_mode": "interleave"}
    yield Sample("the last 64", given | {"partial_slice": [448, 512]})


@samples("_C_ascend::npu_scatter_nd_update_v2", "custom::scatter_nd_update_asc")
def _scatter(draw: Draw, name: str) -> Iterator[Sample]:
    slots, update = int32(40, -1, 15, 16), draw.bf16(4, 512)
    if name.endswith("asc"):
        var, indices = draw.bf16(48, 512), slots[:, None]
    else:
        var, indices = draw.bf16(3, 16, 1, 512), torch.stack([slots // 16, slots % 16], 1)
    yield Sample("with padding", {"var": var, "indices": indices, "update": update})


@samples(*_both(v4.COMPRESSOR))
def _compressor(draw: Draw, name: str) -> Iterator[Sample]:
    """Two requests, of which the first has seen 126 tokens. Its first state page is not kept."""
    for label, width, ratio, series in (
        ("entries", 512, 4, 2),
        ("index keys, padded", 128, 4, 2),
        ("heavy entries", 512, 128, 1),
    ):
        padded, channels = "padded" in label, series * width
        cos, sin = _paired_angles(draw, *((2, 3) if padded else (16 // ratio + 2,)))
        given: Arguments = {"x": draw.bf16(*((2, 9) if padded else (16,)), 1024)}
        given["wkv"], given["wgate"] = draw.bf16(2, channels, 1024, scale=1 / 32).clone()
        given |= {"state_cache": draw.normal(5, 64, 2 * channels), "rope_sin": sin, "rope_cos": cos}
        given |= {"ape": draw.normal(ratio, channels), "norm_weight": draw.bf16(width)}
        given["state_block_table"] = int32(3 * (ratio == 128), 1, 4, 2, 0, 0).view(2, 3)
        given["cu_seqlens"] = None if padded else int32(0, 7, 16)
        given |= {"seqused": int32(7, 9) if padded else None, "start_pos": int32(126, 0)}
        given |= {"rope_head_dim": 64, "cmp_ratio": ratio, "coff": series, "norm_eps": 0.1}
        given |= {"rotary_mode": 2, "cache_mode": 1}
        in_float32 = {"norm_weight": given["norm_weight"].float()}
        if name.startswith(v4.VLLM):
            yield Sample(label, given, chips=("A2", "A3"))
            yield Sample(f"{label}, on A5", given | in_float32, chips=("A5",))
        else:
            yield Sample(label, given | in_float32)


@samples("_C_ascend::compressor_metadata", "_C_ascend::compressor_metadata_out")
def _entries(draw: Draw, name: str) -> Iterator[Sample]:
    cos, sin = _paired_angles(draw, 200)
    given: Arguments = {"rope_cos": cos, "rope_sin": sin, "cu_seqlens": int32(0, 7, 16, 20)}
    given |= {"start_pos": int32(126, 0, 0), "kv_block_table": draw.distinct(9, 9).view(3, 3)}
    given |= {"kv_block_size": 16, "compress_ratio": 4, "num_reqs_actual": 2}
    for label, format, slot in (("flat", 1, ()), ("page and row", 2, (2,))):
        rows: Arguments = {"num_compressed_tokens": 6}
        if name.endswith("out"):
            rows = {each: draw.normal(6, 1, 1, 64) for each in ("compress_cos", "compress_sin")}
            rows["slot_mapping"] = draw.integers(0, 9, 6, *slot)
        yield Sample(label, given | rows | {"slot_mapping_format": format})


def _indexer_planning() -> tuple[Arguments, Arguments]:
    """Return what the indexer and its twin both take, and all that the twin does."""
    shared: Arguments = {"actual_seq_lengths_query": int32(1, 4), "layout_query": "TND"}
    shared |= {"actual_seq_lengths_key": int32(803, 141), "layout_key": "PA_BSND", "cmp_ratio": 4}
    shared |= {"query_quant_mode": 0, "key_quant_mode": 0, "sparse_count": 64}
    sizes = {"num_heads_q": 64, "num_heads_k": 1, "head_dim": 128, "batch_size": 2}
    return shared, shared | sizes | {"max_seqlen_q": 3, "max_seqlen_k": 803}


@samples(*_both(v4.INDEXER))
def _indexer(draw: Draw, name: str) -> Iterator[Sample]:
    shared, planning = _indexer_planning()
    for label, codes, factors, chips in (
        ("int8", torch.int8, torch.float16, ("A2", "A3")),
        ("fp8", _E4M3, torch.float32, ("A5",)),
    ):
        given = {"query": draw.codes(4, 64, 128), "key": draw.codes(4, _PAGE, 1, 128)}
        given = {each: x.to(codes) for each, x in given.items()}
        given["weights"] = draw.normal(4, 64).to(factors)
        given["query_dequant_scale"] = draw.scales(4, 64, near=0.02).to(factors)
        given["key_dequant_scale"] = draw.scales(4, _PAGE, 1, near=0.02).to(factors)
        given["block_table"] = draw.distinct(4, 4).view(2, 2)
        yield _planned(label, name, shared | given, planning)._replace(chips=chips)


def _attention_planning(name: str, ratio: int) -> tuple[Arguments, Arguments]:
    shared: Arguments = {"cu_seqlens_q": int32(0, 1, 4), "seqused_kv": int32(2300, 9)}
    shared |= {"layout_q": "TND", "cmp_ratio": ratio, "ori_win_left": 127}
    if "quant" in name:
        shared |= {"kv_quant_mode": 1, "tile_size": 64, "rope_head_dim": 64}
    sizes = {"num_heads_q": 64, "num_heads_kv": 1, "head_dim": 512, "batch_size": 2}
    sizes |= {"max_seqlen_q": 3, "max_seqlen_kv": 2300, "cmp_topk": 512 * (ratio == 4)}
    return shared, shared | sizes | {"has_cmp_kv": ratio > 1}


def _rows(draw: Draw, name: str, pages: int) -> torch.Tensor:
    if "quant" not in name:
        return draw.bf16(pages, _PAGE, 1, 512)
    cache = torch.zeros(pages, _PAGE, 1, 640, dtype=torch.uint8)
    views, rows = npu_ops.packed_views(cache, "ascend_v4"), draw.bf16(pages * _PAGE, 1, 512)
    npu_ops.write_packed_cache(views, torch.arange(len(rows)), rows, backend="reference")
    return cache.view(_E4M3)


@samples(*_both(v4.ATTENTION), *_both(v4.QUANTISED_ATTENTION))
def _attention(draw: Draw, name: str) -> Iterator[Sample]:
    """One query after 2300 tokens, and three that have one or two entries."""
    window_table = torch.zeros(2, 18, dtype=torch.int32)
    window_table[0, 16:], window_table[1, 0] = int32(3, 1), 2
    indices = torch.full((4, 1, 512), -1, dtype=torch.int32)
    indices[0], indices[1:, 0, :2] = draw.distinct(575, 512), int32(0, -1, 1, 0, 0, 1).view(3, 2)
    for label, ratio in (("chosen entries", 4), ("every entry", 128), ("the window alone", 1)):
        given, planning = _attention_planning(name, ratio)
        given |= {"q": draw.bf16(4, 64, 512), "sinks": draw.normal(64) + 4, "softmax_scale": 0.06}
        given |= {"ori_kv": _rows(draw, name, 4), "ori_block_table": window_table}
        if ratio > 1:
            given["cmp_kv"] = _rows(draw, name, 6)
            given["cmp_block_table"] = int32(4, 0, 5, 2, 1, 3, 0, 0, 0, 0).view(2, 5)
        if ratio == 4:
            given["cmp_sparse_indices"] = indices
        yield _planned(label, name, given, planning)


@samples(
    *(
        f"{name}_metadata"
        for planned in (v4.INDEXER, v4.ATTENTION, v4.QUANTISED_ATTENTION)
        for name in _both(planned)
    )
)
def _plans(draw: Draw, name: str) -> Iterator[Sample]:
    _, planning = _indexer_planning() if "indexer" in name else _attention_planning(name, 4)
    yield Sample("two requests", planning)


@samples(*_both("kv_compress_epilog"))
def _packed_writer(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"kv_compress_cache": draw.normal(8, 640).to(_E4M3), "x": draw.bf16(3, 512)}
    given |= {"slot_mapping": int32(5, -1, 0), "quant_group_size": 64, "quant_mode": 2}
    given["round_scale_flag"] = True
    yield Sample("with padding", given | ({"layout": 1} if name.startswith(v4.VLLM) else {}))


@samples("_C_ascend::indexer_compress_epilog_v2", "custom::indexer_compress_epilog")
def _key_writer(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"x": draw.bf16(3, 128), "slot_mapping": int32(21, -1, 0)}
    if name.endswith("v2"):
        given["indexer_compress_cache"] = torch.zeros(2, 16, 1, 132, dtype=torch.uint8)
    else:
        given["indexer_compress_cache"] = torch.zeros(32, 128).to(_E4M3)
        given["indexer_compress_scale"] = torch.zeros(32, 1)
    yield Sample("with padding", given)
