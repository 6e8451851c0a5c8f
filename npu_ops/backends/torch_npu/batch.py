"""The canonical form, in the vendor's layouts and lengths. Nothing here reads a tensor's values."""

from typing import Any

import torch
from torch import Tensor

from npu_ops.layout import Batch, Placement

NO_MASK, _CAUSAL = 0, 3


def keywords(batch: Batch, key_suffix: str) -> dict[str, Any]:
    """The indexers call the keys' side "key", and attention calls it "kv"."""
    queries, keys = batch.queries, batch.keys
    return {
        "actual_seq_lengths_query": _lengths(queries),
        f"actual_seq_lengths_{key_suffix}": _lengths(keys),
        "block_table": None if keys.table is None else keys.table.clamp(0, keys.outer - 1).int(),
        "layout_query": _layout(queries),
        f"layout_{key_suffix}": _layout(keys),
        "sparse_mode": _CAUSAL if batch.causal else NO_MASK,
    }


def laid_out(canonical: Tensor, placement: Placement) -> Tensor:
    return canonical[0] if placement.packed else canonical


def page_size(batch: Batch) -> int | None:
    return None if batch.keys.table is None else batch.keys.inner


def _layout(placement: Placement) -> str:
    if placement.table is not None:
        return "PA_BSND"
    return "TND" if placement.packed else "BSND"


def _lengths(placement: Placement) -> Tensor | None:
    """int32, clamped so that the kernel stays inside the tensor, and for TND cumulative."""
    if placement.lens is None:
        return None
    most = placement.capacity
    lens = placement.lens.clamp(0, most).int()
    return lens.cumsum(0, dtype=torch.int32).clamp(0, most) if placement.packed else lens
