"""e8m0 scales and MXFP4 values. Triton has neither dtype, so kernels take them as integers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops.backends.triton.numbers import (
    INTERPRETED,
    NAN_BITS,
    ROUNDER,
    bits_of,
    from_bits,
    load_float,
    narrowed,
    size_bits,
    store_float,
    up_to_power_of_two,
    widened,
)
from npu_ops.backends.triton.views import Value, View, at, small_view
from npu_ops.formats import mxfp4

_LARGEST = tl.constexpr(mxfp4.LARGEST)
WORDS_A_GROUP = tl.constexpr(mxfp4.GROUP // 8)


def as_words(rows: Tensor, word: torch.dtype = torch.int32) -> Tensor | None:
    """View bytes as integers, each row up to the end of its last word, if they start on words."""
    *sizes, width = rows.shape
    strides = [stride * (size > 1) for size, stride in zip(sizes, rows.stride(), strict=False)]
    edges = rows.data_ptr(), rows.storage_offset(), rows.untyped_storage().nbytes(), *strides
    if rows.stride(-1) != 1 or any(x % word.itemsize for x in edges):
        return None
    return rows.as_strided((*sizes, width + -width % word.itemsize), (*strides, 1)).view(word)


def in_words(codes: Tensor) -> Tensor:
    """Return MXFP4 rows as int32. They are copied only if they do not start on whole words."""
    if (words := as_words(codes)) is not None:
        return words
    return codes.clone(memory_format=torch.contiguous_format).view(torch.int32)


def scales_to_load(scales: Tensor | None, as_bytes: bool = False) -> View | None:
    """e8m0 goes as int32 if it can, since Triton prefetches no load of under 4 bytes.

    A row of 7 is then read with the spare byte that follows it.
    """
    if scales is None or scales.dtype != torch.float8_e8m0fnu:
        return small_view(scales)
    words = as_words(rows := scales.view(torch.uint8))
    return small_view(rows if words is None or as_bytes else words)


def scales_to_store(scales: Tensor | None) -> View | None:
    return small_view(scales if scales is None or scales.itemsize > 1 else scales.view(torch.uint8))


@triton.jit
def load_scale(
    scales: View,
    outer: Value,
    inner: Value,
    head: Value,
    group: Value,
    mask: Value,
    AT_MOST_FOUR: tl.constexpr = False,
) -> Value:
    """Return float32, from floats or from e8m0."""
    stored: tl.constexpr = scales.base.dtype.element_ty
    if stored == tl.int32:
        word = tl.load(at(scales, outer, inner, head, 0 if AT_MOST_FOUR else group // 4), mask, 0)
        scale = scale_in_word(word, group % 4)
    elif stored == tl.uint8:
        scale = _from_e8m0(tl.load(at(scales, outer, inner, head, group), mask, 0).to(tl.int32))
    else:
        scale = load_float(at(scales, outer, inner, head, group), mask)
    return scale


@triton.jit
def scale_in_word(word: Value, byte: Value) -> Value:
    return _from_e8m0(word >> byte * 8 & 0xFF)


@triton.jit
def _from_e8m0(exponent: Value) -> Value:
    return from_bits(tl.where(exponent == 0xFF, NAN_BITS, tl.maximum(exponent << 23, 1 << 22)))


@triton.jit
def store_scale(address: Value, scale: Value, mask: Value) -> None:
    """For e8m0, it must be a normal power of two."""
    if address.dtype.element_ty == tl.uint8:
        tl.store(address, (bits_of(scale) >> 23).to(tl.uint8), mask)
    else:
        store_float(address, scale, mask)


@triton.jit
def _bfloat16_product(a: Value, b: Value) -> Value:
    if INTERPRETED:  # noqa: SIM108 (this one is decided when compiling)
        product = narrowed(widened(a) * widened(b), tl.bfloat16)
    else:
        product = a * b
    return product


@triton.jit
def _two_codes(words: Value, FIRST: tl.constexpr) -> Value:
    """Return 2 ** -126 times the values of the nibbles FIRST and FIRST + 4, on a new axis.

    One multiplication moves the signs and the sizes of both to their places in a bfloat16.
    """
    spread: tl.constexpr = (1 << 12 | 1 << 6) >> FIRST % 2 * 4
    bits = (words >> FIRST // 2 * 8 & 0x000F000F << FIRST % 2 * 4) * spread & ~0x7E3F7E3F
    return tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def unscaled_mxfp4(words: Value) -> Value:
    """From int32 [n, m] to bfloat16 [n, m, 8].

    Each 8 channels come in the order 0, 4, 1, 5, 2, 6, 3, 7, which no dot product of two rows sees.
    """
    even = tl.join(_two_codes(words, 0), _two_codes(words, 2))
    odd = tl.join(_two_codes(words, 1), _two_codes(words, 3))
    tiny = tl.permute(tl.join(even, odd), (0, 1, 3, 4, 2))
    tiny = tl.reshape(tiny, [words.shape[0], words.shape[1], 8])
    return _bfloat16_product(tiny, narrowed(tl.cast(2.0**126, tl.float32), tl.bfloat16))


@triton.jit
def widened_mxfp4(words: Value, scales: Value) -> Value:
    """From int32 [n, m], with a float32 scale for each, to exact bfloat16 [n, 8 * m]."""
    values = _bfloat16_product(unscaled_mxfp4(words), narrowed(scales, tl.bfloat16)[:, :, None])
    return tl.reshape(values, [words.shape[0], 8 * words.shape[1]])


@triton.jit
def load_mxfp4(
    codes: View,
    scales: View,
    outer: Value,
    inner: Value,
    head: Value,
    mask: Value,
    places: Value,
    WIDTH: tl.constexpr,
) -> Value:
    """Take indices and a mask that broadcast to [n, 1], and an arange of words as [1, m].

    Return the words, and the scale of each.
    """
    words = tl.load(at(codes, outer, inner, head, places), mask & (places < WIDTH // 8), 0)
    groups = tl.minimum(places, WIDTH // 8 - 1) // WORDS_A_GROUP
    return words, load_scale(scales, outer, inner, head, groups, mask, WIDTH <= 128)


@triton.jit
def mxfp4_codes(x: Value) -> Value:
    """Return float32 [groups, 32] as uint8 [groups, 16], and the scales as [groups, 1]."""
    amax = from_bits(tl.max(size_bits(x, True), 1, keep_dims=True))
    scale = up_to_power_of_two(tl.maximum(amax, _LARGEST * 2.0**-126) * (1 / _LARGEST))
    x = tl.where(x == x, x, 0.0)
    size = tl.minimum(tl.abs(x) * from_bits((254 << 23) - bits_of(scale)), _LARGEST)
    # The step between neighbours is 0.5 below 2, then 1 below 4, and then 2.
    steps = tl.where(size < 2, size * 2, tl.where(size < 4, size, size * 0.5))
    codes = (bits_of(steps + ROUNDER) & 7) + tl.where(size < 2, 0, tl.where(size < 4, 2, 4))
    even, odd = tl.split(tl.reshape(codes | bits_of(x) >> 28 & 8, [x.shape[0], x.shape[1] // 2, 2]))
    return (even | odd << 4).to(tl.uint8), scale
