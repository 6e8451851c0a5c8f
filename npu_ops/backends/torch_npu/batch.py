"""The canonical form, in the vendor's layouts and lengths. Nothing here reads a tensor's values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.batch import Batch, Placement

NO_MASK, _CAUSAL = 0, 3


class Lengths(NamedTuple):
    """int32, clamped so that the kernel stays inside the tensors, and cumulative where packed.

    Compressed keys' lengths count tokens, and are never cumulative.
    """

    queries: Tensor | None
    keys: Tensor | None


def lengths(batch: Batch) -> Lengths:
    return Lengths(_lengths(batch.queries), _lengths(batch.keys))


def keywords(batch: Batch, lens: Lengths, key_suffix: str) -> dict[str, Any]:
    """The indexers call the keys' side "key", and attention calls it "kv"."""
    queries, keys = batch.queries, batch.keys
    return {
        "actual_seq_lengths_query": lens.queries,
        f"actual_seq_lengths_{key_suffix}": lens.keys,
        "block_table": None if keys.table is None else table(keys),
        "layout_query": _layout(queries),
        f"layout_{key_suffix}": _layout(keys),
        "sparse_mode": _CAUSAL if batch.causal else NO_MASK,
    }


def requests_and_ends(batch: Batch, lens: Lengths, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each row's request, and where its keys end: at 0 or below, if it has none.

    Both are int32 [outer, inner]. `key_ranges` are left to the caller.
    """
    queries, keys = batch.queries, batch.keys
    if lens.keys is None:
        end = torch.full((batch.requests,), keys.inner, dtype=torch.int32, device=device)
    else:
        end = lens.keys.diff(prepend=lens.keys.new_zeros(1)) if _is_cumulative(keys) else lens.keys
    last = queries.inner if lens.queries is None else lens.queries
    if batch.causal:
        end = end - last
    # Counted from 1, a request's last row has the number in `last`.
    row = torch.arange(1, queries.inner + 1, dtype=torch.int32, device=device)
    if queries.packed:
        assert lens.queries is not None
        request = (lens.queries[:-1] < row[:, None]).sum(-1, dtype=torch.int32)
        end, request = end.index_select(0, request)[None], request[None]
    else:
        end, request = end[:, None], torch.arange(len(end), dtype=row.dtype, device=device)[:, None]
    if batch.causal:
        end = end + row
    end = keys.rows_for(end)
    if lens.queries is not None:
        end = end * (row <= (lens.queries[-1] if queries.packed else lens.queries[:, None]))
    return request.expand(queries.outer, queries.inner), end.expand(queries.outer, queries.inner)


def visible_first(indices: Tensor, end: Tensor) -> Tensor:
    """The kernel stops at the first -1, and does not check a position against the length."""
    seen = (indices >= 0) & (indices < end[..., None, None])
    columns = seen.cumsum(-1, dtype=torch.int32) * seen  # the rest all land in column 0
    room = indices.new_full((*indices.shape[:3], indices.shape[3] + 1), -1, dtype=torch.int32)
    return room.scatter_(-1, columns.long(), indices.int())[..., 1:].contiguous()


def table(keys: Placement) -> Tensor:
    assert keys.table is not None
    return keys.table.clamp(0, keys.outer - 1).int()


def most_tokens(placement: Placement) -> int:
    return min(placement.most_tokens, checks.INT32_MAX)


def from_zero(ends: Tensor) -> Tensor:
    return torch.nn.functional.pad(ends, (1, 0))


def laid_out(canonical: Tensor, placement: Placement) -> Tensor:
    return canonical[0] if placement.packed else canonical


def page_size(batch: Batch) -> int | None:
    return None if batch.keys.table is None else batch.keys.inner


def _layout(placement: Placement) -> str:
    if placement.table is not None:
        return "PA_BSND"
    return "TND" if placement.packed else "BSND"


def _lengths(placement: Placement) -> Tensor | None:
    if placement.lens is None:
        return None
    most = most_tokens(placement)
    lens = placement.lens.clamp(0, most).int()
    return lens.cumsum(0, dtype=torch.int32).clamp(0, most) if _is_cumulative(placement) else lens


def _is_cumulative(placement: Placement) -> bool:
    return placement.packed and placement.ratio == 1
