"""The paged indexer as PyTorch compositions, and the search for the fastest of them.

A baseline is spared what it can be: it checks nothing, pads nothing, skips Ascend's rounding, may
multiply inexactly in bf16, and has its lengths read and its views made before the clock starts.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core.torch_private import int8_matmul
from npu_ops.bench.timing import best_of_turn, best_times, time_once

_KEY_CHUNKS = (512, 1024, 2048, 4096, 16384)
_ROW_CHUNKS = (4, 16, 64)
_NAMES = {torch.int8: "_int_mm", torch.bfloat16: "bf16", torch.float32: "fp32"}
_FINALISTS = 3

# Returns the chosen positions, [rows, up to k] for each block of rows.
Baseline = Callable[[], list[Tensor]]


class Method(NamedTuple):
    dtype: torch.dtype  # of the matrix product
    keys_first: bool  # key x query, rather than query x key
    key_chunk: int
    row_chunk: int

    def __str__(self) -> str:
        return f"{_NAMES[self.dtype]}, chunks of {self.key_chunk}"


class _Block(NamedTuple):
    query: Tensor  # [rows * heads, width]
    weights: Tensor  # [rows, heads]
    query_scale: Tensor | None
    seen: int  # by the last row
    later: Tensor | None  # [rows, rows]: the last keys, where the earlier rows do not see them


def _converted(key: Tensor, dtype: torch.dtype) -> Tensor:
    if key.dtype == torch.float8_e4m3fn:
        # Several times quicker than torch's conversion. It gives value / 256, which ranks alike.
        key = key.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
    return key.to(dtype)


def _head_sums(method: Method, query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
    """[rows * heads, width], [keys, width] and [rows, heads] -> [rows, keys]."""
    multiply = int8_matmul if method.dtype == torch.int8 else torch.mm
    dots = (multiply(key, query.T) if method.keys_first else multiply(query, key.T)).relu_()
    if method.dtype == torch.int8:
        dots = dots.float()
    dots = dots.T if method.keys_first else dots
    rows, heads = weights.shape
    if rows == 1:
        return weights.mm(dots)
    return weights.unsqueeze(1).bmm(dots.view(rows, heads, -1)).squeeze(1)


def _select_in_block(
    method: Method, block: _Block, keys: Iterator[Tensor], key_scale: Tensor | None, top_k: int
) -> Tensor:
    query, weights = block.query.to(method.dtype), block.weights.float()
    if block.query_scale is not None:
        weights = weights * block.query_scale
    if method.dtype == torch.bfloat16:
        weights = weights.bfloat16()

    parts, left = [], block.seen
    while left > 0:
        key = next(keys)
        count = key.shape[0]
        parts.append(_head_sums(method, query, key if count <= left else key[:left], weights))
        left -= count
    scores = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    if key_scale is not None:
        scores = scores * (
            key_scale if key_scale.numel() == block.seen else key_scale[: block.seen]
        )
    if block.later is not None:
        scores[:, -len(block.later) :].masked_fill_(block.later, -torch.inf)
    return scores.topk(min(top_k, block.seen)).indices


def _blocks(inputs: dict[str, Any], rows: range, keys: int, row_chunk: int) -> Iterator[_Block]:
    scale = inputs.get("query_scale")
    for start in rows[::row_chunk]:
        block = slice(start, min(start + row_chunk, rows.stop))
        count = block.stop - start
        yield _Block(
            inputs["query"][block].flatten(0, 1),
            inputs["weights"][block],
            None if scale is None else scale[block],
            keys - (rows.stop - block.stop),
            torch.ones(count, count, dtype=torch.bool).triu(1) if count > 1 else None,
        )


def make_baseline(inputs: dict[str, Any], top_k: int, method: Method) -> Baseline:
    """Takes paged TND inputs as `testing.indexer_inputs` gives them, with no empty row."""
    pages, page_scales = inputs["key"], inputs.get("key_scale")
    _, page_size, _, width = pages.shape
    first_rows = list(accumulate(inputs["query_lens"].tolist(), initial=0))
    requests = []
    for request, keys in enumerate(inputs["key_lens"].tolist()):
        table = inputs["block_table"][request, : -(-keys // page_size)]
        rows = range(*first_rows[request : request + 2])
        blocks = list(_blocks(inputs, rows, keys, method.row_chunk))
        requests.append((table, table.split(max(1, method.key_chunk // page_size)), blocks))

    def gather(ids: Tensor) -> Tensor:
        return _converted(pages.index_select(0, ids).view(-1, width), method.dtype)

    def select() -> list[Tensor]:
        chosen = []
        for table, chunks, blocks in requests:
            scale = None if page_scales is None else page_scales.index_select(0, table).view(-1)
            # Several blocks share one gather; a single one streams the keys through the cache.
            keys = map(gather, chunks) if len(blocks) == 1 else list(map(gather, chunks))
            chosen += [_select_in_block(method, each, iter(keys), scale, top_k) for each in blocks]
        return chosen

    return select


def products_for(dtype: torch.dtype) -> list[tuple[torch.dtype, bool]]:
    """Return each (Method.dtype, Method.keys_first) that can multiply inputs of `dtype`."""
    return list(product([d for d in _NAMES if d != torch.int8 or d == dtype], (False, True)))


def _viable_products(inputs: dict[str, Any]) -> list[tuple[torch.dtype, bool]]:
    """Drop those that this CPU lacks the instructions for: one try could take minutes."""
    query, key = inputs["query"][0], inputs["key"].flatten(0, 2)[:1024]
    times = {}
    for dtype, keys_first in products_for(query.dtype):
        weights = torch.ones(1, len(query), dtype=torch.float32 if dtype == torch.int8 else dtype)
        method = Method(dtype, keys_first, len(key), 1)
        work = partial(_head_sums, method, query.to(dtype), key.to(dtype), weights)
        work()
        times[dtype, keys_first] = best_of_turn(work)
    return [kind for kind, seconds in times.items() if seconds < 3 * min(times.values())]


def finalists(inputs: dict[str, Any], top_k: int) -> dict[Method, Baseline]:
    """Time every method in a first heat, and return the fastest few, in order."""
    key_chunks = {min(chunk, int(inputs["key_lens"].max())) for chunk in _KEY_CHUNKS}
    row_chunks = {min(chunk, int(inputs["query_lens"].max())) for chunk in _ROW_CHUNKS}
    kinds = product(_viable_products(inputs), key_chunks, row_chunks)
    methods = [Method(*kind, key_chunk, row_chunk) for kind, key_chunk, row_chunk in kinds]
    baselines = {method: make_baseline(inputs, top_k, method) for method in methods}

    times = {method: time_once(baseline) for method, baseline in baselines.items()}
    if min(times.values()) < 0.2:  # short runs are noisy, and cheap
        times = best_times(baselines, seconds=0)
    return {
        method: baselines[method] for method in sorted(times, key=times.__getitem__)[:_FINALISTS]
    }
