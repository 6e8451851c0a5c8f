"""The indexer's prolog: from its three projections to its inputs, and the keys into the cache."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Written
from npu_ops._core.checks import MAX_HEADS, MAX_WIDTH, Integers
from npu_ops._core.op import Arguments, Out, Outputs, Sample, Sampler, op, samples
from npu_ops._core.outputs import check_no_repeats, clone_if_aliased
from npu_ops.formats.keys import FLOAT_DTYPES, QUANTISED_DTYPES, STORED_DTYPES
from npu_ops.ops.attention.inputs import check_scaled_if_codes
from npu_ops.ops.indexer.calls import PrologCall
from npu_ops.ops.kv_cache.write import SLOTS, as_scale_cache, empty_cache

_INPUTS = ("query", "key", "weights", "cos", "sin", "norm_weight", "norm_bias", "slots")
_OUTPUTS = ("query_out", "query_scale", "weights_out")


def _prepare(args: Arguments, outputs: Outputs) -> PrologCall:
    written = [vars(args)[name] for name in ("key_cache", "key_scale_cache", *_OUTPUTS)]
    inputs = clone_if_aliased(written, *(vars(args)[name] for name in _INPUTS))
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
    if args.hadamard and int(width).bit_count() != 1:
        checks.refuse("query", "a power of two of channels a head, for hadamard", width)
    checks.check_not_negative("eps", args.eps)
    scale_cache = _check_caches(args.key_cache, args.key_scale_cache, width, device)
    _check_outputs(written[2:], query, args.key_cache.dtype)

    tokens = math.prod(leading)
    return PrologCall(
        query=query.reshape(tokens, heads, width),
        key=key.reshape(tokens, width),
        weights=weights.reshape(tokens, heads),
        cos=cos.reshape(tokens, pairs),
        sin=sin.reshape(tokens, pairs),
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        key_cache=args.key_cache,
        key_scale_cache=scale_cache,
        slots=slots.reshape(tokens),
        query_out=args.query_out.view(tokens, heads, width),
        query_scale=None if scale_cache is None else args.query_scale.view(tokens, heads),
        weights_out=args.weights_out.view(tokens, heads),
        interleaved=args.interleaved,
        rope_last=args.rope_last,
        hadamard=args.hadamard,
        power_of_two=args.use_ue8m0,
        eps=args.eps,
    )


def _check_caches(
    cache: Tensor, scales: Tensor | None, width: int, device: torch.device
) -> Tensor | None:
    checks.check_rank("key_cache", cache, 4, "[pages, page_size, 1, D]")
    checks.check_tensor("key_cache", cache, (*cache.shape[:2], 1, width), STORED_DTYPES, device)
    check_no_repeats("key_cache", cache)
    check_scaled_if_codes("key_cache", cache, "key_scale_cache", scales)
    if scales is None:
        return None
    grouped = as_scale_cache("key_scale_cache", scales, cache)
    checks.check_size("key_scale_cache", grouped.shape[-1], 1, 1, "scale a key")
    return grouped


def _check_outputs(outs: list[Tensor | None], query: Tensor, dtype: torch.dtype) -> None:
    """They are the public function's own, unless the registered op is called directly."""
    kinds = [(query.shape, dtype)] + [(query.shape[:-1], torch.float32)] * 2
    for name, out, (shape, kind) in zip(_OUTPUTS, outs, kinds, strict=True):
        needed = name != "query_scale" or dtype in QUANTISED_DTYPES
        checks.check_tensor(name, out, shape, (kind,), query.device)
        if (out is not None) != needed or (out is not None and not out.is_contiguous()):
            checks.refuse(name, "a contiguous tensor" if needed else "None", checks.shown(out))


def _new_outputs(
    query: Tensor, key_cache: Tensor, key_scale_cache: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The schema takes its outputs as arguments, since an op that writes can return nothing."""
    weights = query.new_empty(query.shape[:-1], dtype=torch.float32)
    scale = None if key_scale_cache is None else torch.empty_like(weights)
    return query.new_empty(query.shape, dtype=key_cache.dtype), scale, weights


@op(
    _prepare,
    out=Out(("query_out", "query_scale?", "weights_out"), allocate=_new_outputs),
    schema_order=f"key_cache key_scale_cache {' '.join(_OUTPUTS + _INPUTS)} interleaved rope_last "
    "hadamard use_ue8m0",
)
def indexer_prolog(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    key_cache: Written,
    key_scale_cache: Written | None,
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
        cos, sin: [T, R / 2], for R channels that take rope: one entry for each pair. transformers
            repeats each entry, so pass the first half of its tensors.
        norm_weight, norm_bias: [D].
        key_cache: [pages, page_size, 1, D]. Its dtype chooses int8, float8_e4m3fn or plain floats.
        key_scale_cache: [pages, page_size, 1] for a quantised cache; None for floats.
        slots: [T], as for `write_cache`.
        eps: The LayerNorm's.
        interleaved: Rope pairs channels (2i, 2i + 1), and not (i, i + R / 2).
        rope_last: The last R channels take rope, and not the first.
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


@samples(indexer_prolog, tolerance=1e-4)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    for dtype in (*QUANTISED_DTYPES, torch.float32):
        for switched in (False, True):
            heads, width = sampler.size(4), sampler.pick(128, 2, 16)
            normal = partial(sampler.normal, dtype=sampler.pick(*FLOAT_DTYPES))
            angles, (cache, scales) = normal(5, width // 4), empty_cache(width, dtype, 1)
            inputs: tuple[Tensor, ...] = normal(5, heads, width), normal(5, width), normal(5, heads)
            inputs += angles.cos(), angles.sin(), *normal(2, width), torch.tensor(SLOTS)
            sample: Sample = dict(zip(_INPUTS, inputs, strict=True))
            sample |= {"key_cache": cache, "key_scale_cache": scales, "eps": 1e-5}
            sample |= {"interleaved": switched, "rope_last": switched}
            yield sample | {"hadamard": sampler.pick(True, False)}
