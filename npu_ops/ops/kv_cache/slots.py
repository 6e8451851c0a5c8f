"""positions_to_slots."""

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.layout import (
    LAYOUTS,
    Batch,
    Placement,
    as_table,
    check_layout,
    describe_queries,
    to_canonical,
)
from npu_ops.ops.attention.calls import SlotsCall


def positions_to_slots(
    indices: Integers,
    block_table: Integers,
    page_size: int,
    *,
    query_lens: Integers | None = None,
    layout: str = "BSND",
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
    beside = block_table if isinstance(block_table, Tensor) else None
    positions = checks.as_tensor("indices", checks.as_integers("indices", indices, beside))
    slots: Tensor = _op(
        positions,
        checks.as_tensor("block_table", checks.as_integers("block_table", block_table, positions)),
        checks.as_size("page_size", page_size, 1),
        checks.as_integers("query_lens", query_lens, positions),
        checks.as_choice("layout", layout, LAYOUTS),
        dispatch.as_backend_name(backend),
    )
    return slots


def _slots(
    run: Run,
    indices: Tensor,
    block_table: Tensor,
    page_size: int,
    query_lens: Tensor | None,
    layout: str,
    backend: str | None,
) -> Tensor:
    layout = checks.as_choice("layout", layout, LAYOUTS)
    check_layout("indices", indices, layout)
    checks.check_kind("indices", indices, checks.INDEX_DTYPES, indices.device)
    checks.check_between("page_size", page_size, 1)
    positions = to_canonical(indices, layout)
    requests, queries = describe_queries(positions, layout, query_lens)
    block_table = as_table(block_table, requests, indices.device)
    keys = Placement(checks.INT32_MAX + 1, page_size, False, block_table, None, "")
    checks.check_size("block_table", keys.capacity, 0, checks.MAX_KEYS, "keys a request")

    slots = indices.new_empty(indices.shape, dtype=torch.int64)
    batch = Batch(requests, queries, keys, False, None)
    run(
        "positions_to_slots",
        SlotsCall(batch, positions, to_canonical(slots, layout), layout),
        backend,
    )
    return slots


_op = library.register(
    "positions_to_slots",
    "Tensor indices, Tensor block_table, SymInt page_size, Tensor? query_lens=None, "
    'str layout="BSND", str? backend=None',
    "Tensor",
    _slots,
)
