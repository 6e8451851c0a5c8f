"""Attends to a window and a compressed cache in place, with DeepSeek-V4's operators."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason, unsupported
from npu_ops.backends.ascend import v4
from npu_ops.backends.interface import kernel
from npu_ops.backends.torch_npu import batch, caches, extensions, heads, vendor
from npu_ops.formats import packed
from npu_ops.ops.attention.calls import COMPRESSED_OPTIONS, CompressedCall, KeySource

_FORMAT = packed.FORMATS["ascend_v4"]
_NO_SINK = -1e30  # the operators need sinks
_ON_CODES = {"kv_quant_mode": 1, "tile_size": v4.TILE, "rope_head_dim": v4.ROPE}


def _operator() -> str:
    return v4.QUANTISED_ATTENTION if vendor.chip().name == "A5" else v4.ATTENTION


def _heads(call: CompressedCall, namespace: str) -> int:
    return heads.fitted(call.query.shape[2], v4.attention_heads(vendor.chip(), namespace))


def _entries(call: CompressedCall) -> KeySource | None:
    return call.compressed if call.compressed is not None and call.compressed.most_rows else None


def _rows(source: KeySource) -> Tensor | None:
    """Return the cache as this chip's operator reads it with no copy, or None if it cannot."""
    values, scales, rope = source.rows
    if _operator() == v4.ATTENTION:
        return caches.whole_pages(values) if scales is None else None
    if scales is None or rope is None:
        return None
    kinds = [(each.dtype, each.shape[3]) for each in (values, scales, rope)]
    if kinds != [(torch.float8_e4m3fn, 448), (_FORMAT.scale_dtype, 7), (torch.bfloat16, v4.ROPE)]:
        return None
    first = int(values.storage_offset()) - _FORMAT.values.start
    parts = (values, _FORMAT.values.start), (scales, _FORMAT.scales.start), (rope, 0)
    if not all(caches.lies_in_rows(values, first, *part) for part in parts):
        return None
    shape = *values.shape[:3], v4.PACKED_BYTES
    return caches.whole_pages(values.as_strided(shape, values.stride(), first))


def _unsupported_source(call: CompressedCall, name: str, source: KeySource) -> str | None:
    keys, chip = source.batch.keys, vendor.chip()
    if keys.table is None or not source.most_rows:
        return f"it needs {name} in pages, with a {keys.table_name}"
    if (rows := _rows(source)) is None:
        kind = "floats" if _operator() == v4.ATTENTION else 'the views of an "ascend_v4" cache'
        return chip.first_limit(f"it needs {name} as {kind}, with no gaps in a page")
    return first_reason(
        unsupported(name, rows.dtype, (call.query.dtype,)) if rows.itemsize > 1 else None,
        chip.first_limit(chip.unsupported_page_size(keys.inner)),
    )


def _limits(call: CompressedCall, namespace: str) -> str | None:
    entries, ratio, k = _entries(call), None, None
    if entries is not None:
        ratio = entries.batch.keys.ratio
        k = None if entries.indices is None else entries.indices.shape[3]
    query, window = call.query, call.window.batch.window or 0
    sizes = _heads(call, namespace), query.shape[3], window, ratio, k
    return first_reason(
        v4.unsupported_attention(vendor.chip(), namespace, query.dtype, *sizes),
        _unsupported_source(call, "window", call.window),
        None if entries is None else _unsupported_source(call, "compressed", entries),
    )


def _unsupported_reason(call: CompressedCall) -> str | None:
    if call.has_no_work:
        return None
    return extensions.unsupported_reason(_operator(), functools.partial(_limits, call))


@kernel(
    "compressed_attention",
    supports=COMPRESSED_OPTIONS - {"window_indices", "causal", "return_lse"},
    unsupported_reason=_unsupported_reason,
)
def run(call: CompressedCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    namespace = extensions.namespace_for(_operator(), functools.partial(_limits, call))
    lens = batch.lengths(call.window.batch)
    assert lens.keys is not None
    if (entries := _entries(call)) is not None:
        lens = lens._replace(keys=lens.keys.clamp(max=batch.most_tokens(entries.batch.keys)))
    _, seen = batch.requests_and_ends(call.window.batch, lens, call.device)
    indices, otherwise = None, call.out.new_zeros(())
    served = seen > 0
    if entries is not None and entries.indices is not None:
        indices, short = _full_rows(entries.indices, seen // entries.batch.keys.ratio)
        served, otherwise = served & ~short, otherwise.where(~short, torch.nan)[..., None, None]
    out = _attend(call, namespace, lens, indices)[:, : call.query.shape[2]]
    torch.where(served[..., None, None], out.view(call.out.shape), otherwise, out=call.out)


def _full_rows(indices: Tensor, finished: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices that the kernel can read, and which rows had too few for it.

    Its softmax covers min(k, finished) entries, as many as the indexer selects, and it looks for no
    -1 among them. So it cannot give a shorter row's result.
    """
    positions = batch.visible_first(indices, finished)
    places = torch.arange(positions.shape[3], dtype=torch.int32, device=indices.device)
    holes = (positions < 0) & (places < finished[..., None, None])
    return positions.masked_fill_(holes, 0), holes.any(-1)[..., 0]


def _attend(
    call: CompressedCall, namespace: str, lens: batch.Lengths, indices: Tensor | None
) -> Tensor:
    """Return [rows, heads, D], with any heads that were added."""
    count, entries = _heads(call, namespace), _entries(call)
    queries = call.window.batch.queries
    ends, key_lens, tables = _packed_requests(call, lens)
    shared: dict[str, Any] = {"cu_seqlens_q": ends, "seqused_kv": key_lens, "layout_q": "TND"}
    shared["cmp_ratio"] = 1 if entries is None else entries.batch.keys.ratio
    shared["ori_win_left"] = v4.WINDOW - 1
    shared |= _ON_CODES if _operator() == v4.QUANTISED_ATTENTION else {}
    metadata = extensions.plan(
        namespace,
        _operator(),
        num_heads_q=count,
        num_heads_kv=1,
        head_dim=v4.WIDTH,
        batch_size=len(key_lens),
        max_seqlen_q=queries.inner,
        max_seqlen_kv=batch.most_tokens(call.window.batch.keys),
        cmp_topk=0 if indices is None else indices.shape[3],
        has_cmp_kv=entries is not None,
        device=str(call.device),
        **shared,
    )
    if entries is not None:
        shared |= {"cmp_kv": _rows(entries), "cmp_block_table": tables[1]}
    if call.sinks is None:
        sinks = torch.full((count,), _NO_SINK, dtype=torch.float32, device=call.device)
    else:
        sinks = heads.padded(call.sinks.float(), count, 0)
    out: Tensor = extensions.call(
        namespace,
        _operator(),
        q=heads.padded(call.query, count).flatten(0, 1),
        ori_kv=_rows(call.window),
        ori_block_table=tables[0],
        cmp_sparse_indices=None if indices is None else indices.flatten(0, 1),
        sinks=sinks,
        metadata=metadata,
        softmax_scale=call.scale,
        **shared,
    )[0]
    return out


def _packed_requests(
    call: CompressedCall, lens: batch.Lengths
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the queries' ends with a leading 0, the key lengths and each source's table.

    The operators take no lengths for BSND queries. So a request's padding becomes a request of its
    own, with no keys.
    """
    assert lens.keys is not None
    queries, tables = call.window.batch.queries, [batch.table(x.batch.keys) for x in call.sources]
    if queries.packed:
        assert lens.queries is not None
        return batch.from_zero(lens.queries), lens.keys, tables
    edges = torch.arange(
        0, (queries.outer + 1) * queries.inner, queries.inner, dtype=torch.int32, device=call.device
    )
    if lens.queries is None:
        return edges, lens.keys, tables

    def interleaved(own: Tensor, padding: Tensor) -> Tensor:
        return torch.stack([own, padding], 1).flatten(0, 1)

    ends = batch.from_zero(interleaved(edges[:-1] + lens.queries, edges[1:]))
    key_lens = interleaved(lens.keys, torch.zeros_like(lens.keys))
    return ends, key_lens, [interleaved(each, each) for each in tables]
