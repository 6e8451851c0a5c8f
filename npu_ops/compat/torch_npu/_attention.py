"""The stand-in's sparse flash attention, on plain or on quantised keys."""

from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops._core.constraints import unsupported
from npu_ops.backends.ascend.chips import ABSORBED_MLA, ATTENTION, PER_TILE, QUANTISED_ATTENTION
from npu_ops.compat.torch_npu import _chip, _lengths
from npu_ops.compat.torch_npu._lengths import ALL_TOKENS
from npu_ops.formats import quantised as formats
from npu_ops.layout import from_canonical, to_canonical
from npu_ops.ops.batch_inputs import describe_batch

_VENDOR_NAMES = {"indices": "sparse_indices", "scale": "scale_value"} | _lengths.names("kv")
_SHARP = 2.0**30  # the log-sum-exp of logits this much larger is their maximum
# With blocks up to this size, the kernel gathers the keys once, and uses them as the values too.
_LARGEST_GATHERED_BLOCK = 4


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = ALL_TOKENS,
    next_tokens: int = ALL_TOKENS,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (out, softmax_max, softmax_sum); the last two are empty unless asked for."""
    lens = actual_seq_lengths_query, actual_seq_lengths_kv
    inputs = _chip.tensors(query=query, key=key, value=key if value is None else value)
    inputs |= _lengths.batch_keywords(query, *lens, block_table, layout_query, layout_kv, "kv")
    inputs["causal"] = _lengths.is_causal(sparse_mode, pre_tokens, next_tokens)
    inputs |= {"query_rope": query_rope, "key_rope": key_rope, "sinks": sinks}
    with_lse = checks.as_flag("return_softmax_lse", return_softmax_lse)
    if _chip.current is not None:
        given = _chip.tensors(query_rope=query_rope, key_rope=key_rope) | {"key": key}
        for name, tensor in given.items():
            _chip.require(name, tensor.dtype, (query.dtype,))
        if value is not None:
            _chip.require("value", value.dtype, (key.dtype,))
            _chip.require("value's shape", list(value.shape), (list(key.shape),))
        caches = {"key": key, "value": value, "key_rope": key_rope}
        _chip.require_no_gaps(ATTENTION, block_table is not None, **caches)
        if block_table is not None:
            _chip.require("return_softmax_lse, with PA_BSND", with_lse, (False,))
    _enforce_limits(inputs, sparse_block_size, attention_mode, quantised=False)
    if _chip.current is not None and sparse_block_size <= _LARGEST_GATHERED_BLOCK:
        inputs["value"] = key

    with _chip.renaming(_VENDOR_NAMES):
        inputs["indices"] = _positions(inputs, sparse_indices, sparse_block_size)
        out, lse = _attend(inputs, scale_value, _chip.backend())
        if not with_lse:
            return out, lse.new_empty(0), lse.new_empty(0)
        peak = _attend(inputs, scale_value * _SHARP, "reference")[1] / _SHARP
    total = (lse - peak).exp().masked_fill(lse == -torch.inf, 0)
    return out, peak.unsqueeze(-3), total.unsqueeze(-3)


def npu_kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = ALL_TOKENS,
    next_tokens: int = ALL_TOKENS,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = 128,
    rope_head_dim: int = 64,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
) -> Tensor:
    """Attend from a query of 576 channels to 656-byte rows. The values are the keys' codes."""
    _chip.tensors(query=query, key=key, value=value)
    for name, option, only in (
        ("key_quant_mode", key_quant_mode, PER_TILE),
        ("value_quant_mode", value_quant_mode, PER_TILE),
        ("key_dequant_scale", None if key_dequant_scale is None else "a tensor", None),
        ("value_dequant_scale", None if value_dequant_scale is None else "a tensor", None),
        ("quant_scale_repo_mode", quant_scale_repo_mode, 1),
        ("tile_size", tile_size, 128),
        ("rope_head_dim", rope_head_dim, 64),
        ("value_dtype", value_dtype, key_dtype),
        ("value", value.dtype, key.dtype),
        ("value's rows", list(value.shape[:-1]), list(key.shape[:-1])),
        ("query's channels", query.shape[-1] if query.ndim else 0, 576),
    ):
        _chip.enforce(unsupported(name, option, (only,)))
    checks.check_least_rank("key", key, 3, "[..., 1, 656]")
    checks.check_dtype("query", query.dtype, (torch.float16, torch.bfloat16))
    if _chip.current is not None:
        _chip.require("key", key.dtype, _chip.current.attended_codes)
        _chip.require_no_gaps(QUANTISED_ATTENTION, block_table is not None, key=key)
        if _chip.has_cann() and key.dtype == formats.HIFLOAT8:
            entries = checks.as_tensor("sparse_indices", sparse_indices).shape[-1:].numel()
            _chip.require("sparse_indices' last axis, with hifloat8", entries, (2048,))

    lens = actual_seq_lengths_query, actual_seq_lengths_kv
    inputs = _lengths.batch_keywords(query, *lens, block_table, layout_query, layout_kv, "kv")
    inputs["causal"] = _lengths.is_causal(sparse_mode, pre_tokens, next_tokens)
    inputs |= {"query": query[..., :512], "query_rope": query[..., 512:]}
    with _chip.renaming(_VENDOR_NAMES | {"cache": "key"}):
        inputs |= _unpacked(key, key_dtype, query.dtype)
        _enforce_limits(inputs, sparse_block_size, attention_mode, quantised=True)
        inputs["indices"] = _positions(inputs, sparse_indices, sparse_block_size)
        return _attend(inputs, scale_value, _chip.backend())[0]


def _unpacked(rows: Tensor, number: int | None, rope_dtype: torch.dtype) -> dict[str, Any]:
    checks.check_dtype("key", rows.dtype, (torch.int8, torch.float8_e4m3fn, formats.HIFLOAT8))
    paged = rows[None] if rows.ndim == 3 else rows
    views: Any = npu_ops.packed_views(paged, "ascend_mla", rope_dtype=rope_dtype)
    values, scales, rope = (each[0] if rows.ndim == 3 else each for each in views)
    values = _chip.decoded("key_dtype", number, values.view(rows.dtype))
    if rows.dtype == formats.HIFLOAT8:
        values, scales = (values.unflatten(-1, (4, -1)) * scales[..., None]).flatten(-2), None
    return {"key": values, "value": values, "key_scale": scales, "key_rope": rope}


def _enforce_limits(inputs: dict[str, Any], block: int, mode: int, quantised: bool) -> None:
    block = checks.as_size("sparse_block_size", block, 1, 128)
    _chip.enforce(unsupported("attention_mode", mode, (0, ABSORBED_MLA)))
    if (chip := _chip.current) is None:
        return
    query, key, page_size = inputs["query"], inputs["key"], _chip.page_size(inputs)
    widths = query.shape[-1], inputs["query_rope"].shape[-1:].numel()
    sizes = query.shape[-2], key.shape[-2], *widths, page_size
    _chip.require("attention_mode", mode, (ABSORBED_MLA,))
    sinks = inputs.get("sinks")
    _chip.enforce(chip.unsupported_attention(query.dtype, *sizes, sinks is not None, quantised))
    if _chip.has_cann() and sinks is not None:
        _chip.require("sinks", checks.as_tensor("sinks", sinks).dtype, (torch.float32,))
    most = min(16, chip.sparse_block) if quantised else chip.sparse_block
    blocks = [1 << i for i in range(most.bit_length()) if (page_size or 0) % (1 << i) == 0]
    _chip.require("sparse_block_size", block, blocks)


def _positions(inputs: dict[str, Any], entries: Tensor, block: int) -> Tensor:
    """Spell out the tokens of the entries that the chip would read."""
    _chip.require_int32("sparse_indices", checks.as_tensor("sparse_indices", entries))
    if _chip.has_cann() and entries.numel() == 0:
        checks.refuse(
            "sparse_indices", "a tensor that is not empty", f"shape {list(entries.shape)}"
        )
    if _chip.current is None and block == 1:
        return entries
    layout, table = inputs["layout"], inputs["block_table"]
    query, key = inputs["query"], inputs["key"]
    checks.check_rank("query", query, len(layout), layout)
    checks.check_rank("key", key, len(layout) if table is None else 4, "in layout_kv")
    shape = (*query.shape[:-2], key.shape[-2], *entries.shape[-1:])
    checks.check_tensor("sparse_indices", entries, shape, checks.INDEX_DTYPES, query.device)
    if _chip.current is not None and _chip.has_values(entries):
        late = (entries >= 0) & ((entries < 0).cumsum(-1) > 0)
        checks.check_entries("sparse_indices", entries, late, "-1, since one stands before it")

    canonical = to_canonical(query, layout), to_canonical(key, layout if table is None else "BSND")
    lens = inputs["query_lens"], inputs["key_lens"]
    batch = describe_batch(*canonical, layout, *lens, table, inputs["causal"], None)
    visible = from_canonical(batch.rows(query.device).end, layout)[..., None, None, None]
    first = entries.long()[..., None] * block
    if _chip.current is not None and not _chip.current.reads_every_entry:
        column = torch.arange(entries.shape[-1], device=query.device)[:, None]
        first = first.where(column * block < visible, -block)
    offset = torch.arange(block, device=query.device)
    # A block may end past the keys. Its first token is kept, so that a bad entry is still refused.
    kept = (first != -block) & ((offset == 0) | (first + offset < visible))
    return (first + offset).where(kept, -1).flatten(-2)


def _attend(inputs: dict[str, Any], scale: float, backend: str | None) -> tuple[Tensor, Tensor]:
    out, lse = npu_ops.sparse_attention(**inputs, scale=scale, return_lse=True, backend=backend)
    return out, lse
