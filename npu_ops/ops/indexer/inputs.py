"""The inputs that the indexer ops share: their checks and their canonical form."""

from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import one_of
from npu_ops._core.checks import MAX_HEADS, MAX_WIDTH
from npu_ops._core.op import Arguments
from npu_ops.formats.keys import BY_DTYPE, FLOAT_DTYPES, MXFP4, QUANTISED_DTYPES, KeyFormat
from npu_ops.layout import check_layout, one_head_shape, to_canonical
from npu_ops.ops.batch_inputs import check_capacity, check_key_layout, describe_batch
from npu_ops.ops.indexer.calls import IndexerInputs

DTYPES = (*QUANTISED_DTYPES, *reversed(FLOAT_DTYPES))
FORMATS = {dtype: BY_DTYPE[dtype] for dtype in DTYPES} | {MXFP4.storage_dtype: MXFP4}
Rounding = Annotated[str, one_of(("fp32", "ascend", "fast"))]


def check_and_convert(args: Arguments) -> tuple[IndexerInputs, tuple[int, ...]]:
    """Return the canonical form of the inputs, and the result's shape without D."""
    query, key, layout, device = args.query, args.key, args.layout, args.query.device
    check_layout("query", query, layout)
    checks.check_kind("query", query, FORMATS, device)
    if args.rounding == "ascend" and query.dtype != torch.int8:
        checks.refuse("query", 'dtype torch.int8, since rounding is "ascend"', query.dtype)
    query_shape, format = tuple(query.shape), FORMATS[query.dtype]
    checks.check_tensor("weights", args.weights, query_shape[:-1], checks.FLOAT_DTYPES, device)
    _check_scale("query", query, args.query_scale, format)

    key_layout = check_key_layout(key, layout, args.block_table, "1")
    rows = one_head_shape(key.shape, key_layout)
    checks.check_tensor("key", key, (*rows, query_shape[-1]), (query.dtype,), device)
    _check_scale("key", key, args.key_scale, format)

    query, key = to_canonical(query, layout), to_canonical(key, key_layout)
    lengths, ratio = (args.query_lens, args.key_lens, args.block_table), args.compress_ratio
    inputs = IndexerInputs(
        describe_batch(query, key, layout, *lengths, args.causal, args.key_ranges, ratio),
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


def _check_scale(name: str, values: Tensor, scale: Tensor | None, format: KeyFormat) -> None:
    width = format.width_of(values)
    if format.scale_group is not None:
        if width % format.scale_group:
            expected = f"whole groups of {format.scale_group} channels, since uint8 means MXFP4"
            checks.refuse(name, expected, f"{width} channels")
        if (got := None if scale is None else scale.dtype) != format.scale_dtype:
            expected = f"a tensor of {format.scale_dtype}, since a uint8 {name} is MXFP4"
            checks.refuse(f"{name}_scale", expected, got)
    shape = *values.shape[:-1], *format.scale_axes(width)
    checks.check_tensor(f"{name}_scale", scale, shape, checks.FLOAT_DTYPES, values.device)


def check_limits(inputs: IndexerInputs, query_name: str, key_name: str) -> None:
    heads, width = inputs.query.shape[2], inputs.format.width_of(inputs.query)
    checks.check_size(query_name, heads, 1, MAX_HEADS, "heads")
    checks.check_size(query_name, width, 1, MAX_WIDTH, "channels a head")
    check_capacity(inputs.batch.keys, key_name)
