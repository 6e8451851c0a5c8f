"""Casts, products and the quantisers' arithmetic.

Triton's interpreter gets bfloat16 and fp8 wrong, so there they are computed from their bits.
"""

import triton
import triton.language as tl

from npu_ops.backends.triton.views import Value

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def bits_of(x: Value) -> Value:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: Value) -> Value:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widened(x: Value) -> Value:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = from_bits(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    elif INTERPRETED and x.dtype == tl.float8e5:
        wide = (x.to(tl.int8, bitcast=True).to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif INTERPRETED and x.dtype == tl.float8e4nv:
        code = x.to(tl.int8, bitcast=True).to(tl.int32)
        wide = from_bits((code >> 7 << 31) | (code & 0x7F) << 20) * 2.0**120
        wide = tl.where((code & 0x7F) == 0x7F, float("nan"), wide)
    else:
        wide = x
    return wide.to(tl.float32)


@triton.jit
def narrowed(x: Value, dtype: tl.constexpr) -> Value:
    """Round float32 to a float dtype of 16 bits or more."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = tl.where(x == x, bits_of(x), NAN_BITS)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def load_float(address: Value, mask: Value) -> Value:
    return widened(tl.load(address, mask, other=0.0))


@triton.jit
def store_float(address: Value, x: Value, mask: Value) -> None:
    tl.store(address, narrowed(x, address.dtype.element_ty), mask)


@triton.jit
def dot(a: Value, b: Value, total: Value = None, FAST: tl.constexpr = False) -> Value:
    """Exact for int8, and with float32's precision otherwise, unless it may be FAST."""
    if a.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif INTERPRETED:
        total = tl.dot(widened(a), widened(b), total)
    elif a.dtype == tl.float8e4nv and not FAST:  # fp8 tensor cores keep about 14 bits of a sum
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def hadamard(x: Value, LOG_WIDTH: tl.constexpr) -> Value:
    signs = (1 - 2 * tl.arange(0, 2))[None, :, None].to(tl.float32)
    for level in tl.static_range(LOG_WIDTH):
        pairs = tl.reshape(x, [x.numel >> level + 1, 2, 1 << level])
        sums = tl.sum(pairs, 1, keep_dims=True)
        differences = tl.sum(pairs * signs, 1, keep_dims=True)
        x = tl.reshape(tl.where(signs > 0, sums, differences), x.shape)
    return x * 2.0 ** (-LOG_WIDTH / 2)


@triton.jit
def divided(x: Value, divisor: Value) -> Value:
    """Triton's own `/` is approximate."""
    x, divisor = tl.broadcast(x, tl.cast(divisor, tl.float32))
    return tl.div_rn(x, divisor)


@triton.jit
def quotient(x: Value, divisor: Value) -> Value:
    """`divided` in three instructions: a product with the reciprocal, corrected by its remainder.

    The divisor must be far from float32's limits. A quotient too small for any code may be off.
    """
    if INTERPRETED:  # its fma rounds twice
        result = divided(x, divisor)
    else:
        inverse = divided(tl.full(divisor.shape, 1.0, tl.float32), divisor)
        rough = x * inverse
        # These signs keep -0.0, and `* -1.0` because Triton negates by subtracting from 0.
        result = tl.fma(tl.fma(rough, divisor, x * -1.0), inverse * -1.0, rough)
    return result


@triton.jit
def saturated_quotient(x: Value, scale: Value, largest: Value) -> Value:
    """For any x and finite scale. A scale of 0 divides as 1."""
    shift = tl.where(scale < 2.0**-60, 2.0**64, tl.where(scale > 2.0**60, 2.0**-64, 1.0))
    shift, divisor = tl.where(scale == 0, 1.0, shift), tl.where(scale == 0, 1.0, scale * shift)
    x = tl.minimum(x * shift, divisor * largest, propagate_nan=tl.PropagateNan.ALL)
    return quotient(tl.maximum(x, divisor * -largest, propagate_nan=tl.PropagateNan.ALL), divisor)


@triton.jit
def size_bits(x: Value, FINITE_ONLY: tl.constexpr) -> Value:
    """Integers in the order of |x|, with NaN above infinity."""
    sizes = bits_of(x) & 0x7FFFFFFF
    if FINITE_ONLY:
        sizes = tl.where(sizes < INFINITY_BITS, sizes, 0)
    return sizes


@triton.jit
def up_to_power_of_two(size: Value) -> Value:
    return from_bits((bits_of(size) + 0x7FFFFF) & INFINITY_BITS)


@triton.jit
def to_codes(x: Value, dtype: tl.constexpr) -> Value:
    """Round what is within range to int8 or fp8. NaN becomes 0 or 0x7F."""
    if dtype == tl.int8:
        codes = bits_of(tl.where(x == x, x, 0.0) + ROUNDER).to(tl.int8)
    elif INTERPRETED:
        codes = _fp8_from_bits(x, dtype.fp_mantissa_width, dtype.exponent_bias)
        codes = tl.where(x == x, codes, 0x7F).to(tl.int8).to(dtype, bitcast=True)
    else:
        codes = x.to(dtype)
    return codes


@triton.jit
def _fp8_from_bits(x: Value, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> Value:
    size, dropped = size_bits(x, False), 23 - MANTISSA
    normal = (size + (1 << dropped - 1) - 1 + (size >> dropped & 1)) >> dropped
    subnormal = bits_of(tl.abs(x) * 2.0 ** (BIAS - 1 + MANTISSA) + ROUNDER)
    code = tl.where(tl.abs(x) < 2.0 ** (1 - BIAS), subnormal, normal - (127 - BIAS << MANTISSA))
    return (code | bits_of(x) >> 31 << 7).to(tl.int8)


@triton.jit
def deepseek_codes(x: Value, dtype: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> Value:
    """Return the codes of each row of x, and its scale as [rows, 1]."""
    largest: tl.constexpr = 127.0 if dtype == tl.int8 else 448.0
    amax = from_bits(tl.max(size_bits(x, True), 1, keep_dims=True))
    scale = divided(tl.maximum(amax, 1e-4), largest)
    if POWER_OF_TWO:
        scale = up_to_power_of_two(scale)
    return to_codes(saturated_quotient(x, scale, largest), dtype), scale
