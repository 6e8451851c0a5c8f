"""Other projects' builds of the indexer and sparse attention, and the merge of partial results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import npu_ops
from npu_ops._core import checks
from npu_ops._core.constraints import Sizes
from npu_ops.compat import torch_npu
from npu_ops.compat.device.operators import groups
from npu_ops.compat.device.operators.arguments import FLOAT32, FLOATS, expect, is_real, one_of
from npu_ops.compat.device.operators.arithmetic import unwritten
from npu_ops.compat.device.operators.declaration import A2_A3, operator
from npu_ops.compat.torch_npu import _chip

_SOURCE = "vllm-ascend's binding and callers."
_STATISTICS = "It also gives the softmax's maximum and sum from a paged cache."

operator(
    """_C_ascend::npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,
    Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", int sparse_count=2048,
    int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807,
    bool return_value=False) -> (Tensor sparse_indices, Tensor sparse_values)""",
    chips=A2_A3,
    modes="It is vllm-ascend's build of `npu::npu_lightning_indexer`.",
    source=_SOURCE,
)(torch_npu.npu_lightning_indexer)


@operator(
    """_C_ascend::npu_lightning_indexer_quant(Tensor query, Tensor key, Tensor weights,
    Tensor query_dequant_scale, Tensor key_dequant_scale, *, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, int query_quant_mode=0,
    int key_quant_mode=0, str layout_query='BSND', str layout_key='BSND', int sparse_count=2048,
    int sparse_mode=3) -> Tensor""",
    chips=A2_A3,
    modes="It is vllm-ascend's build of `npu_quant_lightning_indexer`.",
    source=_SOURCE,
)
def lightning_indexer_quant(**given: Any) -> Tensor:
    # Unlike CANN's builds, it copies strided keys, and takes fewer than 64 heads on CANN 9.0 too.
    given |= {name: given[name].contiguous() for name in ("key", "key_dequant_scale")}
    checks.check_least_rank("query", given["query"], 3, "[..., N, D]")
    if _chip.current is not None and _chip.current.cann == "9.0":
        more = max(0, 64 - given["query"].shape[-2])
        given |= {name: pad(given[name], (0, more)) for name in ("weights", "query_dequant_scale")}
        given["query"] = pad(given["query"], (0, 0, 0, more))
    return torch_npu.npu_quant_lightning_indexer(**given)


@operator(
    """custom_pypto::npu_lightning_indexer_pto(Tensor query, Tensor key, Tensor weights, *,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,
    Tensor? block_table=None, str layout_query='BSND', str layout_key='PA_BSND',
    int sparse_count=2048, int sparse_mode=3) -> Tensor""",
    chips=("A3",),
    modes="It is `npu_lightning_indexer` for BSND queries and paged keys, with one result.",
    source="cann-recipes-infer's binding and caller.",
)
def npu_lightning_indexer_pto(**given: Any) -> Tensor:
    one_of("layout_query", given["layout_query"], ("BSND",))
    one_of("layout_key", given["layout_key"], ("PA_BSND",))
    return torch_npu.npu_lightning_indexer(**given)[0]


@operator(
    """_C_ascend::npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value,
    Tensor sparse_indices, float scale_value, *, Tensor? block_table=None,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None,
    Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1,
    str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3,
    int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int attention_mode=2,
    bool return_softmax_lse=False) -> (Tensor attention_out, Tensor softmax_max, Tensor softmax_sum)
    """,
    chips=A2_A3,
    modes=f"It is vllm-ascend's build of `npu::npu_sparse_flash_attention`. {_STATISTICS}",
    source=_SOURCE,
)
def sparse_flash_attention(return_softmax_lse: bool, **given: Any) -> tuple[Tensor, ...]:
    out, *empty = torch_npu.npu_sparse_flash_attention(**given)
    if not return_softmax_lse:
        return out, *empty
    if not is_real(out):
        return out, *_fake_statistics(out)
    key, key_rope = _unpaged(given, given["key"], given["key_rope"])
    return out, *_statistics(given, given["query"], given["query_rope"], key, key_rope)


@operator(
    """_C_ascend::npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value,
    Tensor sparse_indices, float scale_value, *, int key_quant_mode=1, int value_quant_mode=1,
    Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, Tensor? block_table=None,
    Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None,
    int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3,
    int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, int attention_mode=2,
    int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64,
    bool return_softmax_lse=False) -> (Tensor attention_out, Tensor softmax_max, Tensor softmax_sum)
    """,
    chips=A2_A3,
    modes=f"It is vllm-ascend's build of `npu::npu_kv_quant_sparse_flash_attention`. {_STATISTICS}",
    source=_SOURCE,
)
def kv_quant_sparse_flash_attention(return_softmax_lse: bool, **given: Any) -> tuple[Tensor, ...]:
    out = torch_npu.npu_kv_quant_sparse_flash_attention(**given)
    if not return_softmax_lse:
        return out, *(out.new_empty(0, dtype=torch.float32) for _ in range(2))
    if not is_real(out):
        return out, *_fake_statistics(out)
    [rows] = _unpaged(given, given["key"])
    views: Any = npu_ops.packed_views(
        rows.reshape(1, -1, 1, 656), "ascend_mla", rope_dtype=out.dtype
    )
    codes, scales, rope = (each.view(*rows.shape[:-1], -1) for each in views)
    key = (codes.view(rows.dtype).unflatten(-1, (4, -1)) * scales[..., None]).flatten(-2)
    query, query_rope = (each.contiguous() for each in given["query"].split([512, 64], -1))
    return out, *_statistics(given, query, query_rope, key.to(out.dtype), rope.contiguous())


def _unpaged(given: dict[str, Any], *caches: Tensor) -> list[Tensor]:
    """Each request's keys in the query's layout: torch_npu gives statistics only from those."""
    if (table := given["block_table"]) is None:
        return list(caches)
    lengths, page = given["actual_seq_lengths_kv"], caches[0].shape[1]
    position = torch.arange(max(1, int(lengths.max())))
    held = position < lengths[:, None]
    if given["layout_query"] == "TND":
        held[-1, 0] |= not held.any()  # the keys may not be empty
    where = table[:, position // page] * held, (position % page).expand_as(held)
    return [x[where][held] if given["layout_query"] == "TND" else x[where] for x in caches]


def _statistics(
    given: dict[str, Any], query: Tensor, query_rope: Tensor, key: Tensor, key_rope: Tensor
) -> tuple[Tensor, Tensor]:
    layout, lengths = given["layout_query"], given["actual_seq_lengths_kv"]
    if given["block_table"] is not None and layout == "TND":
        lengths = lengths.cumsum(0, dtype=torch.int32)
    same = "actual_seq_lengths_query", "sparse_block_size", "sparse_mode", "attention_mode"
    options = {name: given[name] for name in (*same, "sparse_indices", "scale_value")}
    options |= {"layout_query": layout, "layout_kv": layout, "actual_seq_lengths_kv": lengths}
    return torch_npu.npu_sparse_flash_attention(
        query,
        key,
        key,
        query_rope=query_rope,
        key_rope=key_rope,
        return_softmax_lse=True,
        **options,
    )[1:]


def _fake_statistics(out: Tensor) -> list[Tensor]:
    shape = *out.shape[:-3], 1, *out.shape[-3:-1]
    return [out.new_empty(shape, dtype=torch.float32) for _ in range(2)]


@operator(
    """npu::npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type)
    -> (Tensor, Tensor)""",
    modes="It merges up to 16 partial results by their log-sum-exps.",
    source="op-plugin's page.",
)
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    one_of("update_type", update_type, (0, 1))
    checks.check_size("local_out", len(local_out), 1, 16, "tensors")
    first = expect("local_out[0]", local_out[0], ("rows", "D"), FLOATS)
    one_of("local_out's channels", first.shape[1], Sizes(512, step=8))
    groups.expect_each("local_out", local_out, len(local_out), first.shape, (first.dtype,))
    parts = torch.stack(
        list(groups.expect_each("lse", lse, len(local_out), first.shape[:1], FLOAT32))
    )
    out = (torch.stack(list(local_out)) * parts.softmax(0)[..., None]).sum(0).to(first.dtype)
    return out, parts.logsumexp(0) if update_type else unwritten(out, (len(out),), torch.float32)
