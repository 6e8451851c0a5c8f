"""Brings the selected rows of an offloaded cache into a small one on the card."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators import pages
from npu_ops.compat.device.operators.arguments import (
    HALVES,
    INT32,
    expect,
    expect_entries,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.declaration import A2_A3, operator


def _fake(selection_kv_block_table: Tensor, **_: Any) -> Tensor:
    return selection_kv_block_table.new_empty(selection_kv_block_table.shape[0])


@operator(
    """custom::npu_gather_selection_kv_cache(Tensor(a!) selection_k_rope,
    Tensor(b!) selection_kv_cache, Tensor(c!) selection_kv_block_table,
    Tensor(d!) selection_kv_block_status, Tensor selection_topk_indices, Tensor full_k_rope,
    Tensor full_kv_cache, Tensor full_kv_block_table, Tensor full_kv_actual_seq,
    Tensor full_q_actual_seq, *, int selection_topk_block_size=64) -> Tensor""",
    chips=A2_A3,
    modes="""Blocks of one token. It copies every selected row, in the order of the indices. A card
    leaves a row that it already holds where it is, so there the order can differ.""",
    missing="Larger blocks, and requests with fewer queries than the batch has room for.",
    source="cann-recipes-infer's page, kernel and example.",
    fake=_fake,
)
def npu_gather_selection_kv_cache(
    selection_k_rope: Tensor,
    selection_kv_cache: Tensor,
    selection_kv_block_table: Tensor,
    selection_kv_block_status: Tensor,
    selection_topk_indices: Tensor,
    full_k_rope: Tensor,
    full_kv_cache: Tensor,
    full_kv_block_table: Tensor,
    full_kv_actual_seq: Tensor,
    full_q_actual_seq: Tensor,
    selection_topk_block_size: int,
) -> Tensor:
    if selection_topk_block_size != 1:
        not_emulated(f"selection_topk_block_size={selection_topk_block_size}")
    batch = len(expect("full_kv_block_table", full_kv_block_table, ("B", "pages"), INT32))
    expect("full_kv_actual_seq", full_kv_actual_seq, (batch,), INT32)
    expect("full_q_actual_seq", full_q_actual_seq, (batch,), INT32)
    indices, table = selection_topk_indices, selection_kv_block_table
    leading = (batch, "S") if indices.ndim == 4 else ("T",)
    k = expect("selection_topk_indices", indices, (*leading, 1, "K"), INT32).shape[-1]
    checks.check_size("selection_topk_indices", k, 1, 2048, "entries")
    status = selection_kv_block_status
    expect("selection_kv_block_status", status, (*indices.shape[:-1], k + 1), INT32)
    indices = indices.reshape(-1, k)
    expect("selection_kv_block_table", table, (len(indices), "pages"), INT32)
    steps = len(indices) // batch
    one_of("selection_topk_indices' tokens", len(indices), (steps * batch,))
    # One of the vendor's two kernels reads these as counts, and the other as ends.
    if full_q_actual_seq.tolist() not in (
        [steps] * batch,
        [*range(steps, len(indices) + 1, steps)],
    ):
        not_emulated(f"full_q_actual_seq with other than {steps} queries in each request")
    expect("full_kv_cache", full_kv_cache, ("pages", "page", "D"), (*HALVES, torch.int8))
    page, dtypes = full_kv_cache.shape[1], (full_kv_cache.dtype,)
    expect("selection_kv_cache", selection_kv_cache, ("pages", *full_kv_cache.shape[1:]), dtypes)
    pairs = [(selection_kv_cache, full_kv_cache)]
    if full_kv_cache.dtype != torch.int8:  # packed rows hold their rotary part
        expect("full_k_rope", full_k_rope, (*full_kv_cache.shape[:2], "R"), dtypes)
        shape = *selection_kv_cache.shape[:2], full_k_rope.shape[2]
        pairs.append((expect("selection_k_rope", selection_k_rope, shape, dtypes), full_k_rope))
    expect_entries("full_kv_actual_seq", full_kv_actual_seq, 0, full_kv_block_table.shape[1] * page)

    visible = (full_kv_actual_seq[:, None] + torch.arange(1 - steps, 1)).flatten()
    kept = ((indices < 0).cumsum(1) == 0) & (indices < visible[:, None])
    counts = kept.sum(1, dtype=torch.int32)
    most = table.shape[1] * page
    checks.check_entries("selection_kv_block_table", counts, counts > most, f"up to {most} rows")
    row, position, place = kept.nonzero()[:, 0], indices[kept], (kept.cumsum(1) - 1)[kept]
    sources, targets = (
        full_kv_block_table[row // steps, position // page],
        table[row, place // page],
    )
    expect_entries("full_kv_block_table's pages in use", sources, 0, len(full_kv_cache) - 1)
    expect_entries("selection_kv_block_table's pages in use", targets, 0, len(pairs[0][0]) - 1)
    for small, full in pairs:
        pages.write(small, targets * page + place % page, full[sources, position % page])
    record = status.reshape(-1, k + 1).clone()
    record[visible > 0] = -1
    record[row, place] = position
    record[visible > 0, k] = counts[visible > 0]
    status.copy_(record.view(status.shape))
    return counts
