"""Samples for the indexers, sparse attention and the plain cache writers."""

from collections.abc import Iterator

import torch

from npu_ops.compat.device.operators.samples.drawing import Arguments, Draw, Sample, int32, samples

_PAGES, _PAGE = 4, 128


def _batch(draw: Draw, side: str) -> Arguments:
    """Two requests, with 1 and 3 queries."""
    return {
        "actual_seq_lengths_query": int32(1, 4),
        f"actual_seq_lengths_{side}": int32(200, 140),
        "block_table": draw.distinct(_PAGES, _PAGES).view(2, 2),
        "layout_query": "TND",
        f"layout_{side}": "PA_BSND",
    }


@samples(
    "npu::npu_lightning_indexer",
    "_C_ascend::npu_lightning_indexer",
    "custom_pypto::npu_lightning_indexer_pto",
)
def _indexer(draw: Draw, name: str) -> Iterator[Sample]:
    given = _batch(draw, "key")
    given |= {"key": draw.bf16(_PAGES, _PAGE, 1, 128), "sparse_count": 64}
    given |= {"query": draw.bf16(4, 64, 128), "weights": draw.bf16(4, 64)}
    if name.endswith("pto"):
        given |= {each: given[each].unflatten(0, (2, 2)) for each in ("query", "weights")}
        given |= {"layout_query": "BSND", "actual_seq_lengths_query": None, "sparse_count": 2048}
    yield Sample("paged", given)


@samples("npu::npu_quant_lightning_indexer", "_C_ascend::npu_lightning_indexer_quant")
def _quantised_indexer(draw: Draw, name: str) -> Iterator[Sample]:
    given = _batch(draw, "key") | {"query_quant_mode": 0, "key_quant_mode": 0, "sparse_count": 64}
    given |= {"query": draw.codes(4, 64, 128), "key": draw.codes(_PAGES, _PAGE, 1, 128)}
    given["weights"] = draw.normal(4, 64).half()
    given["query_dequant_scale"] = draw.scales(4, 64, near=0.02).half()
    given["key_dequant_scale"] = draw.scales(_PAGES, _PAGE, 1, near=0.02).half()
    yield Sample("paged int8", given)


@samples(
    "npu::npu_sparse_flash_attention",
    "npu::npu_kv_quant_sparse_flash_attention",
    "_C_ascend::npu_sparse_flash_attention",
    "_C_ascend::npu_kv_quant_sparse_flash_attention",
)
def _attention(draw: Draw, name: str) -> Iterator[Sample]:
    given = _batch(draw, "kv") | {"scale_value": 0.04, "attention_mode": 2}
    given["sparse_indices"] = draw.distinct(130, 4, 1, 64)
    rope = draw.bf16(_PAGES, _PAGE, 1, 64)
    if "quant" in name:
        parts = draw.codes(_PAGES, _PAGE, 1, 512), rope, draw.scales(_PAGES, _PAGE, 1, 4, near=0.02)
        key = torch.cat([each.view(torch.int8) for each in parts], -1)
        given |= {"query": draw.bf16(4, 16, 576), "key_quant_mode": 2, "value_quant_mode": 2}
    else:
        key = draw.bf16(_PAGES, _PAGE, 1, 512)
        given |= {"query": draw.bf16(4, 16, 512), "query_rope": draw.bf16(4, 16, 64)}
        given["key_rope"] = rope
    given |= {"key": key, "value": key}
    yield Sample("paged", given)
    if name.startswith("_C_ascend"):
        yield Sample("with statistics", given | {"return_softmax_lse": True})


@samples("npu::npu_attention_update")
def _merge(draw: Draw, name: str) -> Iterator[Sample]:
    parts = {"lse": [*draw.normal(3, 6)], "local_out": [*draw.normal(3, 6, 64)]}
    yield Sample("three parts", parts | {"update_type": 1})


@samples("npu::npu_scatter_nd_update_", "npu::npu_scatter_nd_update")
def _scatter(draw: Draw, name: str) -> Iterator[Sample]:
    given = {"input": draw.bf16(32, 128), "indices": draw.distinct(32, 5)[:, None]}
    yield Sample("rows", given | {"updates": draw.bf16(5, 128)})


@samples("npu::npu_scatter_pa_kv_cache", "npu::npu_scatter_pa_kv_cache_functional")
def _paged_scatter(draw: Draw, name: str) -> Iterator[Sample]:
    rows = {"key": draw.bf16(5, 2, 64), "value": draw.bf16(5, 2, 64)}
    rows["slot_mapping"] = draw.distinct(48, 5)
    for mode, shape in (("Norm", (3, 16, 2, 64)), ("PA_NZ", (3, 8, 16, 16))):
        caches = {"key_cache": draw.bf16(*shape), "value_cache": draw.bf16(*shape)}
        yield Sample(mode, rows | caches | {"cache_mode": mode})


@samples("_C_ascend::store_kv_block_metadata", "_C_ascend::store_kv_block")
def _store(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {"block_size": 16, "group_len": int32(2, 2, 1, 0, 0, 0)}
    given["group_key_idx"] = int32(0, 2, 5, 0, 0, 0)
    given["group_key_cache_idx"] = int32(14, 16, 40, 0, 0, 0)
    if name.endswith("metadata"):
        given |= {each: torch.full_like(x, 7) for each, x in given.items() if "group" in each}
        given["slot_mapping_npu"] = int32(14, 15, 16, 17, -1, 40)
    else:
        given |= {"key_in": draw.bf16(6, 1, 128), "key_cache_in": draw.bf16(3, 16, 1, 128)}
    yield Sample("three runs", given)


@samples("custom::npu_gather_selection_kv_cache")
def _gather(draw: Draw, name: str) -> Iterator[Sample]:
    given: Arguments = {
        "selection_k_rope": draw.bf16(4, _PAGE, 64),
        "selection_kv_cache": draw.bf16(4, _PAGE, 512),
        "selection_kv_block_table": draw.distinct(4, 4)[:, None],
        "selection_kv_block_status": torch.full((2, 2, 1, 17), -1, dtype=torch.int32),
        "selection_topk_indices": draw.distinct(180, 2, 2, 1, 16).sort().values,
        "full_k_rope": draw.bf16(_PAGES, _PAGE, 64),
        "full_kv_cache": draw.bf16(_PAGES, _PAGE, 512),
        "full_kv_block_table": draw.distinct(_PAGES, _PAGES).view(2, 2),
        "full_kv_actual_seq": int32(200, 140),
        "full_q_actual_seq": int32(2, 2),
    }
    yield Sample("an empty cache", given | {"selection_topk_block_size": 1})
