"""compressed_attention: chooses a kernel and its tiles."""

import torch
import triton.language as tl

from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton.attention import flash_compressed, listing, on_hopper, planning
from npu_ops.backends.triton.attention.flash import Results, Rows
from npu_ops.backends.triton.attention.planning import Tiling, rows_of
from npu_ops.backends.triton.dependent_launch import dependent_launch
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.microscaling import scales_to_load
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import bulk_view, ceil_div, padded, small_view, unspecialised
from npu_ops.ops.attention.calls import COMPRESSED_OPTIONS, CompressedCall
from npu_ops.ops.kv_cache.calls import StoredRows

_PACKED_CHUNK, _PAGE_AND_OFFSET = 64, (1, 0, 0, 1)


def _unsupported_reason(call: CompressedCall) -> str | None:
    return unsupported("query's channels", call.query.shape[3], Sizes(512))


@kernel("compressed_attention", supports=COMPRESSED_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: CompressedCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    query, sources = call.query, call.sources
    lse, sinks = small_view(call.lse), small_view(call.sinks)
    results = Results(bulk_view(call.out), lse, None, sinks, tl.constexpr(query.shape[3]))
    dtype = planning.product_dtype(query, (sources[0].rows.values, sources[0].rows.rope))
    caches = []
    if dtype != torch.float32 and on_hopper.suits([query], call.out, call.lse, call.sinks):
        caches = [cache for x in sources if (cache := on_hopper.v4_cache(x.rows))]
    if len(caches) == len(sources):
        on_hopper.attend([query], sources, caches, results, call.scale)
    else:
        _portably(call, results, dtype)


def _portably(call: CompressedCall, results: Results, dtype: torch.dtype) -> None:
    (_, inner, heads, width), sources = call.query.shape, call.sources
    lanes, tiling = padded(width, 16), _tiling(call, dtype)
    if sources[0].rows.scales is not None and tiling.keys < 32:
        # Triton gets a product over so few keys wrong if its operand is joined from 8-bit chunks.
        query = rows_of(call.query, None, _PACKED_CHUNK)
    elif dtype == torch.float32:
        query = rows_of(call.query)
    else:  # one wide product needs the fewest waits, but in float32 it would not fit in registers
        query = rows_of(call.query, None, lanes)
    rows = query, *_caches(sources[0].rows, sources[-1].rows, query.chunk.value)
    blocks, steps = ceil_div(heads, tiling.heads), [_PAGE_AND_OFFSET] * len(sources)
    for lists, queries, tiles in listing.in_waves(call.out, sources, steps, tiling.keys, True):
        columns = sum(tiles) * tiling.keys
        split = planning.split_keys(call.out, queries, blocks, columns, tiling.keys)
        launch(
            flash_compressed.attend,
            split.grid,
            *rows,
            lists,
            results,
            *split.partials,
            call.scale,
            unspecialised(inner),
            heads,
            tiling.heads,
            lanes,
            planning.in_triton(dtype),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **dependent_launch(call.device),
        )
        planning.merge_spans(call.out, results, split)


def _caches(first: StoredRows, second: StoredRows, chunk: int) -> list[Rows]:
    """Return each one's values and rope. Floats come in the query's chunks, ready for a product."""
    chunk = chunk if first.scales is None else min(chunk, _PACKED_CHUNK)
    # The kernel chooses between their addresses, which must then be of one type.
    views = [scales_to_load(x.scales) for x in (first, second)]
    as_bytes = len({x.base.dtype for x in views if x is not None}) > 1
    parts = []
    for values, scales, rope in (first, second):
        parts.append(rows_of(values, scales)._replace(scales=scales_to_load(scales, as_bytes)))
        parts.append(rows_of(rope))
    return [part._replace(chunk=tl.constexpr(chunk)) for part in parts]


def _tiling(call: CompressedCall, dtype: torch.dtype) -> Tiling:
    """The largest tiles for which shared memory holds the queries and two tiles on their way.

    Packed rows also need a tile to be dequantised into. They take five stages, since with three
    Triton would start each tile's loads only as the tile before it ends.
    """
    stored, (_, _, heads, width) = call.sources[0].rows, call.query.shape
    lanes, keys = padded(width, 16), 16 if dtype == torch.float32 else 64
    heads, row_bytes, stages = min(padded(heads, 16), keys), 2 * lanes * dtype.itemsize, 3
    if stored.scales is not None:
        groups = stored.scales.shape[3]
        parts = (x for x in (stored.values, stored.rope) if x is not None)
        loaded = sum(
            ceil_div(x.shape[3], _PACKED_CHUNK) * _PACKED_CHUNK * x.itemsize for x in parts
        )
        row_bytes = lanes * dtype.itemsize + 2 * (loaded + 4 * groups)
        in_whole_chunks = stored.value_width // groups % _PACKED_CHUNK == 0
        stages = 5 if in_whole_chunks else 1

    def fits() -> bool:
        needed = heads * (lanes + keys) * dtype.itemsize + keys * row_bytes
        return needed + (4 << 10) <= gpu_of(call.device).shared_bytes

    while not fits() and max(heads, keys) > 16:
        heads, keys = (heads, keys // 2) if keys >= heads else (heads // 2, keys)
    stages = stages if fits() and dtype != torch.float32 else 1
    return Tiling(heads, keys, 8 if heads * lanes >= 16384 else 4, stages)
