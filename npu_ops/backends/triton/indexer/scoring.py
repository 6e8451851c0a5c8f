"""The indexer's scores, in portable Triton or by the Hopper kernel, followed by selection."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.backends.triton import views
from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.indexer import groups, topk
from npu_ops.backends.triton.indexer.groups import Form, Operands, Wave
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.microscaling import (
    as_words,
    in_words,
    load_mxfp4,
    scales_to_load,
    widened_mxfp4,
)
from npu_ops.backends.triton.numbers import dot, load_float
from npu_ops.backends.triton.rows import Batch, batch_of, find_keys
from npu_ops.backends.triton.runtime import gpu_of, has_gluon
from npu_ops.backends.triton.views import Value, at, ceil_div, padded, restored, unspecialised
from npu_ops.formats.keys import MXFP4
from npu_ops.ops.indexer.calls import INDEXER_OPTIONS, SELECTING_OPS, IndexerCall, IndexerInputs

_MOST_SPANS = 65535  # a grid's second axis
_REGISTERS = 65536 // 128  # a multiprocessor's, for each of a program's threads


@triton.jit
def _score(
    batch: Batch,
    given: Operands,
    form: Form,
    scores: Value,
    ranges: Value,
    wave: Wave,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    place, count, bounds, keys = groups.plan(batch, form, scores, ranges, wave, tl.arange(0, 128))
    outer, inner, request, first_key, scores = place
    start, first_tile, stop = keys
    is_fp8: tl.constexpr = given.key.base.dtype.element_ty == tl.float8e4nv
    if first_tile < stop:
        columns, lanes = tl.arange(0, form.tokens * form.padded_heads), tl.arange(0, form.tile)
        channels = tl.arange(0, form.padded_width // (8 if form.is_mxfp4 else 1))[None, :]
        tokens = tl.arange(0, form.tokens)[None, :]
        queries = groups.load_queries(given, form, outer, inner, count, columns[:, None], channels)
        if form.is_mxfp4:
            queries = widened_mxfp4(*queries)
        factors = groups.load_factors(given, form, outer, inner, count, columns, is_fp8)
        starts, ends = groups.bounds_of(bounds, tokens)
        addresses = scores + tokens * restored(batch.keys.capacity).to(tl.int64)
        for first in range(first_tile, stop, form.tile):
            positions = first + lanes
            seen = (positions >= start) & (positions < stop)
            if batch.keys.page_size % form.tile == 0:  # the tile lies together
                page, slot, paged = find_keys(batch.keys, request, first_key, first, True)
                page, slot = page + 0 * lanes, slot + lanes
                present = seen & (lanes < tl.where(paged, form.tile, 0))
            else:
                page, slot, present = find_keys(batch.keys, request, first_key, positions, seen)
            if form.is_mxfp4:
                row = page[:, None], slot[:, None], 0, present[:, None]
                codes = load_mxfp4(given.key, given.key_scale, *row, channels, form.width)
                tile = widened_mxfp4(*codes)
            else:
                address = at(given.key, page[:, None], slot[:, None], 0, channels)
                tile = tl.load(address, present[:, None] & (channels < form.width), other=0.0)
                if given.key_scale is not None:
                    scales = load_float(at(given.key_scale, page, slot), present)
            dots = dot(tile, tl.trans(queries), None, given.rounding == "fast")
            results = groups.head_sums(given, form, dots, factors, columns, is_fp8)
            if given.key_scale is not None and not form.is_mxfp4:
                results *= scales[:, None]
            results = groups.as_stored(results, present[:, None], ranges is not None)
            own = (positions[:, None] >= starts) & (positions[:, None] < ends)
            tl.store(addresses + positions[:, None], results, own)


def _unsupported_reason(call: IndexerCall) -> str | None:
    heads, width = call.inputs.query.shape[2], call.inputs.format.width_of(call.inputs.query)
    return first_reason(
        unsupported("query's heads", heads, Sizes(128)),
        unsupported("query's channels", width, Sizes(min(256, 512 // call.inputs.query.itemsize))),
        None if call.indices is None else topk.unsupported_count(call.indices.shape[-1]),
    )


@kernel(
    *SELECTING_OPS,
    "lightning_indexer_scores",
    supports=INDEXER_OPTIONS | {"causal", "key_ranges", "return_scores", "compress_ratio"},
    unsupported_reason=_unsupported_reason,
)
def run(call: IndexerCall) -> None:
    if call.has_no_work:
        return call.select_nothing()
    inputs, batch, device = call.inputs, call.inputs.batch, call.device
    tokens, capacity = batch.queries.inner, batch.keys.capacity
    rows, form = batch.queries.outer * tokens, _form_for(inputs)
    chosen, arguments = _kernel_for(inputs, form), (batch_of(batch), _operands(inputs), form)

    def score(scores: Tensor, ranges: Tensor | None, first_row: int, all_taken: int) -> None:
        wave = Wave(*map(unspecialised, (first_row, len(scores), all_taken)))
        chosen.launch(_grid(inputs, form, chosen, len(scores)), *arguments, scores, ranges, wave)

    if call.indices is None:
        assert call.scores is not None
        return score(call.scores.view(rows, capacity), None, 0, 0)
    k, group = call.indices.shape[-1], form.tokens.value
    selector = topk.new_selector(rows, capacity, k, call.sorted, device, 4 * capacity, group)
    wave = selector.rows_a_wave
    scores = scratch((wave, capacity), torch.float32, device)
    ranges = scratch((wave, 2), torch.int32, device)
    indices = call.indices.view(rows, k)
    kept = None if call.scores is None else call.scores.view(rows, k)
    all_taken = 0 if call.sorted or kept is not None else k
    first = 0
    while first < rows:
        count = min(wave // tokens * tokens, rows - first) or min(wave, tokens - first % tokens)
        score(scores[:count], ranges, first, all_taken)
        own = slice(first, first + count)
        selector.select(
            scores[:count], None, ranges, indices[own], None if kept is None else kept[own]
        )
        first += count


def _operands(inputs: IndexerInputs) -> Operands:
    rows, scales = (inputs.query, inputs.key), (inputs.query_scale, inputs.key_scale)
    if inputs.format == MXFP4:
        query, key = (views.bulk_view(in_words(x)) for x in rows)
        query_scale, key_scale = map(scales_to_load, scales)
    else:
        query, key = (views.bulk_view(x) for x in rows)
        query_scale, key_scale = (views.small_view(upcast_fp8(x)) for x in scales)
    weights = views.small_view(upcast_fp8(inputs.weights))
    return Operands(query, key, weights, query_scale, key_scale, tl.constexpr(inputs.rounding))


def _in_whole_words(halves: Tensor, packed: bool) -> bool:
    return not packed and halves.data_ptr() % 4 == halves.shape[1] % 2 == halves.stride(0) % 2 == 0


def _suits_hopper(inputs: IndexerInputs) -> bool:
    key, scales, keys = inputs.key, inputs.key_scale, inputs.batch.keys
    row_bytes = 64 if inputs.format == MXFP4 else 128
    if scales is not None and inputs.format == MXFP4:
        scales = as_words(scales.view(torch.uint8))
    return (
        has_gluon(gpu_of(key.device))
        and (key.itemsize, key.shape[3], key.stride(1), key.stride(3))
        == (1, row_bytes, row_bytes, 1)
        and key.data_ptr() % 16 == key.stride(0) % 16 == 0
        and (keys.table is None or keys.inner % 64 == 0)
        and scales is not None
        and scales.itemsize in (2, 4)
        and (scales.itemsize == 4 or _in_whole_words(scales, keys.packed))
        and scales.stride(1) == 1
    )


def _channel_bytes(inputs: IndexerInputs) -> int:
    """In shared memory, where MXFP4 becomes bfloat16."""
    return 2 if inputs.format == MXFP4 else inputs.query.itemsize


def _form_for(inputs: IndexerInputs) -> Form:
    (outer, inner, heads, _), size = inputs.query.shape, _channel_bytes(inputs)
    width = inputs.format.width_of(inputs.query)
    padded_heads, padded_width = padded(heads, 16), padded(width, 32)
    typical = min(4, padded(ceil_div(outer * inner, inputs.batch.requests)))
    # A product's columns are limited by registers, and the queries by shared memory.
    columns = 128 if size < 4 and padded_width <= 128 else 0
    tokens = max(1, min(columns // padded_heads, typical))
    tile = min(64, 16384 // (padded_width * size))
    sizes = heads, width, padded_heads, padded_width, tile, tokens
    return Form(*map(tl.constexpr, (*sizes, inputs.format == MXFP4)))


class _Kernel(NamedTuple):
    launch: Callable[..., None]  # takes a grid and the arguments
    at_once: int  # programs that the GPU holds
    shortest_span: int  # keys


def _kernel_for(inputs: IndexerInputs, form: Form) -> _Kernel:
    key, gpu, tile = inputs.key, gpu_of(inputs.key.device), form.tile.value
    columns = form.tokens.value * form.padded_heads.value
    widens = key.dtype != torch.int8 and inputs.rounding != "fast"
    converts = widens or inputs.format == MXFP4
    if _suits_hopper(inputs):
        resident = (5 if columns <= 64 else 4) - converts  # the most that leave it enough registers
        registers = _REGISTERS // resident // 8 * 8
        hopper = importlib.import_module(f"{__package__}._hopper")
        start = partial(launch, hopper.score, launch_pdl=True, num_warps=4, maxnreg=registers)
    else:
        stages = 5 if key.itemsize == 1 else 3
        held = stages - (inputs.batch.keys.table is not None)  # one stage only finds the page
        shared = (held * tile + columns) * form.padded_width.value * key.itemsize
        resident = min(4, max(1, gpu.shared_bytes // shared))
        options: dict[str, Any] = {**dependent_launch(key.device), "num_stages": stages}
        start = partial(launch, _score, **options)
    shortest = tile * (8 if widens else 4)
    return _Kernel(start, resident * gpu.multiprocessors, shortest)


def _spans(chosen: _Kernel, groups: int, capacity: int) -> int:
    """Fill the GPU a whole number of times, in spans short enough that ragged requests balance."""
    at_once = chosen.at_once
    longest = 4096 if groups < at_once // 2 else 8192
    waves = ceil_div(groups * ceil_div(capacity, longest), at_once)
    return min(waves * at_once // groups, ceil_div(capacity, chosen.shortest_span), _MOST_SPANS)


def _grid(inputs: IndexerInputs, form: Form, chosen: _Kernel, rows: int) -> tuple[int, int]:
    batch, group = inputs.batch, form.tokens.value
    tokens = min(rows, batch.queries.inner)
    count = rows // tokens * ceil_div(tokens, group)
    spans = _spans(chosen, count, batch.keys.capacity)
    return count + (batch.requests + 1 if batch.queries.packed and group > 1 else 0), spans
