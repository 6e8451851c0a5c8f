"""The inputs that the indexer ops share: their checks and their canonical form."""

from typing import Annotated

import torch

from npu_ops._core import checks
from npu_ops._core.annotations import one_of
from npu_ops._core.checks import MAX_HEADS, MAX_WIDTH
from npu_ops._core.op import Arguments
from npu_ops.formats.keys import BY_DTYPE, FLOAT_DTYPES, QUANTISED_DTYPES
from npu_ops.layout import (
    check_key_layout,
    check_layout,
    describe_batch,
    one_head_shape,
    to_canonical,
)
from npu_ops.ops.indexer.calls import IndexerInputs

DTYPES = (*QUANTISED_DTYPES, *reversed(FLOAT_DTYPES))
Rounding = Annotated[str, one_of(("fp32", "ascend", "fast"))]


def check_and_convert(args: Arguments) -> tuple[IndexerInputs, tuple[int, ...]]:
    """Return the canonical form of the inputs, and the result's shape without D."""
    query, key, layout, device = args.query, args.key, args.layout, args.query.device
    check_layout("query", query, layout)
    checks.check_kind("query", query, DTYPES, device)
    if args.rounding == "ascend" and query.dtype != torch.int8:
        checks.refuse("query", 'dtype torch.int8, since rounding is "ascend"', query.dtype)
    query_shape, width, format = tuple(query.shape), query.shape[-1], BY_DTYPE[query.dtype]
    for name in ("weights", "query_scale"):
        checks.check_tensor(name, vars(args)[name], query_shape[:-1], checks.FLOAT_DTYPES, device)

    key_layout = check_key_layout(key, layout, args.block_table, "1")
    rows = one_head_shape(key.shape, key_layout)
    checks.check_tensor("key", key, (*rows, format.row_items(width)), (query.dtype,), device)
    scale_shape = *rows, *format.scale_axes(width)
    checks.check_tensor("key_scale", args.key_scale, scale_shape, checks.FLOAT_DTYPES, device)

    query, key = to_canonical(query, layout), to_canonical(key, key_layout)
    lengths = args.query_lens, args.key_lens, args.block_table
    inputs = IndexerInputs(
        describe_batch(query, key, layout, *lengths, args.causal, args.key_ranges),
        query,
        key,
        to_canonical(args.weights, layout),
        to_canonical(args.query_scale, layout),
        to_canonical(args.key_scale, key_layout),
        args.rounding,
        format,
    )
    check_limits(inputs, "query", "key")
    return inputs, one_head_shape(query_shape, layout)


def check_limits(inputs: IndexerInputs, query_name: str, key_name: str) -> None:
    _, _, heads, width = inputs.query.shape
    checks.check_size(query_name, heads, 1, MAX_HEADS, "heads")
    checks.check_size(query_name, width, 1, MAX_WIDTH, "channels a head")
    keys = inputs.batch.keys
    holder = key_name if keys.table is None else "block_table"
    checks.check_size(holder, keys.capacity, 0, checks.MAX_KEYS, "keys a request")
