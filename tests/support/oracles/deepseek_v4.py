"""DeepSeek-V4's formulas and byte layouts, in float64 and plain Python."""

import math
import struct

import torch

from support.oracles.writers import rotated

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def entries(values, logits, bias, gain, inv_freq, eps=1e-6, hadamard=False):
    """One request's projections [tokens, series * width] -> [tokens // ratio, width]."""
    ratio, width = len(bias), len(gain)
    finished = []
    for start in range(0, len(values) - ratio + 1, ratio):
        members = [(t, slice(-width, None)) for t in range(start, start + ratio)]
        if values.shape[1] > width and start > 0:
            members += [(t, slice(width)) for t in range(start - ratio, start)]
        u = torch.stack([values[t, half].double() for t, half in members])
        z = torch.stack([logits[t, half].double() + bias[t % ratio, half] for t, half in members])
        weights = (z - z.amax(0)).exp()
        mean = (u * weights).sum(0) / weights.sum(0)
        normed = gain.double() * mean / (mean.square().mean() + eps).sqrt()
        angles = (start * inv_freq.float()).double()[None]  # the model's angles are float32
        finished.append(
            rotated(normed[None, None], angles.cos(), angles.sin(), True, True, hadamard)
        )
    return torch.cat([torch.zeros(0, 1, width).double(), *finished])[:, 0]


def attention(query, rows, scale, sinks=None):
    """[heads, width] over [rows, width] -> the output, and the log-sum-exp without the sinks."""
    weights = (query.double() @ rows.double().T * scale).exp()
    total = weights.sum(1) + (0 if sinks is None else sinks.double().exp())
    return (weights @ rows.double() / total[:, None]).nan_to_num(), weights.sum(1).log()


def _exponent(amax, largest):
    return math.ceil(math.log2(amax / largest))


def mxfp4(row):
    """Floats -> (the values' bytes, the scales' bytes)."""
    codes, scales = [], []
    for group in (row[i : i + 32] for i in range(0, len(row), 32)):
        amax = max([abs(x) for x in group if math.isfinite(x)] + [6 * 2.0**-126])
        scales.append(127 + (power := _exponent(amax, 6)))
        for x in group:
            size = min(abs(x) / 2.0**power, 6)
            code = min(range(8), key=lambda code: (abs(E2M1[code] - size), code % 2))
            codes.append(0 if math.isnan(x) else code + 8 * (math.copysign(1, x) < 0))
    return bytes(a + 16 * b for a, b in zip(codes[::2], codes[1::2], strict=True)), bytes(scales)


def from_mxfp4(values, scales):
    sizes = torch.tensor(E2M1 + [-x for x in E2M1], dtype=torch.float64)
    decoded = torch.stack([sizes[(values % 16).long()], sizes[(values // 16).long()]], -1)
    powers = scales.view(torch.uint8).double()
    factors = (2 ** (powers - 127)).where(powers < 255, math.nan)
    return decoded.flatten(-2) * factors.repeat_interleave(32, -1)


def fp8_row(row):
    """512 floats -> (448 values, 7 scales, 64 channels of rope), each as bytes."""
    codes, scales = b"", b""
    for group in (row[i : i + 64] for i in range(0, 448, 64)):
        power = _exponent(max(*map(abs, group), 1e-4), 448)
        scaled = torch.tensor(group).div(2.0**power).to(torch.float8_e4m3fn)
        codes, scales = codes + bytes(scaled.view(torch.uint8)), scales + bytes([127 + power])
    rope = torch.tensor(row[448:]).bfloat16().tolist()
    return codes, scales, b"".join(struct.pack("<f", x)[2:] for x in rope)


def page(format, rows):
    """Lists of floats -> the bytes of the page that holds them, with 0 for padding."""
    if format == "mxfp4_index":
        values, scales = zip(*map(mxfp4, rows), strict=True)
        return b"".join(values + scales)
    parts = list(map(fp8_row, rows))
    if format == "ascend_v4":
        return b"".join(rope + codes + scales + bytes(57) for codes, scales, rope in parts)
    bodies = [codes + rope for codes, _, rope in parts]
    return b"".join(bodies + [scales + bytes(1) for _, scales, _ in parts])


def decoded(cache):
    """A tensor of floats, or the parts of a quantised one -> float64."""
    if torch.is_tensor(cache):
        return cache.double()
    values, scales, rope = cache
    if values.dtype == torch.uint8:
        main = from_mxfp4(values, scales)
    else:
        scales = scales.float().double().view(*values.shape[:-1], -1)
        main = values.double() * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
    return main if rope is None else torch.cat([main, rope.double()], -1)
