"""indexer_prolog."""

import math
from typing import Any

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.formats.keys import DTYPES as FLOATS
from npu_ops.ops.attention.calls import PrologCall
from npu_ops.ops.attention.inputs import CODES, check_scaled_if_codes
from npu_ops.ops.indexer.inputs import MAX_HEADS, MAX_WIDTH
from npu_ops.ops.kv_cache.write import as_scale_cache


def indexer_prolog(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    key_cache: Tensor,
    key_scale_cache: Tensor | None,
    slots: Integers,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
    rope_last: bool = False,
    hadamard: bool = True,
    use_ue8m0: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Turn the indexer's three projections into its inputs, and cache the keys.

    The key takes a LayerNorm. Then query and key take rope, a Hadamard transform and the
    quantisation of `write_quantised_cache`, all in float32. T may be several axes, such as B, S.

    Args:
        query: [T, N, D].
        key: [T, D] or [T, 1, D].
        weights: [T, N].
        cos, sin: [T, R / 2], for R channels that turn: one entry for each pair. transformers
            repeats each entry, so pass the first half of its tensors.
        norm_weight, norm_bias: [D].
        key_cache: [pages, page_size, 1, D]. Its dtype chooses int8, float8_e4m3fn or plain floats.
        key_scale_cache: [pages, page_size, 1] for codes; None for floats.
        slots: [T], as for `write_cache`.
        eps: The LayerNorm's.
        interleaved: Rope pairs channels (2i, 2i + 1), and not (i, i + R / 2).
        rope_last: The last R channels turn, and not the first.
        hadamard: Spreads outliers without changing dot products. D must be a power of two.
        use_ue8m0: Rounds each scale up to a power of two.
        backend: Forces a back end.

    Returns:
        For `lightning_indexer`: the query in the cache's dtype; its float32 scale [T, N], or None
        for floats; and float32 weights, times (N * D) ** -0.5.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    shape = checks.as_tensor("query", query).shape
    dtype = checks.as_tensor("key_cache", key_cache).dtype
    codes, scaled = (
        query.new_empty(shape, dtype=dtype),
        query.new_empty(shape[:-1], dtype=torch.float32),
    )
    query_scale = None if key_scale_cache is None else torch.empty_like(scaled)
    _op(
        key_cache,
        checks.as_optional_tensor("key_scale_cache", key_scale_cache),
        codes,
        query_scale,
        scaled,
        query,
        checks.as_tensor("key", key),
        checks.as_tensor("weights", weights),
        checks.as_tensor("cos", cos),
        checks.as_tensor("sin", sin),
        checks.as_tensor("norm_weight", norm_weight),
        checks.as_tensor("norm_bias", norm_bias),
        checks.as_tensor("slots", checks.as_integers("slots", slots, query)),
        checks.as_flag("interleaved", interleaved),
        checks.as_flag("rope_last", rope_last),
        checks.as_flag("hadamard", hadamard),
        checks.as_flag("use_ue8m0", use_ue8m0),
        checks.as_real("eps", eps),
        dispatch.as_backend_name(backend),
    )
    return codes, query_scale, scaled


def _prolog(run: Run, key_cache: Tensor, scale_cache: Tensor | None, *given: Any) -> None:
    outs, inputs, (*flags, eps, backend) = given[:3], given[3:11], given[11:]
    query, key, weights, cos, sin, norm_weight, norm_bias, slots = inputs
    checks.check_least_rank("query", query, 3, "[T, N, D]")
    *leading, heads, width = query.shape
    device, floats = query.device, checks.WIDE_FLOAT_DTYPES
    checks.check_kind("query", query, floats, device)
    checks.check_size("query", heads, 1, MAX_HEADS, "heads")
    checks.check_size("query", width, 1, MAX_WIDTH, "channels a head")
    key_shape = (*leading, 1, width) if key.ndim == query.ndim else (*leading, width)
    checks.check_tensor("key", key, key_shape, floats, device)
    checks.check_tensor("weights", weights, (*leading, heads), floats, device)
    pairs = cos.shape[-1] if cos.ndim else 0
    checks.check_size("cos", pairs, 0, width // 2, "entries a token, one for each pair of channels")
    checks.check_tensor("cos", cos, (*leading, pairs), floats, device)
    checks.check_tensor("sin", sin, (*leading, pairs), floats, device)
    checks.check_tensor("norm_weight", norm_weight, (width,), floats, device)
    checks.check_tensor("norm_bias", norm_bias, (width,), floats, device)
    checks.check_tensor("slots", slots, tuple(leading), checks.INDEX_DTYPES, device)
    interleaved, rope_last, hadamard, use_ue8m0 = flags
    if hadamard and int(width).bit_count() != 1:
        checks.refuse("query", "a power of two of channels a head, for hadamard", width)
    if not 0 <= eps < math.inf:
        checks.refuse("eps", "a finite number of 0 or more", eps)
    scale_cache = _check_caches(key_cache, scale_cache, width, device)
    _check_outputs(outs, query, key_cache.dtype)

    tokens, caches = math.prod(leading), [key_cache, scale_cache]
    query, key, weights, cos, sin, norm_weight, norm_bias, slots = library.apart_from(
        [*caches, *outs], *inputs
    )
    codes, query_scale, weights_out = outs
    call = PrologCall(
        query.reshape(tokens, heads, width),
        key.reshape(tokens, width),
        weights.reshape(tokens, heads),
        cos.reshape(tokens, pairs),
        sin.reshape(tokens, pairs),
        norm_weight,
        norm_bias,
        key_cache,
        scale_cache,
        slots.reshape(tokens),
        codes.view(tokens, heads, width),
        None if query_scale is None else query_scale.view(tokens, heads),
        weights_out.view(tokens, heads),
        interleaved,
        rope_last,
        hadamard,
        use_ue8m0,
        eps,
    )
    run("indexer_prolog", call, backend)


def _check_caches(
    cache: Tensor, scales: Tensor | None, width: int, device: torch.device
) -> Tensor | None:
    checks.check_rank("key_cache", cache, 4, "[pages, page_size, 1, D]")
    checks.check_tensor("key_cache", cache, (*cache.shape[:2], 1, width), CODES + FLOATS, device)
    library.check_no_repeats("key_cache", cache)
    check_scaled_if_codes("key_cache", cache, "key_scale_cache", scales)
    if scales is None:
        return None
    grouped = as_scale_cache("key_scale_cache", scales, cache)
    checks.check_size("key_scale_cache", grouped.shape[-1], 1, 1, "scale a key")
    return grouped


def _check_outputs(outs: tuple[Tensor | None, ...], query: Tensor, dtype: torch.dtype) -> None:
    """They are the public function's own, unless the registered op is called directly."""
    kinds = [(query.shape, dtype)] + [(query.shape[:-1], torch.float32)] * 2
    for name, out, (shape, kind) in zip(_OUTPUTS, outs, kinds, strict=True):
        needed = name != "query_scale" or dtype in CODES
        checks.check_tensor(name, out, shape, (kind,), query.device)
        if (out is not None) != needed or (out is not None and not out.is_contiguous()):
            checks.refuse(name, "a contiguous tensor" if needed else "None", checks.shown(out))


_OUTPUTS = ("query_out", "query_scale", "weights_out")
_op = library.register(
    "indexer_prolog",
    "Tensor(a!) key_cache, Tensor(b!)? key_scale_cache, Tensor(c!) query_out, "
    "Tensor(d!)? query_scale, Tensor(e!) weights_out, Tensor query, Tensor key, Tensor weights, "
    "Tensor cos, Tensor sin, Tensor norm_weight, Tensor norm_bias, Tensor slots, "
    "bool interleaved=False, bool rope_last=False, bool hadamard=True, bool use_ue8m0=False, "
    "float eps=1e-6, str? backend=None",
    "()",
    _prolog,
)
