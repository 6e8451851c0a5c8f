"""Quantisation in NumPy, by searching each format's values. Shares no code with npu_ops."""

import itertools

import numpy as np

F = np.float32
LARGEST = {"int8": 127, "e4m3": 448, "e5m2": 57344, "hifloat8": 32768}


def _ieee_sizes(mantissa_bits, bias):
    exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
    whole = np.where(exponent > 0, mantissa + (1 << mantissa_bits), mantissa)
    return whole * 2.0 ** (np.maximum(exponent, 1) - bias - mantissa_bits)


def _hifloat8_sizes():
    sizes = [0.0] + [2.0**power for power in range(-22, -15)]
    # In the order of the codes: the powers of two, and the steps into which each is cut.
    bands = [([0], 8), ([1, -1], 8), ([2, 3, -2, -3], 8)]
    bands += [([4, 5, 6, 7, -4, -5, -6, -7], 4), ([*range(8, 16), *range(-8, -16, -1)], 2)]
    for powers, steps in bands:
        sizes += [2.0**power * (1 + step / steps) for power in powers for step in range(steps)]
    return np.array(sizes)


def values(name):
    """float64 [256]: what each byte means."""
    if name == "int8":
        return np.arange(256).astype(np.int8).astype(float)
    if name == "hifloat8":
        sizes = np.where(_hifloat8_sizes() > 32768, np.inf, _hifloat8_sizes())
        return np.concatenate([sizes, [np.nan], -sizes[1:]])
    sizes = _ieee_sizes(3, 7) if name == "e4m3" else _ieee_sizes(2, 15)
    special = [np.nan] if name == "e4m3" else [np.inf, np.nan, np.nan, np.nan]
    sizes[-len(special) :] = special
    return np.concatenate([sizes, -sizes])


@np.errstate(invalid="ignore")  # signalling NaN
def encode(x, name, largest=None):
    """The nearest code, saturating. Ties go to the even code; for hifloat8, away from zero."""
    table = values(name)[:128]
    codes = np.argsort(table)[: np.isfinite(table).sum()]
    size = np.minimum(np.abs(np.nan_to_num(x.astype(float))), largest or LARGEST[name])
    above = np.searchsorted(table[codes], size)
    low, high = codes[np.maximum(above - 1, 0)], codes[above]
    twice, middle = 2 * size, table[low] + table[high]
    up = (twice > middle) | (twice == middle) & ((high % 2 == 0) | (name == "hifloat8"))
    code, negative = np.where(up, high, low), np.signbit(x)
    if name == "int8":
        code = np.where(negative, -code, code)
    else:
        code = code + 128 * (negative & ((code > 0) | (name != "hifloat8")))
    nan = {"int8": 0, "hifloat8": 0x80}.get(name, 0x7F)
    return np.where(np.isnan(x), nan, code).astype(np.uint8)


def _by_block(x, rows, columns, rule):
    """rule(block) gives (the values to round, the scale)."""
    *leading, m, n = x.shape
    quotients, scales = np.zeros_like(x), np.zeros((*leading, -(-m // rows), -(-n // columns)), F)
    for *at, i, j in itertools.product(*map(range, scales.shape)):
        block = (*at, slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns))
        with np.errstate(all="ignore"):
            quotients[block], scales[(*at, i, j)] = rule(x[block])
    return quotients, scales


def block_quant(x, rows, columns, name, min_scale=0, largest=None):
    def rule(block):
        scale = np.abs(block[np.isfinite(block)]).max(initial=F(0)) / F(largest or LARGEST[name])
        scale = min(scale, F(1 / min_scale)) if min_scale else scale
        return block / scale if scale else np.where(np.isfinite(block), block * 0, block), scale

    quotients, scales = _by_block(x.float().numpy(), rows, columns, rule)
    return encode(quotients, name, largest), scales


def per_token(x, columns, fine_grained=False, power_of_two=False):
    def rule(block):
        if not np.isfinite(block).all():
            return np.nan, np.nan
        shrink = F(2**-32 if np.abs(block).max() > 2.0**100 else 1)
        block = block * shrink
        m = max(np.abs(block).max(), F(1e-10)) * F(7 if fine_grained else 1)
        if not power_of_two:
            return block * F(448) / m, m / F(448) / shrink
        fraction, power = np.frexp(max(m / F(448), F(1e-10)))
        scale = F(2.0 ** (power - 1 if fraction == 0.5 else power))
        return block / scale, scale / shrink

    quotients, scales = _by_block(x.float().numpy(), 1, columns, rule)
    return encode(quotients, "e4m3"), scales
