"""The cache's codecs and attention in NumPy, a row at a time."""

import numpy as np
import torch

F = np.float32
SIGNS = np.array([1 if c == "+" else -1 for c in "+-+-++-+--+-++-+--+-+--+-++-+--+"], F)
HALVES = {
    "tq3": ([0.2451, 0.7560, 1.3439, 2.1519], [0.5005, 1.0500, 1.7479]),
    "tq4": (
        [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
        [0.2582, 0.5224, 0.7995, 1.0993, 1.4371, 1.8435, 2.4008],
    ),
}


def butterflies(u):
    lanes = np.arange(32)
    for gap in (1, 2, 4, 8, 16):
        u = np.where(lanes & gap, u[lanes ^ gap] - u, u + u[lanes ^ gap])
    return u


def encode_row(x, mode):
    x = np.asarray(x, F)
    if mode == "int8":
        low, spread = x.min(), abs(x.max() - x.min())
        steps = ((x - low) / spread * F(255) - F(128) if spread else 0 * x).astype(np.float64)
        codes = (np.sign(steps) * np.floor(abs(steps) + 0.5)).astype(np.int8)
        return (
            codes.tobytes()
            + np.array([spread / F(255), low + F(128) * spread / F(255)], "<f4").tobytes()
        )
    bits, half, row = int(mode[2]), np.array(HALVES[mode][1], F), b""
    for block in np.pad(x, (0, -len(x) % 32)).reshape(-1, 32):
        size = max(np.sqrt(np.cumsum(block * block)[-1] / F(32)), F(1e-10))
        rotated = butterflies(block * (F(1) / size) * SIGNS) * F(32**-0.5)
        indices = (np.r_[-half, F(0), half] < rotated[:, None]).sum(1)
        stream = sum(int(index) << bits * i for i, index in enumerate(indices))
        row += size.astype("<f2").tobytes() + stream.to_bytes(4 * bits, "little")
    return row


def decode_row(row, mode, width):
    if mode == "int8":
        scale, bias = np.frombuffer(row[width:], "<f4")
        return np.frombuffer(row[:width], np.int8) * scale + bias
    bits, half, blocks = int(mode[2]), np.array(HALVES[mode][0], F), []
    for start in range(0, len(row), 2 + 4 * bits):
        stream = int.from_bytes(row[start + 2 : start + 2 + 4 * bits], "little")
        centroids = np.r_[-half[::-1], half][[stream >> bits * i & 2**bits - 1 for i in range(32)]]
        size = F(np.frombuffer(row[start : start + 2], "<f2")[0])
        blocks.append(butterflies(centroids) * (SIGNS * F(32**-0.5)) * size)
    return np.concatenate(blocks)[:width]


def through(values, mode):
    """Return the stored bytes of [n, heads, width], and what they decode to."""
    rows = [encode_row(row, mode) for row in values.float().flatten(0, 1).numpy()]
    decoded = np.array([decode_row(row, mode, values.shape[2]) for row in rows], F)
    return b"".join(rows), torch.from_numpy(decoded).view(values.shape)


def attention(query, key, value, scale=None, causal=True):
    q, k, v = (each.double().numpy() for each in (query, key, value))
    out, group = np.zeros_like(q), q.shape[1] // k.shape[1]
    for token, head in np.ndindex(q.shape[:2]):
        seen = len(k) - (len(q) - 1 - token) * causal
        logits = (
            k[:seen, head // group]
            @ q[token, head]
            * (q.shape[2] ** -0.5 if scale is None else scale)
        )
        weights = np.exp(logits - logits.max(initial=-np.inf))
        out[token, head] = weights @ v[:seen, head // group] / max(weights.sum(), 1)
    return torch.from_numpy(out)
