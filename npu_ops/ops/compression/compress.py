"""The compressor: pooling, norm, rope and the write to the cache, for prefill and for decode."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Written
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops._core.outputs import clone_if_aliased
from npu_ops.batch import Batch, Placement
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.ops.batch_inputs import as_table, check_capacity, describe_queries
from npu_ops.ops.compression.calls import CompressCall
from npu_ops.ops.kv_cache.packed_rows import WrittenCache, check_written_cache
from npu_ops.ops.kv_cache.packed_views import PackedViews
from npu_ops.ops.kv_cache.write import PAGE_SIZE, PAGES, empty_cache
from npu_ops.ops.kv_cache.write_packed import empty_packed_cache

_INPUTS = ("values", "logits", "position_bias", "norm_weight", "inv_freq")


def _check_parameters(args: Arguments, width: int) -> tuple[int, int]:
    """Return the ratio, and the channels of a projection."""
    device, floats = args.state.device, checks.WIDE_FLOAT_DTYPES
    checks.check_tensor("norm_weight", args.norm_weight, (width,), floats, device)
    checks.check_rank("position_bias", args.position_bias, 2, "[ratio, D or 2 * D]")
    checks.check_kind("position_bias", args.position_bias, floats, device)
    ratio, channels = args.position_bias.shape
    checks.check_size("position_bias", ratio, 1, checks.MAX_RATIO, "rows, one for each token")
    if channels not in (width, 2 * width):
        expected = f"{width} or {2 * width} columns, since the cache has {width} channels"
        checks.refuse("position_bias", expected, channels)
    checks.check_rank("inv_freq", args.inv_freq, 1, "[pairs]")
    checks.check_kind("inv_freq", args.inv_freq, floats, device)
    checks.check_size("inv_freq", args.inv_freq.shape[0], 0, width // 2, "pairs of channels")
    if args.hadamard and int(width).bit_count() != 1:
        checks.refuse("cache", "a power of two of channels, for hadamard", width)
    checks.check_not_negative("eps", args.eps)
    return ratio, channels


def _prepare(args: Arguments, outputs: Outputs) -> CompressCall:
    state, device = args.state, args.state.device
    cache = check_written_cache(args, device, "state")
    if cache.values.shape[2] != 1:
        checks.refuse("cache", "1 head", cache.values.shape[2])
    ratio, channels = _check_parameters(args, cache.width)
    checks.check_rank("state", state, 3, f"[pages, page_size, {2 * channels}]")
    checks.check_tensor("state", state, (*state.shape[:2], 2 * channels), [torch.float32], device)
    if args.values.ndim not in (2, 3):
        expected = f"shape [B, S, {channels}] or [T, {channels}]"
        checks.refuse("values", expected, list(args.values.shape))
    for name in ("values", "logits"):
        shape = *args.values.shape[:-1], channels
        checks.check_tensor(name, vars(args)[name], shape, FLOAT_DTYPES, device)

    inputs = clone_if_aliased([*cache, state], *(vars(args)[name] for name in _INPUTS))
    values, logits, position_bias, norm_weight, inv_freq = inputs
    if packed := values.ndim == 2:
        values, logits = values[None], logits[None]
    requests, queries = describe_queries(values, "TND" if packed else "BSND", args.query_lens)
    checks.check_tensor("key_lens", args.key_lens, (requests,), checks.INDEX_DTYPES, device)

    def pages(name: str, pool: Tensor, ratio: int) -> Placement:
        table, (count, size) = as_table(vars(args)[name], requests, device, name), pool.shape[:2]
        placement = Placement(count, size, False, table, args.key_lens, "key_lens", ratio, name)
        check_capacity(placement, name)
        return placement

    state_pages = pages("state_table", state, 1)
    tokens = Placement(requests, state_pages.capacity, False, None, args.key_lens, "key_lens")
    return CompressCall(
        Batch(requests, queries, tokens, True, None),
        values,
        logits,
        position_bias,
        norm_weight,
        inv_freq,
        state,
        state_pages,
        cache,
        pages("block_table", cache.values, ratio),
        args.eps,
        args.hadamard,
        args.use_ue8m0 or cache.needs_powers_of_two,
    )


@op(_prepare)
def compress(
    cache: WrittenCache,
    state: Written,
    values: Tensor,
    logits: Tensor,
    position_bias: Tensor,
    norm_weight: Tensor,
    inv_freq: Tensor,
    *,
    block_table: Integers,
    state_table: Integers,
    key_lens: Integers,
    query_lens: Integers | None = None,
    eps: float = 1e-6,
    hadamard: bool = False,
    use_ue8m0: bool = False,
    backend: str | None = None,
) -> None:
    """Add new tokens to DeepSeek-V4's compressor, and cache each entry that they finish.

    Entry j pools the tokens j * r to j * r + r - 1, with a softmax of `logits + position_bias` for
    each channel. If the projections have 2 * D channels, it pools the upper halves of those tokens
    and the lower halves of the r tokens before. It then takes an RMS norm, and rope at position
    j * r, all in float32. Any split of the tokens into calls gives the same entries.

    Args:
        cache: Receives the entries: floats [pages, page_size, 1, D], or `PackedViews`. They are
            stored as by `write_packed_cache`.
        state: float32 [pages, page_size, 2 * C]. It keeps each token's values and biased logits
            for later calls. To roll back, call again with a shorter `key_lens`.
        values, logits: The new tokens' two projections, as [B, S, C] or packed as [T, C], in
            bfloat16, float16 or float32. C is D or 2 * D.
        position_bias: [r, C], for each place in a group. Its length gives the ratio r.
        norm_weight: [D].
        inv_freq: [R / 2]. The last R channels take rope, in adjacent pairs.
        block_table: [B, pages]: the cache's pages, by entry // page_size.
        state_table: [B, pages]: the state's pages, by position // page_size. 0 or less means that
            a page is not kept, so page 0 is never used. The tokens of the unfinished entry need
            pages, both before the call and after it.
        key_lens: [B]: each request's tokens, the new ones included.
        query_lens: [B]: each request's new tokens. It is required for [T, C].
        eps: The RMS norm's.
        hadamard: Applies the transform of `indexer_prolog` last, for index keys.
        use_ue8m0: As for `write_packed_cache`.
        backend: Forces a back end.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@samples(compress, tolerance=1e-4)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    """V4's three compressors on packed rows, and then an int8 cache and floats of an odd width."""
    odd, (codes, scales) = sampler.size(19, multiple=2), empty_cache(128, torch.int8, 1)
    assert scales is not None
    for cache, width, ratio, series in (
        (empty_packed_cache("flashmla_v4"), 512, 4, 2),
        (empty_packed_cache("ascend_v4"), 512, 128, 1),
        (empty_packed_cache("mxfp4_index"), 128, 4, 2),
        (PackedViews(codes, scales, None), 128, 4, 2),
        (torch.zeros(PAGES, PAGE_SIZE, 1, odd), odd, 3, sampler.pick(2, 1)),
    ):
        channels, dtype = series * width, sampler.pick(*reversed(FLOAT_DTYPES))
        tokens = (3, 14) if width == odd else (42,)
        parameters = sampler.normal(ratio, channels), sampler.normal(width)
        inv_freq = sampler.normal(min(32, width // 2)).abs()
        inputs = *sampler.normal(2, *tokens, channels, dtype=dtype), *parameters, inv_freq
        query_lens = torch.tensor(sampler.lengths(14, 0, 5, most=14))
        yield dict(zip(_INPUTS, inputs, strict=True)) | {
            "cache": cache,
            "state": sampler.normal(5, PAGE_SIZE, 2 * channels),
            "block_table": torch.tensor([[3], [0], [2]]),
            "state_table": torch.tensor([[3, 1, 4], [0, 0, 0], [2, -1, -1]]),
            "query_lens": query_lens * torch.tensor([1, 0, 1]),
            "key_lens": query_lens + torch.tensor([126, 7, 0]),
            "eps": 1e-5,
            "hadamard": width == 128,
            "use_ue8m0": width == 128,
        }
