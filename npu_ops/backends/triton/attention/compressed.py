"""compressed_attention: lists each query's rows, and chooses a kernel and its tiles."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton.attention import flash_compressed, listing, planning
from npu_ops.backends.triton.attention.flash import Results, Rows
from npu_ops.backends.triton.attention.listing import Lists, selection_of
from npu_ops.backends.triton.attention.planning import HOPPER_TILE, Split, Tiling, rows_of
from npu_ops.backends.triton.dependent_launch import dependent_launch
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.microscaling import as_words, scales_to_load
from npu_ops.backends.triton.runtime import gpu_of, has_gluon
from npu_ops.backends.triton.views import bulk_view, ceil_div, padded, small_view, unspecialised
from npu_ops.ops.attention.calls import COMPRESSED_OPTIONS, CompressedCall
from npu_ops.ops.kv_cache.calls import StoredRows

_WAVE_BYTES, _PACKED_CHUNK = 256 << 20, 64
_PACKED = [(torch.float8_e4m3fn, 448), (torch.float8_e8m0fnu, 7), (torch.bfloat16, 64)]  # V4's


class _Kernel(NamedTuple):
    keys: int  # in a tile
    steps: list[tuple[int, ...]]  # for the listing of each cache
    attend: Callable[[Lists, range, int], Split]  # takes the queries and the most rows of one


def _unsupported_reason(call: CompressedCall) -> str | None:
    return unsupported("query's channels", call.query.shape[3], Sizes(512))


@kernel("compressed_attention", supports=COMPRESSED_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: CompressedCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    (outer, inner, _, width), device, sources = call.query.shape, call.device, call.sources
    lse, sinks = small_view(call.lse), small_view(call.sinks)
    results = Results(bulk_view(call.out), lse, None, sinks, tl.constexpr(width))
    chosen = _hopper_kernel(call) or _portable_kernel(call, results)
    selections = (
        selection_of(sources[0], chosen.steps[0]),
        selection_of(sources[-1], chosen.steps[1], exists=len(sources) > 1),
    )

    tiles = [ceil_div(x.most_rows, chosen.keys) for x in sources]
    columns, queries = sum(tiles) * chosen.keys, outer * inner
    wave = min(queries, max(1, _WAVE_BYTES // (8 * columns)))
    places = scratch((wave, columns), torch.int64, device)
    gaps, used = (scratch((wave, n), torch.int32, device) for n in (sum(tiles), 2))
    options = dependent_launch(device)
    for start in range(0, queries, wave):
        own = range(start, min(start + wave, queries))
        sizes = unspecialised(start), unspecialised(sum(tiles)), unspecialised(tiles[0])
        lists = Lists(places, gaps, used, *sizes, tl.constexpr(chosen.keys))
        launch(listing.list_rows, (len(own), 2), *selections, lists, num_warps=8, **options)
        planning.merge_spans(call.out, results, chosen.attend(lists, own, columns))


def _for_hopper(rows: StoredRows) -> tuple[tuple[Tensor, ...], tuple[int, ...]] | None:
    """Return a cache's parts as that kernel takes them, and their steps, or None if it does not."""
    values, scales, rope = rows
    if not planning.is_aligned(values):
        return None
    steps = _steps(values, 16)
    if scales is None:
        return (
            ((values,), (*steps, 0, 0)) if steps and rope is None and values.itemsize == 2 else None
        )
    if rope is None or [(x.dtype, x.shape[3]) for x in (values, scales, rope)] != _PACKED:
        return None
    codes, exponents = as_words(values), as_words(scales, torch.int64)
    if codes is None or exponents is None or not planning.is_aligned(rope):
        return None
    if not (steps and steps == _steps(rope, 16) and (scale_steps := _steps(exponents, 8))):
        return None
    return (codes, rope, exponents), steps + scale_steps


def _steps(part: Tensor, unit: int) -> tuple[int, ...]:
    """The strides of its pages and rows, in units of bytes. Empty if a place could pass int32."""
    sizes = part.shape[:2]
    steps = tuple(
        x * part.itemsize // unit * (n > 1) for n, x in zip(sizes, part.stride(), strict=False)
    )
    return steps if sum((n - 1) * x for n, x in zip(sizes, steps, strict=True)) < 2**31 else ()


def _hopper_kernel(call: CompressedCall) -> _Kernel | None:
    query, first, second = call.query, call.sources[0].rows, call.sources[-1].rows
    if not (
        has_gluon(gpu_of(call.device))
        and query.shape[3] == 512
        and planning.product_dtype(query, (first.values, first.rope)) != torch.float32
        and planning.in_whole_vectors(query)
        and all(x is None or x.is_contiguous() for x in (call.out, call.lse, call.sinks))
        and (window := _for_hopper(first))
        and (compressed := _for_hopper(second))
    ):
        return None
    hopper = importlib.import_module(f"{__package__}._hopper_compressed")
    parts = tuple(zip(window[0], compressed[0], strict=True))

    def attend(lists: Lists, queries: range, columns: int) -> Split:
        for split in (splits := planning.split_last_wave(call.out, queries, columns)):
            launch(
                hopper.attend,
                split.grid,
                (query, query.stride()),
                parts,
                lists,
                (call.out, call.lse, None, call.sinks),
                split.partials,
                call.scale,
                unspecialised(query.shape[1]),
                unspecialised(split.rows.start),
                query.shape[2],
                first.scales is not None,
                launch_pdl=True,
                num_warps=8,
            )
        return splits[-1]

    return _Kernel(HOPPER_TILE, [window[1], compressed[1]], attend)


def _portable_kernel(call: CompressedCall, results: Results) -> _Kernel:
    (_, inner, heads, width), first = call.query.shape, call.sources[0].rows
    dtype = planning.product_dtype(call.query, (first.values, first.rope))
    lanes, tiling = padded(width, 16), _tiling(call, dtype)
    # One wide product needs the fewest waits, but in float32 it would not fit in registers.
    query = rows_of(call.query) if dtype == torch.float32 else rows_of(call.query, None, lanes)
    rows = query, *_caches(first, call.sources[-1].rows, query.chunk.value)

    def attend(lists: Lists, queries: range, columns: int) -> Split:
        blocks = ceil_div(heads, tiling.heads)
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
        return split

    return _Kernel(tiling.keys, [(1, 0, 0, 1)] * 2, attend)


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
