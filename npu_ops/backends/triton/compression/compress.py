"""The compressor, in two launches: the first pools and only reads, and the second writes."""

import torch
import triton.language as tl

from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton.compression.pooling import pool
from npu_ops.backends.triton.compression.tokens import Tokens
from npu_ops.backends.triton.compression.writing import Norm, write
from npu_ops.backends.triton.dependent_launch import dependent_launch
from npu_ops.backends.triton.kv_cache.write_packed import packed_cache
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.rows import batch_of, side_of
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import bulk_view, ceil_div, padded, small_view
from npu_ops.ops.compression.calls import COMPRESS_OPTIONS, CompressCall

_WIDEST, _PROGRAMS_A_MULTIPROCESSOR = 4096, 16
# A thread has four items of a tile. With more, Triton would move floats and halves between threads.
_WARPS, _TILE = 4, 512
_MOST_TOKENS_AT_ONCE = 32


def _unsupported_reason(call: CompressCall) -> str | None:
    return unsupported("cache's channels", call.cache.width, Sizes(_WIDEST))


@kernel("compress", supports=COMPRESS_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: CompressCall) -> None:
    if call.has_no_work:
        return
    queries, width, device = call.batch.queries, call.cache.width, call.device
    stretches = queries.outer * ceil_div(queries.inner, call.ratio)
    stretches += call.batch.requests if queries.packed else 0
    multiprocessors = gpu_of(device).multiprocessors
    # A thread that takes more members works longer, but shares less with the others.
    batch, tokens = batch_of(call.batch), _tokens(call, 4 if stretches < multiprocessors else 8)
    pooled = bulk_view(scratch((stretches, 1, 1, width), torch.float32, device))
    # With few stretches, several programs share the channels of each, or its tokens.
    parts = ceil_div(_PROGRAMS_A_MULTIPROCESSOR * multiprocessors, stretches)
    grid = stretches, min(parts, ceil_div(width, tokens.lanes.value))
    options = dependent_launch(device)
    launch(pool, grid, batch, tokens, pooled, num_warps=_WARPS, **options)

    lanes = padded(width)
    sizes = width, lanes, lanes.bit_length() - 1, width - 2 * len(call.inv_freq), call.hadamard
    norm = Norm(small_view(call.norm_weight), small_view(call.inv_freq), *map(tl.constexpr, sizes))
    cache, _ = packed_cache(call.cache, call.power_of_two)
    given = batch, tokens, pooled, norm, cache, side_of(call.cache_pages), call.eps
    grid = stretches, 1 + min(parts, call.ratio, queries.inner)
    launch(write, grid, *given, num_warps=max(1, lanes // 256), **options)


def _tokens(call: CompressCall, members_a_thread: int) -> Tokens:
    depth = min(call.series * call.ratio, members_a_thread)
    at_once = min(padded(ceil_div(call.series * call.ratio, depth)), _MOST_TOKENS_AT_ONCE)
    lanes = min(padded(call.cache.width), _TILE // at_once)
    sizes = call.ratio, call.series, call.cache.width, at_once, lanes, depth
    tensors = call.values, call.logits, call.position_bias[:, None], call.state
    value, logit, bias, state = (bulk_view(x[:, :, None]) for x in tensors)
    return Tokens(value, logit, bias, state, side_of(call.state_pages), *map(tl.constexpr, sizes))
