"""Calls the vendor's sparse flash attention: on the caches as they lie, or on gathered rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason, unsupported
from npu_ops.backends.ascend.chips import ABSORBED_MLA, ATTENTION, PER_TILE, QUANTISED_ATTENTION
from npu_ops.backends.interface import kernel
from npu_ops.backends.torch_npu import batch, caches, heads, vendor
from npu_ops.formats import packed
from npu_ops.ops.attention.calls import SPARSE_OPS, SPARSE_OPTIONS, SparseCall

_FORMAT = packed.FORMATS["ascend_mla"]
_LATENT, _ROPE = 512, 64
_GATHERED_AT_ONCE = 1 << 17  # keys


class _Results(NamedTuple):
    """Each is [rows, heads, ...], with any heads that were added."""

    out: Tensor
    peak: Tensor | None = None  # of the logits
    total: Tensor | None = None  # of exp(logit - peak)


def _unsupported_reason(call: SparseCall) -> str | None:
    if call.has_no_work:
        return None
    dtype, chip, (_, _, count, width) = call.query.dtype, vendor.chip(), call.query.shape
    if call.query_rope is None or call.key_rope is None:
        widths = _LATENT, _ROPE
        reason = first_reason(
            unsupported("query's channels, with no query_rope", width, (_LATENT + _ROPE,)),
            None if _value_starts_key(call) else f"it needs value to be key[..., :{_LATENT}]",
            unsupported("key", call.key.dtype, (dtype,)),
        )
    else:
        widths = width, call.query_rope.shape[3]
        reason = first_reason(
            None if call.value_is_key else "it needs value to be key",
            unsupported("query_rope", call.query_rope.dtype, (dtype,)),
            unsupported("key_rope", call.key_rope.dtype, (dtype,)),
            unsupported("key", call.key.dtype, (dtype,)) if call.key_scale is None else None,
        )
    counts = heads.fitted(count, chip.attention_heads), call.key.shape[2]
    if reason := chip.unsupported_attention(dtype, *counts, *widths, None, False) or reason:
        return reason
    return vendor.missing_reason(ATTENTION) if _packed_rows(call) is None else None


def _value_starts_key(call: SparseCall) -> bool:
    return call._replace(key=call.key[..., :_LATENT]).value_is_key


@kernel(*SPARSE_OPS, supports=SPARSE_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: SparseCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    lens = batch.lengths(call.batch)
    request, end = batch.requests_and_ends(call.batch, lens, call.device)
    positions = batch.visible_first(call.indices, end)
    if (packed_rows := _packed_rows(call)) is not None:
        results = _on_codes(call, packed_rows, positions, lens)
    elif (pair := _float_caches(call)) is not None:
        results = _on_floats(call, *pair, positions, lens)
    else:
        results = _as_one_request(call, positions, request)
    _finish(call, results, positions[..., 0] >= 0)


def _finish(call: SparseCall, results: _Results, attends: Tensor) -> None:
    """The vendor promises nothing for a row that does not attend."""

    def own(result: Tensor) -> Tensor:
        return result[:, : call.query.shape[2]].view(*call.query.shape[:3], *result.shape[2:])

    out = own(results.out)
    if results.peak is not None and results.total is not None:
        peak = own(results.peak).masked_fill(~attends, -torch.inf)
        lse = (peak + own(results.total).log()).masked_fill(~attends, -torch.inf)
        if call.sinks is not None:
            out = (out * (lse - call.sinks.float()).sigmoid()[..., None]).to(out.dtype)
        for output, result in ((call.max_logits, peak), (call.lse, lse)):
            if output is not None:
                output.copy_(result)
    torch.where(attends[..., None], out, out.new_zeros(()), out=call.out)


def _takes_pages(call: SparseCall) -> bool:
    return vendor.chip().unsupported_page_size(batch.page_size(call.batch)) is None


def _packed_rows(call: SparseCall) -> Tensor | None:
    """Return the whole rows of an "ascend_mla" cache, if they can serve the call as they lie."""
    key, rope, scales = call.key, call.key_rope, call.key_scale
    if rope is None or scales is None or call.sinks is not None or call.lse is not None:
        return None
    assert _FORMAT.rope is not None
    parts = (key, 0), (rope, _FORMAT.rope.start), (scales, _FORMAT.scales.start)
    if not (
        key.dtype in vendor.chip().attended_codes
        and (scales.dtype, scales.shape[3]) == (torch.float32, 4)
        and all(caches.lies_in_rows(key, int(key.storage_offset()), *part) for part in parts)
        and _takes_pages(call)
        and vendor.missing_reason(QUANTISED_ATTENTION) is None
    ):
        return None
    rows = key.as_strided((*key.shape[:3], _FORMAT.row_bytes), key.stride())
    return caches.in_place(rows, call.batch.keys, QUANTISED_ATTENTION)


def _on_codes(call: SparseCall, rows: Tensor, positions: Tensor, lens: batch.Lengths) -> _Results:
    assert call.query_rope is not None
    count = heads.fitted(call.query.shape[2], vendor.chip().quantised_attention_heads)
    query = heads.padded(torch.cat([call.query, call.query_rope], -1), count)
    rows, queries = batch.laid_out(rows, call.batch.keys), call.batch.queries
    out = vendor.call(
        QUANTISED_ATTENTION,
        batch.laid_out(query, queries),
        rows,
        rows,
        batch.laid_out(positions, queries),
        call.scale,
        PER_TILE,
        PER_TILE,
        attention_mode=ABSORBED_MLA,
        **batch.keywords(call.batch, lens, "kv"),
    )
    return _Results(out.flatten(0, -3))


def _needs_statistics(call: SparseCall) -> bool:
    """Sinks are applied afterwards, from the lse, unless the vendor takes them."""
    if call.lse is not None or call.sinks is None:
        return call.lse is not None
    return not vendor.chip().sinks or vendor.missing_reason(ATTENTION, "sinks") is not None


def _float_caches(call: SparseCall) -> tuple[Tensor, Tensor] | None:
    """Return the key and its rope, if the vendor can read them through the batch's own lengths."""
    keys = call.batch.keys
    if call.key_rope is None or call.key_scale is not None or not _takes_pages(call):
        return None
    if keys.table is not None and _needs_statistics(call):  # it returns none from pages
        return None
    key, rope = (caches.in_place(each, keys, ATTENTION) for each in (call.key, call.key_rope))
    return None if key is None or rope is None else (key, rope)


def _on_floats(
    call: SparseCall, key: Tensor, rope: Tensor, positions: Tensor, lens: batch.Lengths
) -> _Results:
    by_query = (batch.laid_out(each, call.batch.queries) for each in (*_queries(call), positions))
    by_key = (batch.laid_out(each, call.batch.keys) for each in (key, rope))
    return _attend(call, [*by_query], [*by_key], batch.keywords(call.batch, lens, "kv"))


def _as_one_request(call: SparseCall, positions: Tensor, request: Tensor) -> _Results:
    """Attend with no mask to one dense request: all of the cache's slots, or the selected rows."""
    query, rope, positions = (each.flatten(0, 1)[None] for each in (*_queries(call), positions))
    unused, k, options = positions < 0, positions.shape[3], {"sparse_mode": batch.NO_MASK}
    request = request.reshape(1, -1, 1, 1).long()
    places = torch.broadcast_tensors(*call.batch.keys.locate(request, positions.clamp(min=0)))
    outer, inner = (each.int() for each in places)

    pair = [call.key, call.key_rope]
    if call.key_scale is None and all(each is not None and each.is_contiguous() for each in pair):
        slots = (outer * call.batch.keys.inner + inner).masked_fill(unused, -1)
        flat = [each.flatten(0, 1)[None] for each in pair if each is not None]
        return _attend(call, [query, rope, slots], flat, options)

    parts, step = [], max(1, _GATHERED_AT_ONCE // k)
    for first in range(0, positions.shape[1], step):
        some = slice(None), slice(first, first + step)
        gathered = _gathered(call, outer[some].flatten(), inner[some].flatten())
        order = torch.arange(len(gathered[0]), dtype=torch.int32, device=call.device)
        slots = order.view(1, -1, 1, k).masked_fill(unused[some], -1)
        flat = [each.contiguous()[None, :, None] for each in gathered]
        parts.append(_attend(call, [query[some], rope[some], slots], flat, options))
    if len(parts) == 1:
        return parts[0]
    joined: Any = (
        None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True)
    )
    return _Results(*joined)


def _gathered(call: SparseCall, outer: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and their ropes at these places, in the query's dtype."""
    key = caches.gather(call.key, outer, inner)
    if call.key_rope is None:
        return key[:, :_LATENT], key[:, _LATENT:]
    if call.key_scale is not None:
        scales = vendor.to_float(caches.gather(call.key_scale, outer, inner))
        groups = vendor.to_float(key).view(len(key), scales.shape[1], -1)
        key = (groups * scales[..., None]).flatten(1).to(call.query.dtype)
    return key, caches.gather(call.key_rope, outer, inner)


def _queries(call: SparseCall) -> tuple[Tensor, Tensor]:
    query, rope = call.query, call.query_rope
    if rope is None:
        query, rope = query[..., :_LATENT], query[..., _LATENT:]
    count = heads.fitted(query.shape[2], vendor.chip().attention_heads)
    return heads.padded(query, count), heads.padded(rope, count)


def _attend(
    call: SparseCall, by_query: list[Tensor], by_key: list[Tensor], options: dict[str, Any]
) -> _Results:
    (query, query_rope, indices), (key, key_rope) = by_query, by_key
    count, statistics = query.shape[-2], _needs_statistics(call)
    if call.sinks is not None and not statistics:
        options = options | {
            "variant": "sinks",
            "sinks": heads.padded(call.sinks.float(), count, 0),
        }
    out, peak, total = vendor.call(
        ATTENTION,
        query,
        key,
        key,
        indices,
        call.scale,
        query_rope=query_rope,
        key_rope=key_rope,
        attention_mode=ABSORBED_MLA,
        return_softmax_lse=statistics,
        **options,
    )
    if not statistics:
        return _Results(out.flatten(0, -3))
    return _Results(out.flatten(0, -3), peak.reshape(-1, count), total.reshape(-1, count))
