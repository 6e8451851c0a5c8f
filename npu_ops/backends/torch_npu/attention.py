"""Calls the vendor's sparse flash attention, on plain or on quantised keys."""

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason, unsupported
from npu_ops._core.torch_private import is_alias
from npu_ops.backends.ascend.chips import ABSORBED_MLA, PER_TILE
from npu_ops.backends.interface import kernel
from npu_ops.backends.torch_npu import batch, vendor
from npu_ops.formats import packed
from npu_ops.ops.attention.calls import SPARSE_OPS, SPARSE_OPTIONS, SparseCall

_FLOAT, _QUANTISED = "npu_sparse_flash_attention", "npu_kv_quant_sparse_flash_attention"
_OFFSETS = packed.MLA_OFFSETS["ascend_mla"]


def _unsupported_reason(call: SparseCall) -> str | None:
    if call.has_no_work:
        return None
    if call.query_rope is None or call.key_rope is None:
        return "it needs query_rope and key_rope"
    dtype, chip, page_size = call.query.dtype, vendor.chip(), batch.page_size(call.batch)
    widths = call.query.shape[3], call.query_rope.shape[3]
    heads = call.query.shape[2], call.key.shape[2]
    quantised = call.key_scale is not None
    return first_reason(
        chip.unsupported_attention(dtype, *heads, *widths, page_size, call.sinks is not None),
        None if call.value_is_key else "it needs value to be key",
        unsupported("query_rope", call.query_rope.dtype, (dtype,)),
        unsupported("key_rope", call.key_rope.dtype, (dtype,)),
        _unsupported_codes(call) if quantised else unsupported("key", call.key.dtype, (dtype,)),
        "it returns no lse from pages, or with sinks"
        if call.lse is not None and (page_size or call.sinks is not None)
        else None,
        vendor.missing_reason(_QUANTISED if quantised else _FLOAT),
    )


def _unsupported_codes(call: SparseCall) -> str | None:
    key, rope, scales, chip = call.key, call.key_rope, call.key_scale, vendor.chip()
    assert rope is not None
    assert scales is not None
    if call.sinks is not None or call.lse is not None:
        return "it takes no sinks, and returns no lse, with quantised keys"
    in_rows = (scales.dtype, scales.shape[3]) == (torch.float32, 4) and all(
        _lies_in_rows_of(key, *part)
        for part in ((key, 0), (rope, _OFFSETS.rope), (scales, _OFFSETS.scales))
    )
    if not in_rows:
        return 'it takes quantised keys only as packed_views(cache, "ascend_mla")'
    return chip.first_limit(unsupported("key", key.dtype, chip.attended_codes))


def _lies_in_rows_of(key: Tensor, part: Tensor, byte: int) -> bool:
    size = part.itemsize
    return (
        is_alias(key, part)
        and part.storage_offset() * size == key.storage_offset() + byte
        and part.stride(3) == 1
        and all(key.shape[i] == 1 or part.stride(i) * size == key.stride(i) for i in (0, 1))
    )


@kernel(*SPARSE_OPS, supports=SPARSE_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: SparseCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    assert call.query_rope is not None
    assert call.key_rope is not None
    queries, keys = call.batch.queries, call.batch.keys
    indices = _visible_first(call)
    options = batch.keywords(call.batch, "kv")
    options["attention_mode"] = ABSORBED_MLA
    selection = batch.laid_out(indices, queries), call.scale
    if call.key_scale is not None:
        query = batch.laid_out(torch.cat([call.query, call.query_rope], -1), queries)
        rows = call.key.as_strided((*call.key.shape[:3], packed.ROW_BYTES), call.key.stride())
        rows = batch.laid_out(rows, keys)
        out = vendor.call(_QUANTISED, query, rows, rows, *selection, PER_TILE, PER_TILE, **options)
    else:
        if call.sinks is not None:  # older releases of torch_npu have no such argument
            options["sinks"] = call.sinks.float()
        key = batch.laid_out(call.key, keys)
        out, peak, total = vendor.call(
            _FLOAT,
            batch.laid_out(call.query, queries),
            key,
            key,
            *selection,
            query_rope=batch.laid_out(call.query_rope, queries),
            key_rope=batch.laid_out(call.key_rope, keys),
            return_softmax_lse=call.lse is not None,
            **options,
        )
    attends = indices[..., :1] >= 0  # the vendor promises nothing for the other rows
    torch.where(attends, out.view(call.out.shape), out.new_zeros(()), out=call.out)
    if call.max_logits is not None:
        call.max_logits.copy_(peak.view(call.max_logits.shape).where(attends[..., 0], -torch.inf))
    if call.lse is not None:
        lse = (peak + total.log()).view(call.lse.shape)
        call.lse.copy_(lse.where(attends[..., 0], -torch.inf))


def _visible_first(call: SparseCall) -> Tensor:
    """The kernel stops at the first -1, and does not check a position against the length."""
    indices, k = call.indices, call.indices.shape[3]
    seen = (indices >= 0) & (indices < call.batch.rows(call.device).end[..., None, None])
    columns = (seen.cumsum(-1) - 1).where(seen, k)
    room = indices.new_full((*indices.shape[:3], k + 1), -1, dtype=torch.int32)
    return room.scatter_(-1, columns, indices.int())[..., :k].contiguous()
