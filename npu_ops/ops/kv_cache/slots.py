"""Turns positions in a request into the slots of a paged cache."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Converter
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.batch import Batch, Placement
from npu_ops.layout import Layout, check_layout, to_canonical
from npu_ops.ops.batch_inputs import as_table, describe_queries
from npu_ops.ops.kv_cache.calls import SlotsCall
from npu_ops.ops.kv_cache.write import PAGE_SIZE


def _prepare(args: Arguments, outputs: Outputs) -> SlotsCall:
    indices, layout = args.indices, args.layout
    check_layout("indices", indices, layout)
    checks.check_kind("indices", indices, checks.INDEX_DTYPES, indices.device)
    positions = to_canonical(indices, layout)
    requests, queries = describe_queries(positions, layout, args.query_lens)
    table = as_table(args.block_table, requests, indices.device)
    pages = Placement(checks.INT32_MAX + 1, args.page_size, False, table, None, "")
    checks.check_size("block_table", pages.capacity, 0, checks.MAX_KEYS, "keys a request")
    slots = to_canonical(outputs.allocate("slots", indices.shape, torch.int64), layout)
    return SlotsCall(Batch(requests, queries, pages, False, None), positions, slots, layout)


@op(_prepare)
def positions_to_slots(
    indices: Integers,
    block_table: Integers,
    page_size: Annotated[int, Converter("SymInt", partial(checks.as_size, least=1))],
    *,
    query_lens: Integers | None = None,
    layout: Layout = "BSND",
    backend: str | None = None,
) -> Tensor:
    """Return where a paged cache holds each position: page * page_size + offset.

    Args:
        indices: Positions in each request, shaped as `lightning_indexer` returns them.
        block_table: [B, pages].
        page_size: Tokens in a page.
        query_lens, layout: As for `lightning_indexer`.
        backend: Forces a back end.

    Returns:
        int64, like `indices`. -1 stays -1, and rows past `query_lens` become -1.

    Raises:
        ParametersInvalid: For a bad argument, or a position that is on no page.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


def selection(sampler: Sampler, heads: int) -> Sample:
    """What an indexer might pick for three requests on the sample cache. One has no key."""
    key_lens, k = torch.tensor([200, 0, 31]), sampler.size(96)
    order = torch.rand(3, 2, heads, 200, generator=sampler.generator)
    hidden = torch.arange(200) >= key_lens.view(3, 1, 1, 1) - 1
    ranks, indices = order.masked_fill(hidden, -1).topk(k)
    table = torch.tensor([[3, 0, 4, 1], [-1] * 4, [2, -1, -1, -1]], dtype=torch.int32)
    lengths = {"query_lens": torch.tensor(sampler.lengths(2, 1, 1, most=2)), "key_lens": key_lens}
    return {"indices": indices.int().masked_fill(ranks < 0, -1), "block_table": table} | lengths


@samples(positions_to_slots)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    sample = selection(sampler, sampler.pick(1, 2)) | {"page_size": PAGE_SIZE}
    del sample["key_lens"]
    yield sample
