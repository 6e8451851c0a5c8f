"""indexer_prolog. A program takes some of one token's query heads, or its key."""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.kv_cache.slots import find_slot
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.numbers import (
    deepseek_codes,
    divided,
    hadamard,
    load_float,
    store_float,
)
from npu_ops.backends.triton.views import Value, View, at, ceil_div, padded, unspecialised
from npu_ops.ops.indexer.calls import PROLOG_OPTIONS, PrologCall

_TILE = 1024


class _Form(NamedTuple):
    width: tl.constexpr
    lanes: tl.constexpr
    log_lanes: tl.constexpr
    first_rotated: tl.constexpr
    pairs: tl.constexpr
    interleaved: tl.constexpr
    hadamard: tl.constexpr
    power_of_two: tl.constexpr


@triton.jit
def _write(x: Value, form: _Form, address: Value, scale_address: Value, rows_mask: Value) -> None:
    if form.hadamard:
        x = hadamard(x, form.log_lanes.value)
    mask = rows_mask & (tl.arange(0, x.shape[1])[None, :] < form.width)
    if scale_address is None:
        store_float(address, x, mask)
    else:
        codes, scale = deepseek_codes(x, address.dtype.element_ty, form.power_of_two)
        tl.store(address, codes, mask)
        store_float(scale_address, scale, rows_mask)


@triton.jit
def _prolog(
    query: View,
    key: View,
    weights: View,
    cos: View,
    sin: View,
    norm_weight: View,
    norm_bias: View,
    key_cache: View,
    key_scale_cache: View | None,
    slots: View,
    out: View,
    query_scale: View | None,
    weights_out: View,
    form: _Form,
    pages: Value,
    page_size: Value,
    eps: Value,
    HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
) -> None:
    token, part = tl.program_id(0), tl.program_id(1)
    channels = tl.arange(0, form.lanes)[None, :]
    in_row, place = channels < form.width, channels - form.first_rotated
    rotates = (place >= 0) & (place < 2 * form.pairs)
    if form.interleaved:
        is_first, pair = place % 2 == 0, place // 2
        partners = channels + tl.where(is_first, 1, -1)
    else:
        is_first = place < form.pairs
        pair = tl.where(is_first, place, place - form.pairs)
        partners = channels + tl.where(is_first, form.pairs, -form.pairs)
    cosine = load_float(at(cos, token, pair), rotates)
    sine = load_float(at(sin, token, pair), rotates)
    sine = tl.where(is_first, -sine, sine)

    if part > 0:
        heads = (part - 1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
        real = heads < HEADS
        x = load_float(at(query, 0, token, heads, channels), real & in_row)
        partner = load_float(at(query, 0, token, heads, partners), real & rotates)
        x = tl.where(rotates, x * cosine + partner * sine, x)
        address = at(out, 0, token, heads, channels)
        if query_scale is None:
            _write(x, form, address, None, real)
        else:
            _write(x, form, address, at(query_scale, token, heads), real)
        weight = load_float(at(weights, token, heads), real)
        tl.store(at(weights_out, token, heads), weight * (HEADS * form.width) ** -0.5, real)
    else:
        raw = load_float(at(key, token, channels), in_row)
        mean = divided(tl.sum(raw), form.width)
        centred = tl.where(in_row, raw - mean, 0.0)
        spread = tl.sqrt_rn(divided(tl.sum(centred * centred), form.width) + eps)
        normed = divided(centred, spread) * load_float(at(norm_weight, channels), in_row)
        normed += load_float(at(norm_bias, channels), in_row)
        other = divided(load_float(at(key, token, partners), rotates) - mean, spread)
        other = other * load_float(at(norm_weight, partners), rotates) + load_float(
            at(norm_bias, partners), rotates
        )
        normed = tl.where(rotates, normed * cosine + other * sine, tl.where(in_row, normed, 0.0))

        page, offset, kept = find_slot(slots, token, pages, page_size)
        page = page + tl.zeros([1, 1], tl.int32)
        kept = tl.zeros([1, 1], tl.int32) < kept.to(tl.int32)
        if key_scale_cache is None:
            _write(normed, form, at(key_cache, page, offset, 0, channels), None, kept)
        else:
            _write(
                normed,
                form,
                at(key_cache, page, offset, 0, channels),
                at(key_scale_cache, page, offset),
                kept,
            )


def _unsupported_reason(call: PrologCall) -> str | None:
    return unsupported("query's channels", call.query.shape[2], Sizes(4096))


@kernel("indexer_prolog", supports=PROLOG_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: PrologCall) -> None:
    (tokens, heads, width), pairs = call.query.shape, call.cos.shape[1]
    if tokens == 0:
        return
    lanes, (pages, page_size) = padded(width), call.key_cache.shape[:2]
    sizes = width, lanes, lanes.bit_length() - 1, (width - 2 * pairs) * call.rope_last, pairs
    form = _Form(*map(tl.constexpr, (*sizes, call.interleaved, call.hadamard, call.power_of_two)))
    at_once = max(1, min(padded(heads), _TILE // lanes))
    launch(
        _prolog,
        (tokens, 1 + ceil_div(heads, at_once)),
        views.bulk_view(call.query[None]),
        *map(
            views.small_view,
            (call.key, call.weights, call.cos, call.sin, call.norm_weight, call.norm_bias),
        ),
        views.bulk_view(call.key_cache),
        views.small_view(call.key_scale_cache),
        views.small_view(call.slots),
        views.bulk_view(call.query_out[None]),
        views.small_view(call.query_scale),
        views.small_view(call.weights_out),
        form,
        unspecialised(pages if page_size else 0),
        max(1, page_size),
        call.eps,
        heads,
        at_once,
        num_warps=2,
    )
