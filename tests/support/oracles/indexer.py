"""The contracts in NumPy and plain Python. Shares no code with npu_ops."""

import math

import numpy as np


def _array(tensor):
    return tensor.double().numpy()


def _fma32(a, b, c):
    """a * b + c, rounded once to fp32."""
    product, c = a.astype(np.float64) * b, c.astype(np.float64)  # the product is exact
    total = product + c
    # Rounding the fp64 sum to odd keeps a second rounding, to fp32, from changing the result.
    late = total - product
    error = (product - (total - late)) + (c - late)
    inexact_and_even = (error != 0) & np.isfinite(error) & (total.view(np.int64) % 2 == 0)
    odd = np.nextafter(total, np.copysign(np.inf, error))
    return np.where(inexact_and_even, odd, total).astype(np.float32)


def visible(request, causal=True):
    """bool [queries, keys]."""
    queries, keys = len(request.query), len(request.key)
    sees = np.zeros((queries, keys), bool)
    for i in range(queries):
        start, end = (0, keys) if request.ranges is None else request.ranges[i].tolist()
        if causal:
            end = min(end, max(0, keys - queries + i + 1))
        sees[i, start:end] = True
    return sees


@np.errstate(all="ignore")
def scores(request, causal=True, rounding="fp32"):
    """fp32 [queries, keys], -inf where hidden. For int8, the documented bits of the C++ kernels."""
    dots = (_array(request.query) @ _array(request.key).T).astype(np.float32)
    activations = np.maximum(dots, np.float32(0))
    weights = _array(request.weights).astype(np.float32)
    if request.query_scale is not None:
        weights = weights * _array(request.query_scale).astype(np.float32)
    if rounding == "ascend":
        weights = weights.astype(np.float16).astype(np.float32)
        activations = (activations / 2048).astype(np.float16).astype(np.float32) * 2048

    total = np.zeros((len(request.query), len(request.key)), np.float32)
    for head in range(weights.shape[1]):
        total = _fma32(weights[:, head, None], activations[:, head], total)
    if request.key_scale is not None:
        total = total * _array(request.key_scale).astype(np.float32)
    return np.where(visible(request, causal), total, np.float32(-np.inf))


def top(row, k, candidates=None, in_order=True):
    """The positions of the best k among `candidates`, padded with -1."""
    values = row.tolist()
    candidates = range(len(values)) if candidates is None else list(map(int, candidates))
    best = sorted(
        candidates, key=lambda j: (1, 0, j) if math.isnan(values[j]) else (0, -values[j], j)
    )
    best = best[:k] if in_order else sorted(best[:k])
    return best + [-1] * (k - len(best))
