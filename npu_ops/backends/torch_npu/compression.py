"""Pools with DeepSeek-V4's compressor, and writes the entries that it returns."""

import functools

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason
from npu_ops.backends.ascend import v4
from npu_ops.backends.interface import kernel
from npu_ops.backends.torch_npu import batch, caches, extensions, kv_cache, scatter, vendor
from npu_ops.backends.torch_npu.indexer.prolog import hadamard_matrix
from npu_ops.ops.compression.calls import COMPRESS_OPTIONS, CompressCall
from npu_ops.ops.kv_cache.calls import PackedWriteCall


def _hidden(call: CompressCall) -> int:
    return max(v4.LEAST_HIDDEN, call.state.shape[2])


def _limits(call: CompressCall, namespace: str) -> str | None:
    dtype, width, rope = call.values.dtype, len(call.norm_weight), 2 * len(call.inv_freq)
    sizes = _hidden(call), width, call.ratio, call.series, rope
    in_place = caches.whole_pages(call.state) is not None
    if namespace == v4.RECIPES:  # its page allows no gaps between pages either
        in_place = call.state.is_contiguous()
    return first_reason(
        v4.unsupported_compressor(vendor.chip(), dtype, *sizes),
        None if call.logits.dtype == dtype else "it needs values and logits in one dtype",
        None if in_place else "it needs a state with no gaps",
        None if call.cache.values.numel() and call.cache_pages.capacity else "the cache is empty",
    )


def _unsupported_reason(call: CompressCall) -> str | None:
    if call.has_no_work:
        return None
    return first_reason(
        extensions.unsupported_reason(v4.COMPRESSOR, functools.partial(_limits, call)),
        scatter.unsupported_caches(*call.cache),
    )


@kernel("compress", supports=COMPRESS_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: CompressCall) -> None:
    if call.has_no_work:
        return
    namespace = extensions.namespace_for(v4.COMPRESSOR, functools.partial(_limits, call))
    queries, (ends, end) = call.batch.queries, batch.lengths(call.batch)
    assert end is not None
    if queries.packed:
        assert ends is not None
        ends = batch.from_zero(ends)
        used = end.minimum(ends.diff())
    else:
        used, ends = end.clamp(max=queries.inner) if ends is None else end.minimum(ends), None
    start = end - used
    request, entry, is_new = _result_rows(call, start // call.ratio, end // call.ratio)

    x = torch.cat([call.values, call.logits], -1)
    if x.shape[2] < _hidden(call):
        x = torch.nn.functional.pad(x, (0, _hidden(call) - x.shape[2]))
    wkv, wgate = _selectors(call.values.shape[2], x.shape[2], x.dtype, call.device)
    angles = (entry * call.ratio).float()[..., None] * call.inv_freq.float()
    angles = torch.stack([angles, angles], -1).flatten(-2)
    entries = extensions.call(
        namespace,
        v4.COMPRESSOR,
        x=batch.laid_out(x, queries),
        wkv=wkv,
        wgate=wgate,
        state_cache=caches.whole_pages(call.state.detach()),
        ape=call.position_bias.float(),
        norm_weight=call.norm_weight.to(v4.compressor_gain(vendor.chip(), namespace, x.dtype)),
        rope_sin=angles.sin(),
        rope_cos=angles.cos(),
        state_block_table=batch.table(call.state_pages),
        cu_seqlens=ends,
        seqused=used,
        start_pos=start,
        rope_head_dim=v4.ROPE,
        cmp_ratio=call.ratio,
        coff=call.series,
        norm_eps=call.eps,
        rotary_mode=v4.PAIRS,
        cache_mode=1,
    )
    entries = entries.view(-1, 1, len(call.norm_weight))
    if call.hadamard:
        entries = entries.float() @ hadamard_matrix(entries.shape[2], call.device)
    slots = _slots(call, request, entry, is_new).flatten()
    kv_cache.write_packed(PackedWriteCall(call.cache, slots, entries, call.power_of_two))


@functools.cache  # a copy to a device waits for it
def _selectors(
    channels: int, hidden: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """The operator does the two projections itself. These weights pick ours out of its input."""
    rows = torch.eye(2 * channels, hidden, dtype=dtype, device="cpu")
    return [each.to(device) for each in rows.chunk(2)]


def _result_rows(call: CompressCall, first: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row that the operator returns: its request, its entry, and whether it holds that."""
    queries, requests = call.batch.queries, call.batch.requests

    def numbers(count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=call.device)

    if not queries.packed:
        entry = first[:, None] + numbers(-(-queries.inner // call.ratio))
        return numbers(requests)[:, None], entry, entry < end[:, None]
    row = numbers(min(queries.inner, queries.inner // call.ratio + requests))
    row_ends = (end - first).cumsum(0, dtype=torch.int32)
    request = (row_ends[:-1] <= row[:, None]).sum(-1, dtype=torch.int32)
    return request, row + (end - row_ends).index_select(0, request), row < row_ends[-1]


def _slots(call: CompressCall, request: Tensor, entry: Tensor, is_new: Tensor) -> Tensor:
    pages = call.cache_pages
    table, held = batch.table(pages), entry.clamp(max=pages.capacity - 1)
    page = table.flatten().index_select(
        0, (request * table.shape[1] + held // pages.inner).flatten()
    )
    slots = page.view_as(entry).long() * pages.inner + held % pages.inner
    return slots.where(is_new & (held == entry), -1)
