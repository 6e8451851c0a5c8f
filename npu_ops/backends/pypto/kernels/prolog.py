"""The indexer's prolog: LayerNorm and rope on vector cores, Hadamard on the cube, then int8."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pypto

from npu_ops.backends.pypto.indexer.options import Rotating
from npu_ops.backends.pypto.kernels import quantise
from npu_ops.backends.pypto.kernels.language import (
    Scalar,
    Tensor,
    cast,
    clamped,
    joined,
    steps,
    window,
)

_TOKENS_A_STEP = 8
_TILE_VALUES = 8192
_LEAST_PEAK = 1e-4
_EVEN, _ODD = 1, 2  # gathermask's patterns

# Returns float32 rows, given their first channel and how many channels.
Channels = Callable[[int, int], Tensor]


class Inputs(NamedTuple):
    """The rows of `key`, `weights`, `cos` and `sin` may go on past what is used."""

    query: Tensor  # [tokens * heads, width]
    key: Tensor  # [tokens, width]
    weights: Tensor  # [tokens, heads]
    cos: Tensor  # [tokens, pairs]
    sin: Tensor
    norm_weight: Tensor  # [1, width]
    norm_bias: Tensor
    signs: Tensor  # fp32 [width, width]
    slots: Tensor  # int32 [tokens, words]


class Outputs(NamedTuple):
    query: Tensor  # [tokens * heads, width]
    weights: Tensor  # fp32 [tokens, heads]
    key_cache: Tensor  # [slots, width]
    key_scale_cache: Tensor = None  # [slots, 1], for codes
    query_scale: Tensor = None  # fp32 [tokens * heads, 1], for codes


def prolog(inputs: Inputs, outputs: Outputs, form: Rotating) -> None:
    heads, width = form.heads, inputs.query.shape[1]
    for first, rows in steps("token", inputs.key.shape[0], [_TOKENS_A_STEP]):
        _cache_keys(inputs, outputs, form, first, rows)
        for token in (first + row for row in range(rows)):
            pypto.set_vec_tile_shapes(min(heads, _TILE_VALUES // width), width)
            query = partial(_load, inputs.query, token * heads, heads)
            results = _stored(_rotated(query, inputs, form, token, 1), outputs.query.dtype)
            for result, whole in zip(results, (outputs.query, outputs.query_scale), strict=False):
                pypto.assemble(result, [token * heads, 0], whole)
        pypto.set_vec_tile_shapes(rows, 128)
        weights = _load(inputs.weights, first, rows, 0, heads) * (heads * width) ** -0.5
        pypto.assemble(weights, [first, 0], outputs.weights)


def _cache_keys(inputs: Inputs, outputs: Outputs, form: Rotating, first: Scalar, rows: int) -> None:
    width = inputs.query.shape[1]
    pypto.set_vec_tile_shapes(rows, width)
    key = _load(inputs.key, first, rows, 0, width)
    centred = key - pypto.sum(key, 1, keepdim=True) * (1 / width)
    variance = pypto.sum(centred * centred, 1, keepdim=True) * (1 / width)
    weight, bias = (_load(x, 0, 1, 0, width) for x in (inputs.norm_weight, inputs.norm_bias))
    normed = centred / pypto.sqrt(variance + form.eps) * weight + bias

    rotated = _rotated(partial(_load, normed, 0, rows), inputs, form, first, rows)
    results = _stored(rotated, outputs.key_cache.dtype)
    for result, cache in zip(results, (outputs.key_cache, outputs.key_scale_cache), strict=False):
        stored, columns = cast(result, cache.dtype), cache.shape[1]
        for row in range(rows):
            slot, count = _slot(inputs.slots, first + row, cache.shape[0])
            kept = pypto.view(stored, [1, columns], [row, 0], valid_shape=[count, columns])
            pypto.assemble(kept, [slot, 0], cache)


def _slot(slots: Tensor, token: Scalar, capacity: Scalar) -> tuple[Scalar, Scalar]:
    """Return a slot of the cache, and how many rows go there: none if the token's is outside it."""
    given = slots[token, 0]
    inside = [given + 1, capacity - given]  # each is positive if so
    if slots.shape[1] == 2:
        inside += [1 + slots[token, 1], 1 - slots[token, 1]]
    count = 1
    for condition in inside:
        count = clamped(condition, count)
    return clamped(given, capacity - 1), count


def _load(source: Tensor, row: Scalar, rows: int, column: int, columns: int) -> Tensor:
    return cast(window(source, [rows, columns], [row, column]), pypto.DT_FP32)


def _rotated(x: Channels, inputs: Inputs, form: Rotating, token: Scalar, tokens: int) -> Tensor:
    pairs, width = form.pairs, inputs.query.shape[1]
    first, rest = (width - 2 * pairs if form.rope_last else 0), width - 2 * pairs
    if form.interleaved:  # the order of `signs` puts the two halves back in place
        roped = x(first, 2 * pairs)
        a, b = pypto.gathermask(roped, _EVEN), pypto.gathermask(roped, _ODD)
    else:
        a, b = x(first, pairs), x(first + pairs, pairs)
    cos, sin = (_load(table, token, tokens, 0, pairs) for table in (inputs.cos, inputs.sin))
    parts = [a * cos - b * sin, b * cos + a * sin]
    if rest:
        parts = [x(0, rest), *parts] if form.rope_last else [*parts, x(2 * pairs, rest)]
    whole = joined(parts, 1)
    if not form.hadamard:
        return whole
    side = [min(width, 128)] * 2
    pypto.set_cube_tile_shapes([64, 64], side, side)
    return pypto.matmul(whole, inputs.signs, pypto.DT_FP32) * width**-0.5


def _stored(x: Tensor, dtype: object) -> tuple[Tensor, ...]:
    """Return `x` in a float dtype, or else int8 codes and their fp32 scales."""
    if dtype != pypto.DT_INT8:
        return (cast(x, dtype),)
    peak = pypto.maximum(quantise.finite_peak(x), _LEAST_PEAK)
    scale = quantise.scale_for(peak, x.shape[0])
    return quantise.to_int8(x / scale), scale
